#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T, int kCount, class Real = Compute<T>>
__global__ void softmax_kernel(Teams teams, SoftmaxResult result, T* __restrict__ outputs,
                               const T* __restrict__ inputs) {
  teams.for_rows([&](int64_t row, bool is_real) {
    const T* x = inputs + row * teams.width;
    Real shift = -kInfinity<Real>;
    teams.for_packs<kCount>([&](int64_t column) {
      for (const Real value : load_pack<kCount>(x + column).values) shift = fmax(shift, value);
    });
    shift = across_team(shift, Larger(), teams.size);
    if (shift == -kInfinity<Real>) shift = 0;
    Real total = teams.sum<kCount, Real>([&](int64_t column, Real& sum) {
      for (const Real value : load_pack<kCount>(x + column).values) sum += exp(value - shift);
    });
    if (total == 0) total = 1;
    if (!is_real) return;

    const Real log_total = log(total), inverse = 1 / total;
    teams.for_packs<kCount>([&](int64_t column) {
      Pack<Real, kCount> values = load_pack<kCount>(x + column);
#pragma unroll
      for (Real& value : values.values)
        value = result == SoftmaxResult::logarithms ? value - shift - log_total : exp(value - shift) * inverse;
      store_pack(outputs + row * teams.width + column, values);
    });
  });
}

template <class T, int kCount, class Real = Compute<T>>
__global__ void softmax_backward_kernel(Teams teams, bool of_logarithms, T* __restrict__ out, const T* __restrict__ y,
                                        const T* __restrict__ grad) {
  teams.for_rows([&](int64_t row, bool is_real) {
    const int64_t start = row * teams.width;
    const Real dot = teams.sum<kCount, Real>([&](int64_t column, Real& sum) {
      const auto p = load_pack<kCount>(y + start + column), g = load_pack<kCount>(grad + start + column);
      for (int i = 0; i < kCount; ++i) sum += (of_logarithms ? 1 : p[i]) * g[i];
    });
    if (!is_real) return;
    teams.for_packs<kCount>([&](int64_t column) {
      auto p = load_pack<kCount>(y + start + column);
      const auto g = load_pack<kCount>(grad + start + column);
      for (int i = 0; i < kCount; ++i) p[i] = of_logarithms ? g[i] - exp(p[i]) * dot : p[i] * (g[i] - dot);
      store_pack(out + start + column, p);
    });
  });
}

void softmax_rows(SoftmaxResult result, const RawArray& out, const RawArray& x, const RawArray& grad) {
  const int64_t width = x.size(-1);
  with_packs(x.dtype(), width, {x.data_ptr(), grad.data_ptr()}, [&]<class T, int kCount>() {
    const Teams teams(x.numel() / width, width, kCount);
    if (!grad.defined())
      return launch(softmax_kernel<T, kCount>, teams.grid(), teams, result, elements<T>(out), elements<T>(x));
    launch(softmax_backward_kernel<T, kCount>, teams.grid(), teams, result == SoftmaxResult::logarithms,
           elements<T>(out), elements<T>(x), elements<T>(grad));
  });
}

/// A thread takes one column, which it reads from the L1 cache after the first time.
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

const SoftmaxKernels SoftmaxKernels::cuda{softmax_rows, run_columns};

}  // namespace lacuna::detail
