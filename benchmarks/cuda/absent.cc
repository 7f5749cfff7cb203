// Without CUDA, no benchmark calls these.

#include "benchmarks/gpu.h"

namespace lacuna::benchmarks {

double gpu_seconds(const std::function<void()>& /*work*/) { throw Error("built without CUDA"); }

std::vector<std::function<void()>> cusparse_calls(bool /*is_sddmm*/, const CsrTensor& /*sparse*/, const Tensor& /*a*/,
                                                  const Tensor& /*b*/) {
  throw Error("built without CUDA");
}

}  // namespace lacuna::benchmarks
