#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kPacksInFlight = 4, kLargestTeam = 512;

/// CrossEntropyRows, as its kernel reads it.
template <class T, class Real = Compute<T>>
struct Classified {
  const T* logits;
  T* gradient;
  Real* losses;
  const int64_t* targets;
  const Real* weights;
  int64_t rows, width, classes, ignored;
  int team, weight_stride;
  Real smoothing, cap, scale;
  const char* op;
  BadIndex* report;

  /// -1 for a row that takes no part.
  __device__ int64_t target_of(int64_t row) const {
    if (row >= rows || targets[row] == ignored) return -1;
    if (targets[row] >= 0 && targets[row] < classes) return targets[row];
    report_bad_index(report, op, targets[row], classes);
    return -1;
  }

  __device__ static Real exponential(Real x) {
    if constexpr (kIsHalf<T>)
      return fast_exp2(x * 1.44269504F);
    else
      return exp(x);
  }

  template <int kCount>
  __device__ void fill_padding(Pack<Real, kCount>& pack, int64_t column, Real value) const {
    if (column + kCount <= classes) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack[i] = column + i < classes ? pack[i] : value;
  }

  /// Calls body(column, pack) for this thread's packs of a row. It asks for several before it waits for one.
  template <int kCount, class Body>
  __device__ void for_packs(const T* x, const Body& body) const {
    const int step = team * kCount;
    for (int64_t column = (threadIdx.x & (team - 1)) * kCount; column < width; column += kPacksInFlight * step) {
      Pack<T, kCount> packs[kPacksInFlight];
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        if (column + i * step < width) packs[i] = load_raw<kCount>(x + column + i * step);
      }
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        if (column + i * step < width) body(column + i * step, packs[i].template as<Real>());
      }
    }
  }
};

/// A team of threads reads a row for its largest score and its total, and again, from the caches, for the gradient.
template <class T, int kCount, bool kCapped, class Real = Compute<T>>
__global__ void __launch_bounds__(kLargestTeam, 2) cross_entropy_kernel(const __grid_constant__ Classified<T> p) {
  const int per_block = blockDim.x / p.team, member = threadIdx.x & (p.team - 1);
  const Real per_cap = kCapped ? 1 / p.cap : 0, per_class = 1 / static_cast<Real>(p.classes);
  const auto score_of = [&](Real logit) { return kCapped ? p.cap * tanh(logit * per_cap) : logit; };
  const auto finite = [](Real top) { return top == -kInfinity<Real> ? 0 : top; };
  for (int64_t first = int64_t{blockIdx.x} * per_block; first < p.rows; first += int64_t{gridDim.x} * per_block) {
    const int64_t row = first + threadIdx.x / p.team, target = p.target_of(row), start = row * p.width;
    // Only the thread that will overwrite the target's logit may read it.
    const bool has_target = target >= 0 && (target / kCount & (p.team - 1)) == member;
    const Real at_target = has_target ? score_of(convert_element<Real>(p.logits[start + target])) : 0;

    Real top = -kInfinity<Real>, total = 0;
    const auto add_to_total = [&](int64_t column, Pack<Real, kCount> scores) {
      for (Real& score : scores.values) score = score_of(score);
      p.fill_padding(scores, column, -kInfinity<Real>);
      const Real earlier = top;
      for (const Real score : scores.values) top = fmax(top, score);
      Real sum = 0;
      for (const Real score : scores.values) sum += p.exponential(score - finite(top));
      total = total * p.exponential(earlier - finite(top)) + sum;
    };
    if (target >= 0) p.template for_packs<kCount>(p.logits + start, add_to_total);
    const Real shift = finite(across_team(top, Larger(), p.team));
    total = across_team(total * p.exponential(top - shift), Plus(), p.team);
    if (total == 0) total = 1;

    Real mean_gap = 0;
    const auto add_gaps = [&](int64_t column, Pack<Real, kCount> gaps) {
      for (Real& gap : gaps.values) gap = shift - score_of(gap);
      p.fill_padding(gaps, column, 0);
      Real sum = 0;
      for (const Real gap : gaps.values) sum += gap * per_class;
      mean_gap += sum;
    };
    if (p.losses != nullptr && p.smoothing > 0) {
      if (target >= 0) p.template for_packs<kCount>(p.logits + start, add_gaps);
      mean_gap = across_team(mean_gap, Plus(), p.team);
    }
    if (row >= p.rows) continue;
    if (p.losses != nullptr && (target < 0 ? member == 0 : has_target)) {
      const Real own_gap = p.smoothing < 1 ? (1 - p.smoothing) * (shift - at_target) : 0;
      p.losses[row] = target < 0 ? 0 : log(total) + own_gap + p.smoothing * mean_gap;
    }

    if (p.gradient == nullptr) continue;
    if (target < 0) {
      for (int64_t column = member * kCount; column < p.width; column += p.team * kCount)
        store_pack(p.gradient + start + column, Pack<Real, kCount>{});
      continue;
    }
    const Real weight = p.scale * (p.weights == nullptr ? 1 : p.weights[row * p.weight_stride]);
    const Real inverse = 1 / total, spread = p.smoothing * per_class;
    const auto slope = [&](Real score, Real wanted) {
      const Real of_score = weight * (p.exponential(score - shift) * inverse - wanted);
      return kCapped ? of_score * (1 - score * per_cap * (score * per_cap)) : of_score;
    };
    p.template for_packs<kCount>(p.logits + start, [&](int64_t column, Pack<Real, kCount> values) {
      for (Real& value : values.values) value = slope(score_of(value), spread);
      p.fill_padding(values, column, 0);
      store_pack(p.gradient + start + column, values);
    });
    if (has_target) p.gradient[start + target] = convert_element<T>(slope(at_target, 1 - p.smoothing + spread));
  }
}

void cross_entropy_rows(const CrossEntropyRows& rows) {
  const int64_t width = rows.logits.size(-1), count = rows.targets.numel();
  with_packs(rows.logits.dtype(), width, {rows.logits.data_ptr()}, [&]<class T, int kCount>() {
    using Real = Compute<T>;
    const auto wanted = std::clamp<int64_t>(width / kCount / kPacksInFlight, 1, kLargestTeam);
    const auto team = static_cast<int>(std::bit_floor(static_cast<unsigned>(wanted)));
    const int threads = team > kWarp ? team : kThreads;
    launch(rows.softcap > 0 ? cross_entropy_kernel<T, kCount, true> : cross_entropy_kernel<T, kCount, false>,
           Grid(ceil_div(count * team, threads), threads),
           Classified<T>{elements<T>(rows.logits), elements<T>(rows.gradient), elements<Real>(rows.losses),
                         elements<int64_t>(rows.targets), elements<Real>(rows.row_weights), count, width, rows.classes,
                         rows.ignored, team, rows.row_weights.numel() > 1, static_cast<Real>(rows.smoothing),
                         static_cast<Real>(rows.softcap), static_cast<Real>(rows.scale), "cross_entropy",
                         bad_index_report()});
  });
}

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

const LossKernels LossKernels::cuda{cross_entropy_rows, check_range};

}  // namespace lacuna::detail
