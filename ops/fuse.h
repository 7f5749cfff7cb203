#pragma once

#include <functional>
#include <iosfwd>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

/// f(), with its elementwise ops, casts, reductions and reads by index joined into one kernel, and their gradients into
/// another: `fuse([&] { return silu(gate) * up; })`. Any other op in f runs as usual. The tape keeps only the tensors
/// that those kernels read, so changing one in place before the backward pass is an Error. A Tape lists all as one op.
Tensor fuse(const std::function<Tensor()>& f, SourceLocation location = SourceLocation::current());

/// Likewise with several results.
std::vector<Tensor> fuse(const std::function<std::vector<Tensor>()>& f,
                         SourceLocation location = SourceLocation::current());

/// While it lives, each fused kernel that this thread runs is printed, as the CUDA source that a GPU would be given.
class PrintKernels {
 public:
  [[nodiscard]] explicit PrintKernels(std::ostream& stream);
  PrintKernels(const PrintKernels&) = delete;
  PrintKernels& operator=(const PrintKernels&) = delete;
  ~PrintKernels();

 private:
  std::ostream* previous_;
};

}  // namespace lacuna
