#include "lacuna/ops/detail/range_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kTogether = 8;  // Loads in flight.

template <class T>
__global__ void probabilities_kernel(const T* x, int64_t count, const char* op, const char* name, BadIndex* report) {
  Compute<T> bad = 0;
#pragma unroll kTogether
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    const auto value = convert_element<Compute<T>>(x[i]);
    if (value < 0 || value > 1) bad = value;
  }
  if (bad != 0) *report = {0, 0, op, name, bad};
}

void check_range(const RawArray& x, const char* op, const char* name) {
  with_float_type(x.dtype(), [&]<class T>() {
    launch(probabilities_kernel<T>, Grid::of_threads(x.numel() / (2 * kTogether)), elements<T>(x), x.numel(), op, name,
           bad_index_report());
  });
}

}  // namespace

const RangeKernels RangeKernels::cuda{check_range};

}  // namespace lacuna::detail
