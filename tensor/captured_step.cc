#include "lacuna/tensor/captured_step.h"

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

struct CapturedStep::Graph {
  Graph(Device device, const std::function<Tensor()>& step, std::uint64_t first_epoch) : capture(device, first_epoch) {
    try {
      const Override capturing(current_capture(), &capture);
      kernels = gpu::capture(device.index(), [&] { result = step(); });
      if (result.defined()) result = alias(result);
      capture.finish();
    } catch (...) {
      capture.abandon();
      throw;
    }
  }

  Capture capture;
  std::shared_ptr<void> kernels;
  Tensor result;
};

CapturedStep::CapturedStep(Device device, std::function<Tensor()> step) : device_(device), step_(std::move(step)) {
  require(step_ != nullptr, "CapturedStep: the step is empty");
}

CapturedStep::~CapturedStep() = default;

Tensor CapturedStep::operator()() {
  require_no_capture("another CapturedStep");
  const auto copy_of = [](const Tensor& result) { return result.defined() ? cloned(result) : result; };
  if (device_.is_cpu() || first_epoch_ == 0) {
    // Plans and the optimizer's state are made here, once, and stay out of the graph.
    const std::uint64_t epoch = begin_epoch();
    const Tensor result = step_();
    first_epoch_ = epoch;
    return copy_of(result);
  }
  if (graph_ == nullptr) {
    graph_ = std::make_unique<Graph>(device_, step_, first_epoch_);
  } else {
    graph_->capture.require_same_start();
  }
  graph_->capture.before_replay();
  gpu::replay(device_.index(), graph_->kernels.get());
  graph_->capture.after_replay();
  return copy_of(graph_->result);
}

}  // namespace lacuna
