#include "lacuna/tensor/cuda/map.cuh"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

struct First {
  template <class Values>
  __device__ Values operator()(const Values& a, const Values&, const Values&) const {
    return a;
  }
};

struct Sum {
  template <class T, int kCount>
  __device__ Pack<T, kCount> operator()(Pack<T, kCount> a, const Pack<T, kCount>& b, const Pack<T, kCount>&) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) a[i] += b[i];
    return a;
  }
};

__global__ void count_kernel(int64_t* out, int64_t count, int64_t begin, int64_t step) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) out[i] = begin + i * step;
}

template <class T>
__global__ void sample_kernel(T* out, int64_t count, Distribution distribution) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) out[i] = distribution.sample<T>(i);
}

void copy_elements(const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { map<T, true>(layout, First{}); });
}

void add_elements(const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { map<T>(layout, Sum{}); });
}

void count_up(const RawArray& out, int64_t begin, int64_t step) {
  launch(count_kernel, Grid::of_threads(out.numel()), elements<int64_t>(out), out.numel(), begin, step);
}

void draw_samples(const RawArray& out, const Distribution& distribution) {
  with_compute_type(out.dtype(), [&]<class T>() {
    launch(sample_kernel<T>, Grid::of_threads(out.numel()), elements<T>(out), out.numel(), distribution);
  });
}

}  // namespace

const void* cuda::any_kernel() { return reinterpret_cast<const void*>(count_kernel); }

const TensorKernels TensorKernels::cuda{copy_elements, add_elements, count_up, draw_samples};

}  // namespace lacuna::detail
