#include "lacuna/tensor/captured_step.h"

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

detail::Capture::Capture(Device on) : device(on), arena(make_arena()), keys(empty({kMostDraws}, {DType::i64, on})) {}

Capture*& detail::current_capture() {
  thread_local Capture* capture = nullptr;
  return capture;
}

void detail::require_no_capture(const char* what) {
  require(current_capture() == nullptr, what, " cannot be part of a CapturedStep; do it between the calls");
}

struct CapturedStep::Graph {
  Graph(Device device, const std::function<Tensor()>& step) : capture(device) {
    const Override capturing(current_capture(), &capture);
    kernels = gpu::capture(device.index(), [&] { result = step(); });
    if (result.defined()) result = alias(result);
  }

  void replay() const {
    const int device = capture.device.index();
    std::vector<std::uint64_t> keys;
    keys.reserve(capture.generators.size());
    for (Generator* generator : capture.generators) keys.push_back(RandomStream::fresh(*generator).key);
    if (!keys.empty()) gpu::upload(device, capture.keys.data_ptr(), keys.data(), keys.size() * sizeof(keys[0]));
    gpu::replay(device, kernels.get());
    for (const auto& storage : capture.written) ++storage->version;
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
  if (device_.is_cpu() || !is_warm_) {
    // Plans and the optimizer's state are made here, once, and stay out of the graph.
    const Tensor result = step_();
    is_warm_ = true;
    return copy_of(result);
  }
  if (graph_ == nullptr) graph_ = std::make_unique<Graph>(device_, step_);
  graph_->replay();
  return copy_of(graph_->result);
}

}  // namespace lacuna
