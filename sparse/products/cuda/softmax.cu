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

/// A team takes one row, which is a single stretch in CSR and one in each tile otherwise. Its first packs stay in
/// registers from one sweep to the next.
template <class T, int kPack, bool kBackward, class Real = Compute<T>>
__global__ void __launch_bounds__(Lanes::kBlock, 7)
    softmax_kernel(T* out, const T* x, const T* grad, Entries entries, Lanes team, int64_t tasks) {
  constexpr int kKept = 4;
  using Values = Pack<Real, kPack>;
  team.for_tasks(tasks, [&](int64_t task) {
    const int side = entries.side;
    const int64_t inner_row = take_digit(task, side), row = take_digit(task, entries.rows),
                  begin = entries.offsets[row];
    const int64_t first = task * entries.stored() + (begin * side + inner_row) * side,
                  length = (entries.offsets[row + 1] - begin) * side;
    const auto index_of = [&](int64_t turn) { return (turn * team.size + team.lane()) * kPack; };
    const auto place_of = [&](int64_t turn) {
      int64_t tile = index_of(turn);
      const int64_t column = side == 1 ? 0 : take_digit(tile, side);
      return first + tile * side * side + column;
    };
    int64_t places[kKept];
    Pack<T, kPack> kept[kKept], kept_grads[kKept];
#pragma unroll
    for (int turn = 0; turn < kKept; ++turn) {
      if (index_of(turn) >= length) break;
      kept[turn] = load_raw<kPack>(x + (places[turn] = place_of(turn)));
      if constexpr (kBackward) kept_grads[turn] = load_raw<kPack>(grad + places[turn]);
    }
    const auto sweep = [&](const auto& body) {
#pragma unroll
      for (int turn = 0; turn < kKept; ++turn) {
        if (index_of(turn) >= length) return;
        keep_packed(kept[turn]);
        if constexpr (kBackward) keep_packed(kept_grads[turn]);
        body(kept[turn].template as<Real>(), kBackward ? kept_grads[turn].template as<Real>() : Values{}, places[turn]);
      }
#pragma unroll 2
      for (int64_t turn = kKept; index_of(turn) < length; ++turn) {
        const int64_t at = place_of(turn);
        body(load_pack<kPack>(x + at), kBackward ? load_pack<kPack>(grad + at) : Values{}, at);
      }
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
        for (Real& value : values.values) value = (kIsHalf<T> ? __expf(value - shift) : exp(value - shift)) * factor;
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
      const Lanes team(std::max<int64_t>(mean / kPack / 2, 8));
      launch(slopes == nullptr ? softmax_kernel<T, kPack, false> : softmax_kernel<T, kPack, true>, team.grid(tasks),
             elements<T>(out), values, slopes, entries, team, tasks);
    };
    const bool takes_packs = entries.side % kPerLane<T> == 0 && is_aligned(values) && is_aligned(slopes);
    takes_packs ? run.template operator()<kPerLane<T>>() : run.template operator()<1>();
  });
}

}  // namespace

const SparseSoftmaxKernels SparseSoftmaxKernels::cuda{normalise_rows};

}  // namespace lacuna::detail
