#include <bit>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A block's threads form a table: neighbours take neighbouring packs of `inner`, and the table's rows share `length`.
/// A block reduces one piece of the length, for as many positions along `outer` as it has rows to spare.
struct Tiling {
  int64_t outer, length, inner;
  int64_t piece, pieces;
  int across, down;

  __host__ __device__ int stacked() const { return kThreads / (across * down); }
};

/// What the last launch makes of a sum in float64.
struct Quotient {
  double divisor = 1;
  DType dtype = DType::f64;
};

template <class T, int kCount, class Out>
__global__ void reduce_kernel(Combine how, void* out, const T* x, Tiling tiling, int64_t tasks, Quotient quotient) {
  wait_for_earlier_kernels();
  using Values = Pack<Out, kCount>;
  constexpr int kTogether = 4;  // Loads in flight.
  __shared__ Values table[kThreads];
  const int row = threadIdx.x / tiling.across % tiling.down;
  const auto merge = [how](Values& into, const Values& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) into[i] = combine(how, into[i], other[i]);
  };
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    int64_t rest = task;
    const int64_t strip = take_digit(rest, ceil_div(tiling.inner, tiling.across * kCount));
    const int64_t column = (strip * tiling.across + threadIdx.x % tiling.across) * kCount;
    const int64_t piece = take_digit(rest, tiling.pieces);
    const int64_t outer = rest * tiling.stacked() + threadIdx.x / (tiling.across * tiling.down);
    const bool active = column < tiling.inner && outer < tiling.outer;

    Values partial;
#pragma unroll
    for (int i = 0; i < kCount; ++i) partial[i] = identity_of<Out>(how);
    const int64_t end = active ? min(tiling.length, (piece + 1) * tiling.piece) : 0;
    const T* first = x + outer * tiling.length * tiling.inner + column;
    for (int64_t at = piece * tiling.piece + row; at < end; at += kTogether * tiling.down) {
      Pack<T, kCount> loaded[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        loaded[i] = load_raw<kCount>(first + (at + i * tiling.down < end ? at + i * tiling.down : at) * tiling.inner);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (at + i * tiling.down < end) merge(partial, loaded[i].template as<Out>());
      }
    }
    for (int half = tiling.down / 2; half > 0; half /= 2) {
      table[threadIdx.x] = partial;
      __syncthreads();
      if (row < half) merge(partial, table[threadIdx.x + half * tiling.across]);
      __syncthreads();
    }
    if (!active || row > 0) continue;
    const int64_t place = (outer * tiling.pieces + piece) * tiling.inner + column;
    if constexpr (std::is_same_v<Out, double>) {
      for (double& value : partial.values) value /= quotient.divisor;
      if (quotient.dtype == DType::f32) {
        store_pack(static_cast<float*>(out) + place, partial);
        continue;
      }
    }
    store_pack(static_cast<Out*>(out) + place, partial);
  }
}

template <class T, int kCount, class Out>
Buffer reduce_pieces(Combine how, const RawArray& x, Quotient quotient = {}) {
  constexpr int64_t kStepsPerThread = 16, kSector = 32, kFewElements = 1 << 21;
  const auto fitting = [](int64_t wanted, int64_t most) {
    return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::min(wanted, most))));
  };
  Tiling tiling{x.size(0), x.size(1), x.size(2)};
  tiling.across = fitting(tiling.inner / kCount, kCount == 1 ? kWarp : kWarp / 2);
  // A short length takes one launch if the table is narrow, down to a sector of memory.
  const int narrowest = std::max<int>(1, kSector / (kCount * sizeof(T)));
  if (tiling.length <= kStepsPerThread * kThreads / narrowest && x.numel() <= kFewElements)
    tiling.across = std::min(tiling.across, narrowest);
  tiling.down = fitting(ceil_div(tiling.length, 4), kThreads / tiling.across);
  tiling.piece = tiling.down * kStepsPerThread;
  tiling.pieces = ceil_div(tiling.length, tiling.piece);
  if (tiling.pieces > 1) quotient = {};
  const Buffer out({tiling.outer, tiling.pieces, tiling.inner},
                   std::is_same_v<Out, double> ? quotient.dtype : dtype_of<Out>(), device());
  const int64_t tasks =
      ceil_div(tiling.outer, tiling.stacked()) * tiling.pieces * ceil_div(tiling.inner, tiling.across * kCount);
  launch_early(reduce_kernel<T, kCount, Out>, Grid(tasks), how, out.data_ptr(), elements<T>(x), tiling, tasks,
               quotient);
  return out;
}

template <class T, class Out>
Buffer reduce_floats(Combine how, const RawArray& x, Quotient quotient = {}) {
  constexpr int kPack = 16 / sizeof(T);
  const bool in_packs = x.size(2) % kPack == 0 && is_aligned(x.data_ptr());
  return in_packs ? reduce_pieces<T, kPack, Out>(how, x, quotient) : reduce_pieces<T, 1, Out>(how, x, quotient);
}

Buffer reduce_middle(Combine how, const RawArray& x) {
  Buffer partial;
  if (is_floating_point(x.dtype()))
    with_float_type(x.dtype(), [&]<class T>() { partial = reduce_floats<T, Compute<T>>(how, x); });
  else
    partial = reduce_pieces<int64_t, 1, int64_t>(how, x);
  return partial.size(1) == 1 ? partial : reduce_middle(how, partial);
}

Buffer sum_middle(const RawArray& x, double divisor) {
  const Quotient quotient{divisor, compute_dtype(x.dtype())};
  Buffer partial;
  with_float_type(x.dtype(), [&]<class T>() { partial = reduce_floats<T, double>(Combine::sum, x, quotient); });
  while (partial.size(1) > 1) partial = reduce_floats<double, double>(Combine::sum, partial, quotient);
  return partial;
}

}  // namespace

const ReduceKernels ReduceKernels::cuda{reduce_middle, sum_middle};

}  // namespace lacuna::detail
