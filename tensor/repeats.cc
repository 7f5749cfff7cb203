#include "lacuna/tensor/repeats.h"

#include <bit>
#include <ranges>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

constinit thread_local Rerun* innermost = nullptr;

}  // namespace

Rerun::Rerun(uint64_t epoch_of_first_call, int threads_of_first_call)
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

bool is_recomputing() { return Rerun::current() != nullptr; }

void after_recomputing(std::function<void()> undo) {
  if (is_recomputing()) Rerun::current()->undo.push_back(std::move(undo));
}

bool is_capturing() { return current_capture() != nullptr; }

void before_replays(const void* variable, std::function<bool()> holds, const char* complaint) {
  if (is_capturing()) current_capture()->reads(variable, std::move(holds), complaint);
}

void after_replays(const void* variable, std::function<void()> set_again) {
  if (is_capturing()) current_capture()->sets(variable, std::move(set_again));
}

void mark_numbers(std::initializer_list<double> numbers) {
  if (!is_capturing()) return;
  uint64_t hash = 0;
  for (const double number : numbers) hash = split_mix(hash, std::bit_cast<uint64_t>(number));
  current_capture()->mark(hash);
}

NoCapture::NoCapture() : capture_(std::exchange(current_capture(), nullptr)) {}
NoCapture::~NoCapture() { current_capture() = capture_; }

void detail::keep_for_replays(std::shared_ptr<const void> owner, uint64_t hash) {
  current_capture()->keep(std::move(owner));
  current_capture()->mark(hash);
}

bool detail::is_made_by_capture(const Tensor& x) { return current_capture()->has_made(*impl(x).storage); }

void detail::require_no_capture(const char* what) {
  require(!is_capturing(), what, " cannot be part of a CapturedStep; do it between the calls");
}

}  // namespace lacuna
