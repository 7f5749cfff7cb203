#include "lacuna/ops/fuse.h"

#include <algorithm>
#include <unordered_map>

#include "lacuna/engine/detail/node.h"
#include "lacuna/ops/fuse/value.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/override.h"

// The function's ops are recorded like any others, so its gradients and hooks are those of the plain call. But what
// their nodes save has no memory: it is a value, which the kernel of the backward pass computes again from the inputs.

namespace lacuna {

using namespace detail;
using namespace detail::fusion;

namespace {

/// A walk runs the rules of these nodes under a trace of their own, which makes one kernel of them.
class FusedRegion : public Region {
 public:
  using Region::Region;

  void run(const std::function<void()>& steps) override {
    const std::scoped_lock lock(mutex_);
    if (is_tracing()) return steps();
    std::vector<ValuePtr> wanted = trace(steps);
    const Override caller(current_call(), Call{"fuse", location});
    const ObservedRule timed("fuse");
    compute(std::move(wanted));
  }

 private:
  std::recursive_mutex mutex_;  ///< Two walks would compute the same saved values.
};

/// Makes one region of the nodes from `first` on, and counts how often they have saved each storage.
std::unordered_map<const Storage*, int64_t> enclose(const std::vector<Tensor>& results, uint64_t first,
                                                    SourceLocation location) {
  const auto region = std::make_shared<FusedRegion>(location);
  std::unordered_map<const Storage*, int64_t> saves;
  for (const Tensor& result : results) {
    if (!result.requires_grad()) continue;
    for (Node* node : nodes_behind(*impl(result).slot, first)) {
      if (std::exchange(node->region, region) == region) continue;
      for (const Saved& saved : node->saved) ++saves[saved.tensor.storage.get()];
    }
  }
  return saves;
}

}  // namespace

std::vector<Tensor> fuse(const std::function<std::vector<Tensor>()>& f, SourceLocation location) {
  require(f != nullptr, "fuse: the function is empty (at ", location, ")");
  if (is_tracing()) return f();
  const uint64_t first = next_node_order();
  std::vector<Tensor> results;
  const std::vector<ValuePtr> pending = trace([&] { results = f(); });

  // What anything but those nodes holds is a result, or has left the function in some other way.
  const OpScope scope("fuse", location);
  auto saves = enclose(results, first, location);
  std::vector<ValuePtr> wanted, saved_tests, other_saved;
  for (const ValuePtr& value : pending) {
    const int64_t holders = value->home.use_count();
    const bool is_only_saved = holders == saves[value->home.lock().get()];
    (!is_only_saved ? wanted : value->options.dtype == DType::boolean ? saved_tests : other_saved).push_back(value);
  }
  // The outcome of a test is kept in place of a larger input that nothing else in backward needs.
  for (const ValuePtr& test : saved_tests) {
    const std::vector<ValuePtr> needed = values_behind(other_saved);
    const auto is_spared = [&](const ValuePtr& input) {
      const auto is_same = [&](const ValuePtr& other) { return other->home.lock() == input->home.lock(); };
      return input->stored.defined() && input->stored.numel() >= test->shape.numel() &&
             is_floating_point(input->options.dtype) && !saves.contains(input->home.lock().get()) &&
             std::ranges::none_of(needed, is_same);
    };
    if (std::ranges::any_of(values_behind({test}), is_spared)) wanted.push_back(test);
  }
  compute(std::move(wanted));
  return results;
}

Tensor fuse(const std::function<Tensor()>& f, SourceLocation location) {
  using Function = std::function<std::vector<Tensor>()>;
  return fuse(f == nullptr ? Function() : Function([&] { return std::vector{f()}; }), location)[0];
}

PrintKernels::PrintKernels(std::ostream& stream) : previous_(std::exchange(kernel_printer, &stream)) {}
PrintKernels::~PrintKernels() { kernel_printer = previous_; }

}  // namespace lacuna
