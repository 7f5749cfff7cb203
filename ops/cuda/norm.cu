#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/row_statistics.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T, int kCount>
struct Norm {
  using Real = Compute<T>;
  using Values = Pack<Real, kCount>;

  explicit Norm(const NormRows& rows)
      : teams(rows.statistics.size(0), rows.x.size(-1), kCount),
        x(elements<T>(rows.x)),
        weight(elements<Real>(rows.weight)),
        statistics(elements<RowStatistics<Real>>(rows.statistics)),
        centred(rows.centred) {}

  __device__ Values load(const T* matrix, int64_t row, int64_t column) const {
    return load_pack<kCount>(matrix + row * teams.width + column);
  }

  __device__ Values normalised(int64_t row, int64_t column, const RowStatistics<Real>& of) const {
    Values values = load(x, row, column);
    for (Real& value : values.values) value = (value * of.unit - of.mean - of.residual) * of.scale;
    return values;
  }

  __device__ Real average(Real sum) const { return sum / static_cast<Real>(teams.width); }

  Teams teams;
  const T* x;
  const Real* weight;
  RowStatistics<Real>* statistics;
  bool centred;
};

/// As `measure` takes it.
template <class T, int kCount, class Real = Compute<T>>
struct Row {
  template <class Body>
  __device__ void for_values(int64_t column, const Body& body) const {
    const auto pack = norm.load(norm.x, row, column);
    for (const Real value : pack.values) body(value);
  }

  __device__ std::array<Real, 2> moments(Real unit, Real mean) const {
    const auto both = norm.teams.template sums<kCount, Real, 2>([&](int64_t column, Pack<Real, 2>& sums) {
      for_values(column, [&](Real value) {
        const Real d = value * unit - mean;
        sums[0] += d, sums[1] += d * d;
      });
    });
    return {norm.average(both[0]), norm.average(both[1])};
  }

  __device__ Real largest() const {
    Real top = 0;
    norm.teams.template for_packs<kCount>(
        [&](int64_t column) { for_values(column, [&](Real value) { top = fmax(top, fabs(value)); }); });
    return norm.teams.combine(top, Larger());
  }

  /// The teams of one warp shuffle together. A team that fills a block agrees on the flag.
  __device__ static bool any(bool flag) { return __any_sync(kWholeWarp, flag); }

  const Norm<T, kCount>& norm;
  int64_t row;
};

template <class T, int kCount, class Real = Compute<T>>
__global__ void norm_kernel(Norm<T, kCount> norm, T* out, const Real* bias, Real root_eps) {
  wait_for_earlier_kernels();
  const Teams& teams = norm.teams;
  teams.for_rows([&](int64_t row, bool is_real) {
    const RowStatistics<Real> found = measure(Row<T, kCount>{norm, row}, norm.centred, root_eps);
    if (!is_real) return;
    if (teams.is_leader()) norm.statistics[row] = found;
    teams.for_packs<kCount>([&](int64_t column) {
      auto y = norm.normalised(row, column, found);
      const auto weight = load_pack<kCount>(norm.weight + column);
      const auto shift = bias == nullptr ? Pack<Real, kCount>{} : load_pack<kCount>(bias + column);
      for (int i = 0; i < kCount; ++i) y[i] = y[i] * weight[i] + shift[i];
      store_pack(out + row * teams.width + column, y);
    });
  });
}

/// With n the normalised row and h = grad * weight: x_grad = unit * scale * (h - mean(h) - n * mean(h * n)).
template <class T, int kCount, class Real = Compute<T>>
__device__ void differentiate_row(const Norm<T, kCount>& norm, T* x_grad, const T* grad, int64_t row, bool is_real) {
  const Teams& teams = norm.teams;
  const RowStatistics<Real> found = norm.statistics[row];
  const auto weighted_grad = [&](int64_t column) {
    auto h = norm.load(grad, row, column);
    const auto weight = load_pack<kCount>(norm.weight + column);
    for (int i = 0; i < kCount; ++i) h[i] *= weight[i];
    return h;
  };
  // Summing in pieces would take more registers, and so fewer blocks would fit on a multiprocessor.
  Real plain = 0, along = 0;
  teams.for_packs<kCount>([&](int64_t column) {
    const auto h = weighted_grad(column), n = norm.normalised(row, column, found);
    for (int i = 0; i < kCount; ++i) plain += h[i], along += h[i] * n[i];
  });
  plain = norm.centred ? norm.average(teams.combine(plain, Plus())) : 0;
  along = norm.average(teams.combine(along, Plus()));
  const Real scale = found.unit * found.scale;
  if (!is_real) return;
  teams.for_packs<kCount>([&](int64_t column) {
    auto h = weighted_grad(column);
    const auto n = norm.normalised(row, column, found);
    for (int i = 0; i < kCount; ++i) h[i] = scale * (h[i] - plain - n[i] * along);
    store_pack(x_grad + row * teams.width + column, h);
  });
}

/// Short parts keep a small batch from waiting on a few threads, and long ones leave less to add up.
__host__ __device__ int64_t rows_per_part(int64_t rows) { return rows <= 4096 ? 4 : 16; }

/// Sums one pack of columns over the rows of one part.
template <class T, int kCount, class Real = Compute<T>>
__device__ void differentiate_parameters(const Norm<T, kCount>& norm, Real* parts, const T* grad, int64_t part,
                                         int64_t column) {
  const int64_t width = norm.teams.width, rows = rows_per_part(norm.teams.rows);
  Pack<Real, kCount> for_weight{}, for_bias{};
#pragma unroll 2
  for (int64_t row = part * rows; row < min(norm.teams.rows, (part + 1) * rows); ++row) {
    const auto g = norm.load(grad, row, column);
    const RowStatistics<Real> found = norm.statistics[row];
    const auto n = norm.normalised(row, column, found);
    for (int i = 0; i < kCount; ++i) for_weight[i] += g[i] * n[i], for_bias[i] += g[i];
  }
  store_pack(parts + 2 * part * width + column, for_weight);
  store_pack(parts + (2 * part + 1) * width + column, for_bias);
}

/// A block takes whole parts, so that it sums their columns while the rows are in the cache.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, 4)
    gradient_kernel(Norm<T, kCount> norm, T* x_grad, Compute<T>* parts, const T* grad, int64_t rows_per_block) {
  wait_for_earlier_kernels();
  const Teams& teams = norm.teams;
  const int64_t per_part = rows_per_part(teams.rows), packs = teams.width / kCount;
  for (int64_t first = blockIdx.x * rows_per_block; first < teams.rows; first += gridDim.x * rows_per_block) {
    for (int64_t row = first + threadIdx.x / teams.size; row < first + rows_per_block; row += kThreads / teams.size)
      differentiate_row(norm, x_grad, grad, min(row, teams.rows - 1), row < teams.rows);
    for (int64_t task = threadIdx.x; task < ceil_div(min(rows_per_block, teams.rows - first), per_part) * packs;
         task += kThreads) {
      int64_t part = task;
      const int64_t column = take_digit(part, packs) * kCount;
      differentiate_parameters(norm, parts, grad, first / per_part + part, column);
    }
  }
}

void norm_forward(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps) {
  with_packs(out.dtype(), out.size(-1), {rows.x.data_ptr(), rows.weight.data_ptr(), elements<void>(bias)},
             [&]<class T, int kCount>() {
               const Norm<T, kCount> norm(rows);
               launch_early(norm_kernel<T, kCount>, norm.teams.grid(), norm, elements<T>(out),
                            elements<Compute<T>>(bias), static_cast<Compute<T>>(std::sqrt(eps)));
             });
}

Buffer norm_backward(const NormRows& rows, const RawArray& x_grad, const RawArray& grad) {
  const int64_t width = grad.size(-1), count = rows.statistics.size(0);
  const Buffer parts({ceil_div(count, rows_per_part(count)), 2 * width}, rows.statistics.dtype(), device());
  with_packs(grad.dtype(), width, {rows.x.data_ptr(), rows.weight.data_ptr(), grad.data_ptr()},
             [&]<class T, int kCount>() {
               const Norm<T, kCount> norm(rows);
               const int64_t rows_per_block = std::max<int64_t>(rows_per_part(count), kThreads / norm.teams.size);
               launch_early(gradient_kernel<T, kCount>, Grid(ceil_div(count, rows_per_block)), norm,
                            elements<T>(x_grad), elements<Compute<T>>(parts), elements<T>(grad), rows_per_block);
             });
  return parts;
}

}  // namespace

const NormKernels NormKernels::cuda{norm_forward, norm_backward};

}  // namespace lacuna::detail
