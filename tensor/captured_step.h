#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "lacuna/tensor/tensor.h"

namespace lacuna {

/// Runs a whole training step as one CUDA graph, which spares the launch of each kernel. The first call runs `step`
/// as it is, the second captures it, and from then on the graph is replayed and `step` is not called. On the CPU, every
/// call runs `step`. Either way the results, and the random numbers, are those of calling `step` each time.
///
/// `step` must do the same work on the same tensors each time: copy_ each batch into tensors that it reads, and set the
/// learning rate and any seed between calls. What a replay could not repeat, such as reading a value, is an Error. The
/// generators that it uses must outlive this.
class CapturedStep {
 public:
  CapturedStep(Device device, std::function<Tensor()> step);
  CapturedStep(const CapturedStep&) = delete;
  CapturedStep& operator=(const CapturedStep&) = delete;
  ~CapturedStep();

  /// Returns a constant copy of what `step` returns, such as the loss, without waiting for the GPU.
  Tensor operator()();

 private:
  struct Graph;

  Device device_;
  std::function<Tensor()> step_;
  std::uint64_t first_epoch_ = 0;  // 0 until a call has returned.
  std::unique_ptr<Graph> graph_;
};

}  // namespace lacuna
