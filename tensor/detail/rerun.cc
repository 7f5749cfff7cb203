#include "lacuna/tensor/detail/rerun.h"

#include <ranges>

#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {
namespace {

constinit thread_local Rerun* innermost = nullptr;

}  // namespace

Rerun::Rerun(std::uint64_t epoch_of_first_call, int threads_of_first_call)
    : threads(threads_of_first_call), epoch_(epoch_of_first_call), outer_(std::exchange(innermost, this)) {}

Rerun::~Rerun() {
  innermost = outer_;
  for (const auto& step : std::views::reverse(undo)) step();
}

Rerun* Rerun::current() { return innermost; }

void Rerun::require_unchanged(const Storage& storage) const {
  require(storage.made_in >= epoch_ || storage.written_in < epoch_,
          "a tensor that the function uses has been changed in place since its first call began");
}

}  // namespace lacuna::detail
