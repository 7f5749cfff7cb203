#include "lacuna/tensor/detail/tensor_kernels.h"

#include "lacuna/tensor/cpu/copy.h"
#include "lacuna/tensor/cpu/map.h"
#include "lacuna/tensor/cpu/normals.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

template <class T>
void add_block(T* out, const T* a, const T* b, const T* /*unused*/, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
}

void copy_elements(const MapLayout& layout, DType /*dtype*/) { cpu::copy_elements(layout); }

void add_elements(const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { cpu::map<T>(layout, add_block<T>); });
}

void count_up(const RawArray& out, int64_t begin, int64_t step) {
  auto* values = elements<int64_t>(out);
  for (int64_t i = 0, count = out.numel(); i < count; ++i) values[i] = begin + i * step;
}

void draw_samples(const RawArray& out, const Distribution& distribution) {
  with_compute_type(out.dtype(), [&]<class T>() {
    T* values = elements<T>(out);
    cpu::parallel_for(out.numel(), 8, [&](int64_t begin, int64_t end) {
      if constexpr (std::is_same_v<T, float>) {
        if (distribution.kind == Distribution::Kind::normal)
          return cpu::draw_normals(values, distribution.stream, begin, end);
      }
      for (int64_t i = begin; i < end; ++i) values[i] = distribution.sample<T>(i);
    });
  });
}

}  // namespace

constinit const TensorKernels TensorKernels::cpu{copy_elements, add_elements, count_up, draw_samples};

}  // namespace lacuna::detail
