#include "lacuna/tensor/captured_step.h"

#include <algorithm>
#include <bit>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

/// The calls that follow a plain one, with inputs of the same shapes.
class CapturedStep::Replay {
 public:
  Replay(Device device, std::vector<Tensor> inputs) : inputs_(std::move(inputs)), history_{device, begin_epoch()} {}

  const std::vector<Tensor>& inputs() const { return inputs_; }

  bool fits(const std::vector<Tensor>& given) const {
    return std::ranges::equal(given, inputs_, [](const Tensor& a, const Tensor& b) {
      return a.shape() == b.shape() && a.dtype() == b.dtype();
    });
  }

  /// The step has run outside the graph, so its variables no longer name the graph's tensors.
  void note_plain_call() { is_due_ = true; }

  Tensor run(const StepFunction& step, const std::vector<Tensor>& given) {
    if (capture_ != nullptr) capture_->require_same_start();
    for (std::size_t i = 0; i < given.size(); ++i) copy(inputs_[i], given[i]), note_write(inputs_[i]);
    ++calls_;
    if (capture_ == nullptr || is_due_ || calls_ == 3 || std::has_single_bit(calls_) || capture_->is_in_doubt())
      capture(step);
    capture_->before_replay();
    gpu::replay(history_.device.index(), kernels_.get());
    capture_->after_replay();
    return result_;
  }

 private:
  /// The new graph takes over the memory of the old.
  void capture(const StepFunction& step) {
    kernels_ = nullptr, result_ = {}, capture_ = nullptr;
    auto fresh = std::make_unique<Capture>(history_);
    try {
      const Override capturing(current_capture(), fresh.get());
      kernels_ = gpu::capture(history_.device.index(), [&] {
        try {
          result_ = step(inputs_);
        } catch (...) {
          fresh->branches.join_all();
          throw;
        }
        fresh->branches.join_all();
      });
      if (result_.defined()) result_ = alias(result_);
      fresh->finish();
    } catch (...) {
      fresh->abandon();
      throw;
    }
    capture_ = std::move(fresh), is_due_ = false;
  }

  const std::vector<Tensor> inputs_;
  CaptureHistory history_;
  uint64_t calls_ = 1;
  bool is_due_ = false;
  std::unique_ptr<Capture> capture_;
  std::shared_ptr<void> kernels_;
  Tensor result_;
};

CapturedStep::CapturedStep(Device device) : device_(device) {}
CapturedStep::~CapturedStep() = default;

Tensor CapturedStep::call(const std::vector<Tensor>& inputs) {
  require_no_capture("another CapturedStep");
  for (const Tensor& input : inputs) {
    require(input.defined(), "CapturedStep: an input is undefined");
    require(!input.requires_grad(), "CapturedStep: an input requires a gradient, but the step gets a copy of it; ",
            "detach() it, or let the step capture it if it is a parameter");
  }
  const auto copy_of = [](const Tensor& result) { return result.defined() ? cloned(result) : result; };
  if (auto next = std::move(after_plain_call_); next != nullptr && next->fits(inputs)) replay_ = std::move(next);
  if (replay_ != nullptr && replay_->fits(inputs)) return copy_of(replay_->run(step_, inputs));

  // Plans and the optimizer's state are made here, once, and stay out of the graph.
  std::vector<Tensor> copies;
  copies.reserve(inputs.size());
  for (const Tensor& input : inputs) copies.push_back(cloned(input, {input.dtype(), device_}));
  auto next = std::make_unique<Replay>(device_, std::move(copies));
  if (replay_ != nullptr) replay_->note_plain_call();
  const Tensor result = step_(next->inputs());
  if (device_.is_cuda()) after_plain_call_ = std::move(next);
  return copy_of(result);
}

}  // namespace lacuna
