#include <numbers>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// Kahan's sum, or the later terms of a long row would be lost in rounding.
template <class Real>
struct LongSum {
  template <int kPack>
  __device__ void add(const Pack<Real, kPack>& terms) {
    Real corrected = -excess;
    for (const Real term : terms.values) corrected += term;
    const Real before = total;
    total += corrected;
    excess = total - before - corrected;
  }

  Real total = 0, excess = 0;
};

/// Stops the compiler from keeping the widened elements of one sweep for the next, in twice the registers.
template <class T, int kPack>
__device__ void keep_packed(Pack<T, kPack>& pack) {
  if constexpr (kIsHalf<T> && kPack == 8) {
    auto& words = reinterpret_cast<uint4&>(pack);
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  }
}

/// How far a lane moves from one of its packs to the next, so that it need not divide for each.
struct Stride {
  Stride(int elements, int side)
      : places(int64_t{elements / side} * side * side + elements % side), columns(elements % side) {}

  int64_t places;
  int columns;
};

struct Cursor {
  __device__ void advance(const Stride& stride, int side) {
    place += stride.places, column += stride.columns;
    if (column >= side) place += int64_t{side} * (side - 1), column -= side;
  }

  int64_t place;
  int column;  ///< Within its tile.
};

/// So many of a lane's packs stay in registers from one sweep to the next.
constexpr int kKept = 8;

/// A team takes one row, which is a single stretch in CSR and one in each tile otherwise.
template <class T, int kPack, bool kBackward, class Real = Compute<T>>
__global__ void __launch_bounds__(Lanes::kBlock, kPack == 1 ? 7 : 4)
    softmax_kernel(T* out, const T* x, const T* grad, Entries entries, Lanes team, Stride stride, int64_t tasks) {
  using Values = Pack<Real, kPack>;
  team.for_tasks(tasks, [&](int64_t task) {
    const int side = entries.side;
    const int64_t inner_row = take_digit(task, side), row = take_digit(task, entries.rows),
                  begin = entries.offsets[row], packs = (entries.offsets[row + 1] - begin) * (side / kPack),
                  turns = (packs - team.lane() + team.size - 1) >> (__ffs(team.size) - 1);
    const int tile = team.lane() * kPack / side, column = team.lane() * kPack - tile * side;
    const Cursor first{task * entries.stored() + ((begin + tile) * side + inner_row) * side + column, column};
    Pack<T, kPack> kept[kKept], kept_grads[kKept];
    Cursor rest = first;
#pragma unroll
    for (int turn = 0; turn < kKept; ++turn, rest.advance(stride, side)) {
      if (turn >= turns) break;
      kept[turn] = load_raw<kPack>(x + rest.place);
      if constexpr (kBackward) kept_grads[turn] = load_raw<kPack>(grad + rest.place);
    }
    const auto sweep = [&](const auto& body) {
      Cursor at = first;
#pragma unroll
      for (int turn = 0; turn < kKept; ++turn, at.advance(stride, side)) {
        if (turn >= turns) return;
        keep_packed(kept[turn]);
        if constexpr (kBackward) keep_packed(kept_grads[turn]);
        body(kept[turn].template as<Real>(), kBackward ? kept_grads[turn].template as<Real>() : Values{}, at.place);
      }
      at = rest;
#pragma unroll 2
      for (int64_t turn = kKept; turn < turns; ++turn, at.advance(stride, side))
        body(load_pack<kPack>(x + at.place), kBackward ? load_pack<kPack>(grad + at.place) : Values{}, at.place);
    };

    LongSum<Real> sum;
    if constexpr (kBackward) {
      sweep([&](Values y, const Values& slopes, int64_t) {
        for (int i = 0; i < kPack; ++i) y[i] *= slopes[i];
        sum.add(y);
      });
      const Real total = team.combine(sum.total, Plus());
      sweep([&](Values y, const Values& slopes, int64_t at) {
        for (int i = 0; i < kPack; ++i) y[i] *= slopes[i] - total;
        store_pack(out + at, y);
      });
    } else {
      Real shift = -kInfinity<Real>;
      sweep([&](const Values& values, const Values&, int64_t) {
        for (const Real value : values.values) shift = fmax(shift, value);
      });
      shift = team.combine(shift, Larger());
      if (shift == -kInfinity<Real>) shift = 0;
      const auto weights = [&](Values values, Real factor) {
        for (Real& value : values.values)
          value =
              (kIsHalf<T> ? fast_exp2((value - shift) * std::numbers::log2e_v<float>) : exp(value - shift)) * factor;
        return values;
      };
      sweep([&](const Values& values, const Values&, int64_t) { sum.add(weights(values, 1)); });
      const Real total = team.combine(sum.total, Plus()), inverse = total == 0 ? 0 : 1 / total;
      sweep([&](const Values& values, const Values&, int64_t at) { store_pack(out + at, weights(values, inverse)); });
    }
  });
}

void normalise_rows(const RawArray& out, const RawArray& x, const RawArray& grad, const Entries& entries) {
  const int64_t tasks = x.numel() / entries.stored() * entries.rows * entries.side, mean = x.numel() / tasks;
  with_float_type(x.dtype(), [&]<class T>() {
    const T *values = elements<T>(x), *slopes = elements<T>(grad);
    const auto run = [&]<int kPack>() {
      // Each lane pays for finding its row, so it takes as many packs as it can keep.
      const Lanes team(std::max<int64_t>(mean / kPack / kKept, 8));
      launch(slopes == nullptr ? softmax_kernel<T, kPack, false> : softmax_kernel<T, kPack, true>, team.grid(tasks),
             elements<T>(out), values, slopes, entries, team, Stride(team.size * kPack, entries.side), tasks);
    };
    const bool takes_packs = entries.side % kPerLane<T> == 0 && is_aligned(values) && is_aligned(slopes);
    takes_packs ? run.template operator()<kPerLane<T>>() : run.template operator()<1>();
  });
}

/// A thread walks one row for one channel.
template <class T>
__global__ void winners_kernel(WinnerSearch search) {
  const Entries& entries = search.entries;
  for (int64_t at = thread_index(); at < search.batch * entries.rows * search.channels; at += thread_count()) {
    int64_t member = at;
    const int64_t channel = take_digit(member, search.channels), row = take_digit(member, entries.rows);
    const T* values = static_cast<const T*>(search.values) + member * (1 + entries.nnz);
    const T* x = static_cast<const T*>(search.x) + member * (1 + search.columns) * search.channels + channel;
    const int64_t first_column = 1 + entries.first_column(row), end = entries.offsets[row + 1];
    int64_t best_entry = 0, best_column = 0;
    T best = 0;
    for (int64_t entry = entries.offsets[row]; entry < end; ++entry) {
      const int64_t column = first_column + entries.columns[entry];
      const T product = values[1 + entry] * x[column * search.channels];
      if (best_entry > 0 && !beats(product, best, search.sign > 0)) continue;
      best = product;
      best_entry = 1 + entry;
      best_column = column;
    }
    search.best_entries[at] = best_entry;
    search.best_columns[at] = best_column;
  }
}

void find_winners(const WinnerSearch& search) {
  with_real_type(search.dtype, [&]<class T>() {
    launch(winners_kernel<T>, Grid::of_threads(search.batch * search.entries.rows * search.channels), search);
  });
}

}  // namespace

const RowReductionKernels RowReductionKernels::cuda{normalise_rows, find_winners};

}  // namespace lacuna::detail
