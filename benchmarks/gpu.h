#pragma once

#include <lacuna/lacuna.h>

// What the benchmarks need of CUDA itself.

namespace lacuna::benchmarks {

/// The time on the GPU from before the kernels that `work` launches until after them.
double gpu_seconds(const std::function<void()>& work);

/// A call of cuSPARSE for each algorithm that takes these float32 operands, with its preprocessing done. sddmm writes
/// the sparse values from a and b, and spmm writes a from the values and b.
std::vector<std::function<void()>> cusparse_calls(bool is_sddmm, const CsrTensor& sparse, const Tensor& a,
                                                  const Tensor& b);

}  // namespace lacuna::benchmarks
