#include "lacuna/ops/detail/range_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
__global__ void probabilities_kernel(const T* x, int64_t count, const char* op, const char* name, BadIndex* report) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    if (x[i] < 0 || x[i] > 1) *report = {0, 0, op, name, x[i]};
  }
}

void check_range(const RawArray& x, const char* op, const char* name) {
  with_real_type(x.dtype(), [&]<class T>() {
    launch(probabilities_kernel<T>, Grid::of_threads(x.numel()), elements<T>(x), x.numel(), op, name,
           bad_index_report());
  });
}

}  // namespace

const RangeKernels RangeKernels::cuda{check_range};

}  // namespace lacuna::detail
