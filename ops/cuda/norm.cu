#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/row_statistics.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kMostThreads = 768, kShift = 20;

/// A team of threads takes row after row, and each thread keeps to one pack of columns, whose weights stay in its
/// registers. A long row has more packs than a block has threads, and those further packs are read each time.
template <class T, int kCount, bool kIsLong>
struct Norm {
  using Real = Compute<T>;
  using Values = Pack<Real, kCount>;
  /// A pack that is on its way. As elements, it would be unpacked, and so waited for, at once.
  using Word = std::conditional_t<kCount == 1, T, uint4>;

  /// Calls body(row), as often in all the threads of a block. The last rows may not exist.
  template <class Body>
  __device__ void for_rows(const Body& body) const {
    const int own = own_team();
    for (int64_t row = int64_t{blockIdx.x} * teams + own; row - own < rows; row += gridDim.x * teams) body(row);
  }

  template <class Body>
  __device__ void for_further_packs(const Body& body) const {
    for (int64_t at = column() + team * kCount; kIsLong && at < width; at += team * kCount) body(at);
  }

  /// A multiplication stands in for the division, which the compiler would repeat for each row to spare a register.
  __device__ int own_team() const { return threadIdx.x * per_team >> kShift; }
  __device__ int member() const { return threadIdx.x - own_team() * team; }
  __device__ bool has_columns() const { return member() < packs; }
  __device__ int column() const { return has_columns() ? member() * kCount : 0; }

  __device__ Word load(const T* matrix, int64_t row, int64_t at) const {
    return matrix == nullptr ? Word{} : *reinterpret_cast<const Word*>(matrix + min(row, rows - 1) * width + at);
  }
  __device__ static Values unpacked(const Word& word) { return load_pack<kCount>(reinterpret_cast<const T*>(&word)); }

  /// A thread has few loads under way, so it sends for its next row.
  __device__ void prefetch(const T* matrix, int64_t row) const {
    if (const int64_t next = row + gridDim.x * teams; next < rows && matrix != nullptr)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix + next * width + column()));
  }

  __device__ Values parameter(const void* data, int64_t at) const {
    if (data == nullptr) return {};
    if (has_wide_parameters) return load_pack<kCount>(static_cast<const Real*>(data) + at);
    return load_pack<kCount>(static_cast<const T*>(data) + at);
  }

  __device__ static Values normalised(const Word& word, const RowStatistics<Real>& of) {
    Values values = unpacked(word);
    for (Real& value : values.values) value = (value * of.unit - of.mean - of.residual) * of.scale;
    return values;
  }

  /// Of both numbers across a team, which is part of a warp or whole warps. Calls take the two tables in turn.
  template <class Merge>
  __device__ std::array<Real, 2> combine(std::array<Real, 2> both, Merge merge, int& turn) const {
    __shared__ Pack<Real, 2> tables[2][kMostThreads / kWarp];
    for (Real& each : both) each = across_lanes_of(team, each, merge);
    if (team <= kWarp) return both;
    Pack<Real, 2>* of_warps = tables[turn ^= 1];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = {both[0], both[1]};
    __syncthreads();
    of_warps += own_team() * (team / kWarp);
    both = {of_warps[0][0], of_warps[0][1]};
#pragma unroll 1
    for (unsigned warp = 1; warp < team / kWarp; ++warp)
      both = {merge(both[0], of_warps[warp][0]), merge(both[1], of_warps[warp][1])};
    return both;
  }

  __device__ std::array<Real, 2> averages(const std::array<Real, 2>& sums, int& turn) const {
    const std::array<Real, 2> totals = combine(sums, Plus(), turn);
    // The correction makes the mean of a constant row exact, in fewer instructions than a division takes.
    const Real mean = totals[0] * per_column;
    return {fma(fma(-mean, count, totals[0]), per_column, mean), totals[1] * per_column};
  }

  const T* x;
  const void* weight;
  RowStatistics<Real>* statistics;
  int64_t rows, width;
  Real count, per_column;                 ///< The width, and its inverse.
  unsigned packs, team, teams, per_team;  ///< The last is 2^kShift / team.
  bool centred, has_wide_parameters;
};

/// As `measure` takes it.
template <class T, int kCount, bool kIsLong, class Real = Compute<T>>
struct Row {
  template <class Body>
  __device__ void for_packs(const Body& body) const {
    if (norm.has_columns()) body(norm.unpacked(first));
    norm.for_further_packs([&](int64_t at) { body(norm.unpacked(norm.load(norm.x, row, at))); });
  }

  __device__ std::array<Real, 2> moments(Real unit, Real mean) const {
    std::conditional_t<kIsLong, double, Real> plain = 0, squares = 0;  // Or later terms would be lost in rounding.
    for_packs([&](const Pack<Real, kCount>& pack) {
      Real sums[2] = {};
      for (const Real value : pack.values) {
        const Real d = value * unit - mean;
        sums[0] += d, sums[1] += d * d;
      }
      plain += sums[0], squares += sums[1];
    });
    return norm.averages({static_cast<Real>(plain), static_cast<Real>(squares)}, turn);
  }

  __device__ Real largest() const {
    Real top = 0;
    for_packs([&](const Pack<Real, kCount>& pack) {
      for (const Real value : pack.values) top = fmax(top, fabs(value));
    });
    return norm.combine({top, 0}, Larger(), turn)[0];
  }

  /// The teams of one warp shuffle together. A larger team has its block to itself, and agrees on the flag.
  __device__ static bool any(bool flag) { return __any_sync(kWholeWarp, flag); }

  const Norm<T, kCount, kIsLong>& norm;
  int64_t row;
  typename Norm<T, kCount, kIsLong>::Word first;
  int& turn;
};

template <class T, int kCount, bool kIsLong, class Real = Compute<T>>
__global__ void __maxnreg__(sizeof(T) == 8 || kIsLong ? 80 : 64)
    norm_kernel(const __grid_constant__ Norm<T, kCount, kIsLong> norm, T* out, const void* bias, Real root_eps) {
  wait_for_earlier_kernels();
  const int column = norm.column();
  auto next = norm.load(norm.x, int64_t{blockIdx.x} * norm.teams + norm.own_team(), column);
  const auto own_weight = norm.parameter(norm.weight, column), own_bias = norm.parameter(bias, column);
  int turn = 0;
  norm.for_rows([&](int64_t row) {
    const Row<T, kCount, kIsLong> own{norm, row, next, turn};
    if (row + gridDim.x * norm.teams < norm.rows) next = norm.load(norm.x, row + gridDim.x * norm.teams, column);
    norm.prefetch(norm.x, row + gridDim.x * norm.teams);
    const RowStatistics<Real> found = measure(own, norm.centred, root_eps);
    if (row >= norm.rows || !norm.has_columns()) return;
    if (column == 0) norm.statistics[row] = found;
    const auto finish = [&](const auto& x, const auto& weight, const auto& shift, int64_t at) {
      auto y = norm.normalised(x, found);
      for (int i = 0; i < kCount; ++i) y[i] = y[i] * weight[i] + shift[i];
      store_pack(out + row * norm.width + at, y);
    };
    finish(own.first, own_weight, own_bias, column);
    norm.for_further_packs([&](int64_t at) {
      finish(norm.load(norm.x, row, at), norm.parameter(norm.weight, at), norm.parameter(bias, at), at);
    });
  });
}

/// With n the normalised row and h = grad * weight: x_grad = unit * scale * (h - mean(h) - n * mean(h * n)) + addend.
/// Each block leaves one row of sums for the weight's gradient, and one for the bias's.
template <class T, int kCount, bool kIsLong, class Real = Compute<T>>
__global__ void __launch_bounds__(kMostThreads)
    gradient_kernel(const __grid_constant__ Norm<T, kCount, kIsLong> norm, T* x_grad, Real* parts, const T* grad,
                    const T* addend) {
  using Values = Pack<Real, kCount>;
  struct Inputs {
    typename Norm<T, kCount, kIsLong>::Word x, grad, addend;
  };
  wait_for_earlier_kernels();
  const int column = norm.column();
  const Values own_weight = norm.parameter(norm.weight, column);
  const auto part = [&](int which) { return parts + (int64_t{gridDim.x} * which + blockIdx.x) * norm.width; };
  Values own_sums[2] = {};
  int turn = 0;
  norm.for_rows([&](int64_t row) {
    const auto fetch = [&](int64_t at) {
      return Inputs{norm.load(norm.x, row, at), norm.load(grad, row, at), norm.load(addend, row, at)};
    };
    const Inputs own = fetch(column);
    const RowStatistics<Real> found = norm.statistics[min(row, norm.rows - 1)];
    norm.prefetch(norm.x, row), norm.prefetch(grad, row), norm.prefetch(addend, row);

    std::array<Real, 2> means{};
    const auto add_up = [&](const Inputs& in, const Values& weight) {
      const Values n = norm.normalised(in.x, found), g = norm.unpacked(in.grad);
      for (int i = 0; i < kCount; ++i) means[0] += g[i] * weight[i], means[1] += g[i] * weight[i] * n[i];
    };
    if (norm.has_columns()) add_up(own, own_weight);
    norm.for_further_packs([&](int64_t at) { add_up(fetch(at), norm.parameter(norm.weight, at)); });
    means = norm.averages(means, turn);
    if (!norm.centred) means[0] = 0;
    if (row >= norm.rows || !norm.has_columns()) return;

    const auto finish = [&](const Inputs& in, const Values& weight, int64_t at, Values(&sums)[2]) {
      const Values n = norm.normalised(in.x, found), g = norm.unpacked(in.grad);
      Values total = norm.unpacked(in.addend);
      for (int i = 0; i < kCount; ++i) {
        total[i] += found.unit * found.scale * (g[i] * weight[i] - means[0] - n[i] * means[1]);
        sums[0][i] += g[i] * n[i], sums[1][i] += g[i];
      }
      store_pack(x_grad + row * norm.width + at, total);
    };
    finish(own, own_weight, column, own_sums);
    norm.for_further_packs([&](int64_t at) {
      Values sums[2] = {};
      for (int which = 0; which < 2 && row != blockIdx.x; ++which) sums[which] = load_pack<kCount>(part(which) + at);
      finish(fetch(at), norm.parameter(norm.weight, at), at, sums);
      for (int which = 0; which < 2; ++which) store_pack(part(which) + at, sums[which]);
    });
  });
  __shared__ Values table[kMostThreads];
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    __syncthreads();
    table[threadIdx.x] = own_sums[which];
    __syncthreads();
    for (int at = threadIdx.x; at < min(norm.width, int64_t{norm.team} * kCount); at += blockDim.x) {
      Real total = 0;
      for (unsigned other = 0; other < norm.teams; ++other)
        total += table[other * norm.team + at / kCount][at % kCount];
      part(which)[at] = total;
    }
  }
}

/// Calls body(norm, grid). In backward, there are only as many blocks as run at once.
template <bool kForward, class Body>
void with_norm(const NormRows& rows, std::initializer_list<const void*> arrays, const Body& body) {
  const int64_t width = rows.x.size(-1), count = rows.statistics.size(0);
  with_packs(rows.x.dtype(), width, arrays, [&]<class T, int kCount>() {
    using Real = Compute<T>;
    const auto packs = static_cast<unsigned>(std::min<int64_t>(width / kCount, kMostThreads));
    const auto team = static_cast<unsigned>(packs <= kWarp ? std::bit_ceil(packs) : round_up(packs, kWarp));
    const unsigned teams = kForward ? (team > kWarp ? 1 : 4 * kWarp / team) : std::max(1U, kMostThreads / 2 / team);
    const int resident = multiprocessor_count() * std::max(1U, (kForward ? 2048 : kMostThreads) / (teams * team));
    const Grid grid(std::min<int64_t>(ceil_div(count, teams), resident), teams * team);
    const auto run = [&]<bool kIsLong>() {
      body(Norm<T, kCount, kIsLong>{elements<T>(rows.x), rows.weight.data_ptr(),
                                    elements<RowStatistics<Real>>(rows.statistics), count, width,
                                    static_cast<Real>(width), 1 / static_cast<Real>(width), packs, team, teams,
                                    ((1U << kShift) + team - 1) / team, rows.centred,
                                    rows.weight.dtype() != rows.x.dtype()},
           grid);
    };
    width > team* kCount ? run.template operator()<true>() : run.template operator()<false>();
  });
}

void norm_forward(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps) {
  with_norm<true>(rows, {rows.x.data_ptr(), rows.weight.data_ptr(), bias.data_ptr()},
                  [&]<class T, int kCount, bool kIsLong>(const Norm<T, kCount, kIsLong>& norm, Grid grid) {
                    launch_early(norm_kernel<T, kCount, kIsLong>, grid, norm, elements<T>(out), bias.data_ptr(),
                                 static_cast<Compute<T>>(std::sqrt(eps)));
                  });
}

Buffer norm_backward(const NormRows& rows, const RawArray& x_grad, const RawArray& grad, const RawArray& addend) {
  Buffer parts;
  with_norm<false>(rows, {rows.x.data_ptr(), rows.weight.data_ptr(), grad.data_ptr(), addend.data_ptr()},
                   [&]<class T, int kCount, bool kIsLong>(const Norm<T, kCount, kIsLong>& norm, Grid grid) {
                     parts = Buffer({2, grid.blocks, norm.width}, rows.statistics.dtype(), device());
                     launch_early(gradient_kernel<T, kCount, kIsLong>, grid, norm, elements<T>(x_grad),
                                  elements<Compute<T>>(parts), elements<T>(grad), elements<T>(addend));
                   });
  return parts;
}

template <class T>
__global__ void distances_kernel(Distances job) {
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

void distances_from_products(const Distances& job) {
  launch(job.dtype == DType::f64 ? distances_kernel<double> : distances_kernel<float>,
         Grid::of_threads(job.batch * job.m * job.n), job);
}

}  // namespace

const NormKernels NormKernels::cuda{norm_forward, norm_backward, distances_from_products};

}  // namespace lacuna::detail
