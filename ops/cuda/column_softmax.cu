// A thread takes one column, which it reads from the L1 cache after the first time.

#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T, class Real = Compute<T>>
__global__ void columns_kernel(T* __restrict__ out, const T* __restrict__ x, const T* __restrict__ grad,
                               int64_t columns, int length, int64_t inner) {
  for (int64_t column = thread_index(); column < columns; column += thread_count()) {
    const int64_t first = column / inner * length * inner + column % inner;
    const auto for_each = [&](const auto& body) {
#pragma unroll 8
      for (int i = 0; i < length; ++i) body(first + i * inner, convert_element<Real>(x[first + i * inner]));
    };
    Real total = 0;
    if (grad != nullptr) {
      for_each([&](int64_t at, Real y) { total += y * convert_element<Real>(grad[at]); });
      for_each(
          [&](int64_t at, Real y) { out[at] = convert_element<T>(y * (convert_element<Real>(grad[at]) - total)); });
      continue;
    }
    Real top = -kInfinity<Real>;
    for_each([&](int64_t, Real score) { top = fmax(top, score); });
    if (top == -kInfinity<Real>) top = 0;
    for_each([&](int64_t, Real score) { total += exp(score - top); });
    const Real inverse = total == 0 ? 0 : 1 / total;
    for_each([&](int64_t at, Real score) { out[at] = convert_element<T>(exp(score - top) * inverse); });
  }
}

void run_columns(const RawArray& out, const RawArray& x, const RawArray& grad, int64_t length, int64_t inner) {
  with_float_type(x.dtype(), [&]<class T>() {
    const int64_t columns = x.numel() / length;
    launch(columns_kernel<T>, Grid::of_threads(columns), elements<T>(out), elements<T>(x), elements<T>(grad), columns,
           static_cast<int>(length), inner);
  });
}

}  // namespace

const ColumnSoftmaxKernels ColumnSoftmaxKernels::cuda{run_columns};

}  // namespace lacuna::detail
