#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class Real>
struct Targets {
  const int64_t* positions;
  int64_t ignored;
  const Real* weights;
  int weight_stride;
  Real at_target, elsewhere;  ///< The wanted probabilities.
  const char* op;
  BadIndex* report;

  /// -1 for a row that takes no part.
  __device__ int64_t of_row(int64_t row, int64_t width) const {
    const int64_t target = positions[row];
    if (target == ignored) return -1;
    if (target >= 0 && target < width) return target;
    report_bad_index(report, op, target, width);
    return -1;
  }
};

template <class T, int kCount, class Real = Compute<T>>
__global__ void softmax_kernel(Teams teams, SoftmaxResult result, void* outputs, const T* inputs,
                               Targets<Real> targets) {
  teams.for_rows([&](int64_t row, bool is_real) {
    const T* x = inputs + row * teams.width;
    Real shift = -kInfinity<Real>;
    teams.for_packs<kCount>([&](int64_t column) {
      for (const Real value : load_pack<kCount>(x + column).values) shift = fmax(shift, value);
    });
    shift = teams.combine(shift, Larger());
    if (shift == -kInfinity<Real>) shift = 0;
    Real total = teams.sums<kCount, Real, 1>([&](int64_t column, Pack<Real, 1>& sums) {
      for (const Real value : load_pack<kCount>(x + column).values) sums[0] += exp(value - shift);
    })[0];
    if (total == 0) total = 1;
    if (!is_real) return;

    const int64_t target = targets.positions == nullptr ? -1 : targets.of_row(row, teams.width);
    const Real log_total = log(total), inverse = 1 / total;
    if (result == SoftmaxResult::target_loss) {
      if (!teams.is_leader()) return;
      static_cast<Real*>(outputs)[row] = target < 0 ? 0 : log_total - (convert_element<Real>(x[target]) - shift);
      return;
    }
    const bool is_gradient = result == SoftmaxResult::target_gradient;
    const Real weight = is_gradient ? targets.weights[row * targets.weight_stride] : 1;
    teams.for_packs<kCount>([&](int64_t column) {
      Pack<Real, kCount> values = load_pack<kCount>(x + column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (result == SoftmaxResult::logarithms) {
          values[i] = values[i] - shift - log_total;
        } else {
          const Real wanted = column + i == target ? targets.at_target : targets.elsewhere;
          values[i] = is_gradient && target < 0 ? 0 : weight * (exp(values[i] - shift) * inverse - wanted);
        }
      }
      store_pack(static_cast<T*>(outputs) + row * teams.width + column, values);
    });
  });
}

template <class T, int kCount, class Real = Compute<T>>
__global__ void softmax_backward_kernel(Teams teams, T* out, const T* y, const T* grad) {
  teams.for_rows([&](int64_t row, bool is_real) {
    const int64_t start = row * teams.width;
    const Real dot = teams.sums<kCount, Real, 1>([&](int64_t column, Pack<Real, 1>& sums) {
      const auto p = load_pack<kCount>(y + start + column), g = load_pack<kCount>(grad + start + column);
      for (int i = 0; i < kCount; ++i) sums[0] += p[i] * g[i];
    })[0];
    if (!is_real) return;
    teams.for_packs<kCount>([&](int64_t column) {
      auto p = load_pack<kCount>(y + start + column);
      const auto g = load_pack<kCount>(grad + start + column);
      for (int i = 0; i < kCount; ++i) p[i] *= g[i] - dot;
      store_pack(out + start + column, p);
    });
  });
}

void softmax_forward(const SoftmaxRows& rows) {
  const int64_t width = rows.x.size(-1);
  const double spread = rows.smoothing / static_cast<double>(width);
  with_packs(rows.x.dtype(), width, {rows.x.data_ptr()}, [&]<class T, int kCount>() {
    const Teams teams(rows.x.numel() / width, width, kCount);
    const int weight_stride = rows.row_weights.defined() && rows.row_weights.numel() > 1;
    const Targets<Compute<T>> targets{elements<int64_t>(rows.targets),
                                      rows.ignored,
                                      elements<Compute<T>>(rows.row_weights),
                                      weight_stride,
                                      static_cast<Compute<T>>(1 - rows.smoothing + spread),
                                      static_cast<Compute<T>>(spread),
                                      "cross_entropy",
                                      bad_index_report()};
    launch(softmax_kernel<T, kCount>, teams.grid(), teams, rows.result, rows.out.data_ptr(), elements<T>(rows.x),
           targets);
  });
}

void softmax_backward(const RawArray& out, const RawArray& y, const RawArray& grad) {
  const int64_t width = y.size(-1);
  with_packs(y.dtype(), width, {y.data_ptr(), grad.data_ptr()}, [&]<class T, int kCount>() {
    const Teams teams(y.numel() / width, width, kCount);
    launch(softmax_backward_kernel<T, kCount>, teams.grid(), teams, elements<T>(out), elements<T>(y),
           elements<T>(grad));
  });
}

}  // namespace

const SoftmaxKernels SoftmaxKernels::cuda{softmax_forward, softmax_backward};

}  // namespace lacuna::detail
