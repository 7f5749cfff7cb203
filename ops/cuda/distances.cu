#include "lacuna/ops/detail/distance_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
__global__ void finish_kernel(Distances job) {
  for (int64_t at = thread_index(); at < job.batch * job.m * job.n; at += thread_count()) {
    T& out = static_cast<T*>(job.products)[at];
    const T product = out;
    int64_t a_row = at;
    const int64_t column = take_digit(a_row, job.n);
    int64_t batch = a_row;
    take_digit(batch, job.m);
    const int64_t b_row = batch * job.n + column;
    const T both = static_cast<const T*>(job.a_squares)[a_row] + static_cast<const T*>(job.b_squares)[b_row],
            found = both - 2 * product;
    const bool is_sound = found > both * Distances::kLeastShare + Distances::kLeast<T> && isfinite(found);
    out = is_sound ? sqrt(found) : job.exact<T>(a_row, b_row);
  }
}

void finish_distances(const Distances& job) {
  launch(job.dtype == DType::f64 ? finish_kernel<double> : finish_kernel<float>,
         Grid::of_threads(job.batch * job.m * job.n), job);
}

}  // namespace

const DistanceKernels DistanceKernels::cuda{finish_distances};

}  // namespace lacuna::detail
