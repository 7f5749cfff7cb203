#include <bit>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

// A rule adds a thread's elements to a State, in the order of their positions. It merges the threads' states, and
// finishes the last as an Out.

template <class T, class Result = T>
struct Total {
  using State = T;
  using Out = Result;

  __device__ State start() const { return 0; }
  template <class In>
  __device__ State add(State total, In element, int64_t /*position*/) const {
    return total + convert_element<T>(element);
  }
  __device__ State merge(State a, State b) const { return a + b; }
  __device__ Out finish(State total) const { return total; }
};

/// Eight booleans, of which the total counts the true ones at once.
enum class Booleans : uint64_t {};

/// For the word in which an array ends.
__device__ Booleans first_bytes(const Booleans* word, int count) {
  uint64_t bits = 0;
#pragma unroll 1
  while (count-- > 0) bits = bits << 8 | reinterpret_cast<const std::uint8_t*>(word)[count];
  return Booleans{bits};
}

struct Count : Total<int64_t> {
  using Total::add;
  __device__ State add(State total, Booleans word, int64_t /*position*/) const {
    return total + __popcll(static_cast<uint64_t>(word));
  }
};

template <class Result>
struct Quotient : Total<double, Result> {
  __device__ Result finish(double total) const { return static_cast<Result>(total / divisor); }

  double divisor;
};

template <class T>
struct Extreme : Total<T> {
  __device__ T start() const { return identity_of<T>(largest ? Combine::max : Combine::min); }
  template <class In>
  __device__ T add(T best, In element, int64_t /*position*/) const {
    return merge(best, convert_element<T>(element));
  }
  __device__ T merge(T a, T b) const { return beats(b, a, largest) ? b : a; }

  bool largest;
};

/// For a minimum, states hold the elements in reverse order.
template <class T>
struct PlaceOfExtreme {
  struct State {
    T value;
    int64_t position;
  };
  using Out = int64_t;

  __device__ State start() const { return {identity_of<T>(Combine::max), 0}; }
  __device__ State add(State best, State later, int64_t /*position*/) const {
    return beats(later.value, best.value, true) ? later : best;
  }
  template <class In>
  __device__ State add(State best, In element, int64_t position) const {
    const T x = convert_element<T>(element);
    if constexpr (std::is_integral_v<T>)
      return add(best, State{largest ? x : ~x, position}, 0);
    else
      return add(best, State{largest ? x : -x, position}, 0);
  }
  __device__ State merge(State a, State b) const { return b.position < a.position ? add(b, a, 0) : add(a, b, 0); }
  __device__ Out finish(State best) const { return best.position; }

  bool largest;
};

/// A block's threads form a table: neighbours take neighbouring packs of `inner`, and the table's rows share `length`.
/// A block reduces one piece of the length, for as many positions along `outer` as it has rows to spare.
struct Tiling {
  int64_t outer, length, inner;
  int64_t piece, pieces, strips;
  int across, down;  ///< Powers of two.
  /// For Booleans, the length of a row, which may begin and end inside a word.
  int64_t booleans;
};

/// A thread loads kCount elements at once, and keeps kKept states: one for each, or one if they lie along the length.
/// The tiling counts in those. With several pieces, `out` gets their states.
template <class Rule, class In, int kCount, int kKept>
__global__ void reduce_kernel(Rule rule, void* out, const In* x, Tiling tiling, int64_t tasks) {
  wait_for_earlier_kernels();
  using States = Pack<typename Rule::State, kKept>;
  constexpr int kFolded = kCount / kKept, kTogether = kKept == 1 ? 8 : 4;  // Loads in flight.
  // As 16-bit elements, they would take twice the registers.
  using Word = std::conditional_t<sizeof(In) * kCount == sizeof(uint4) && kCount != 1, uint4, Pack<In, kCount>>;
  __shared__ States table[kThreads];
  const int across_bits = __ffs(tiling.across) - 1, table_bits = across_bits + __ffs(tiling.down) - 1;
  const int row = threadIdx.x >> across_bits & (tiling.down - 1);
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    int64_t rest = task;
    const int64_t strip = tiling.strips == 1 ? 0 : take_digit(rest, tiling.strips);
    const int64_t column = (strip * tiling.across + (threadIdx.x & (tiling.across - 1))) * kKept;
    const int64_t piece = tiling.pieces == 1 ? 0 : take_digit(rest, tiling.pieces);
    const int64_t outer = (rest * kThreads + threadIdx.x) >> table_bits;
    const bool active = column < tiling.inner && outer < tiling.outer;

    States states;
#pragma unroll
    for (int i = 0; i < kKept; ++i) states[i] = rule.start();
    constexpr bool kIsRagged = std::is_same_v<In, Booleans>;
    const int64_t skipped = outer * tiling.booleans % 8, last_word = (skipped + tiling.booleans - 1) / 8;
    const int64_t end = active ? min(kIsRagged ? last_word + 1 : tiling.length, (piece + 1) * tiling.piece) : 0;
    const int64_t begin = piece * tiling.piece + row, stride = tiling.down * tiling.inner * kFolded;
    const In* from =
        x + ((kIsRagged ? outer * tiling.booleans / 8 : outer * tiling.length) + begin) * tiling.inner * kFolded +
        column;
    const auto steps = static_cast<int>(max(int64_t{0}, end - begin + tiling.down - 1) >> (table_bits - across_bits));
    for (int first = 0; first < steps; first += kTogether) {
      Word loaded[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i, from += stride) {
        if (first + i >= steps) continue;
        if constexpr (kIsRagged) {
          if (const int64_t all = tiling.outer * tiling.booleans; from == x + all / 8) {
            loaded[i][0] = first_bytes(from, all % 8);
            continue;
          }
        }
        loaded[i] = *reinterpret_cast<const Word*>(from);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (first + i >= steps) break;
        if constexpr (kIsRagged) {
          auto& bits = reinterpret_cast<uint64_t&>(loaded[i]);
          const int64_t word = begin + (first + i) * tiling.down;
          if (word == 0) bits &= ~0ULL << 8 * skipped;
          if (word == last_word) bits &= ~0ULL >> 8 * (-(skipped + tiling.booleans) & 7);
        }
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
          const int64_t position = begin * kFolded + ((first + i) * tiling.down * kFolded + j / kKept);
          states[j % kKept] = rule.add(states[j % kKept], reinterpret_cast<const In*>(&loaded[i])[j], position);
        }
      }
    }
    for (int half = tiling.down / 2; half > 0; half /= 2) {
      if (row >= half && row < 2 * half) table[threadIdx.x] = states;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kKept; ++i) {
        if (row < half) states[i] = rule.merge(states[i], table[threadIdx.x + half * tiling.across][i]);
      }
    }
    if (task + gridDim.x < tasks) __syncthreads();
    if (!active || row > 0) continue;
    const int64_t place = (outer * tiling.pieces + piece) * tiling.inner + column;
    if (tiling.pieces > 1) {
      store_pack(static_cast<Rule::State*>(out) + place, states);
      continue;
    }
    Pack<typename Rule::Out, kKept> results;
#pragma unroll
    for (int i = 0; i < kKept; ++i) results[i] = rule.finish(states[i]);
    store_pack(static_cast<Rule::Out*>(out) + place, results);
  }
}

template <class Rule, class In>
Buffer reduce_by(Rule rule, const In* x, Tiling sizes);

template <int kCount, int kKept, class Rule, class In>
Buffer reduce_pieces(Rule rule, const In* x, Tiling tiling) {
  constexpr int64_t kSteps = 16, kMostSteps = 64, kSector = 32, kFewElements = 1 << 21, kEnoughBlocks = 512;
  const auto fitting = [](int64_t wanted, int64_t most) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min(wanted, most))));
  };
  const bool is_small = tiling.outer * std::max(tiling.length, tiling.booleans) * tiling.inner <= kFewElements;
  tiling.length /= kCount / kKept;
  tiling.across = fitting(tiling.inner / kKept, kKept == 1 ? kWarp : kWarp / 2);
  // A short length takes one launch if the table is narrow, down to a sector of memory.
  const int narrowest = std::max<int>(1, kSector / (kCount * sizeof(In)));
  if (tiling.length <= kSteps * kThreads / narrowest && is_small) tiling.across = std::min(tiling.across, narrowest);
  tiling.down = fitting(ceil_div(tiling.length, is_small                  ? 4
                                                : sizeof(In) * kCount < 8 ? 2 * kSteps
                                                                          : kSteps),
                        kThreads / tiling.across);
  tiling.strips = ceil_div(tiling.inner, tiling.across * kKept);
  const int64_t blocks = ceil_div(tiling.outer, kThreads / (tiling.across * tiling.down)) * tiling.strips;
  const bool saves_a_launch = tiling.inner == 1 && tiling.length <= tiling.down * kMostSteps;
  tiling.piece = tiling.down * (blocks >= kEnoughBlocks || saves_a_launch ? kMostSteps : kSteps);
  tiling.pieces = ceil_div(tiling.length, tiling.piece);

  using State = Rule::State;
  const Buffer out = tiling.pieces == 1
                         ? Buffer({tiling.outer, 1, tiling.inner}, dtype_of<typename Rule::Out>(), device())
                         : Buffer({tiling.outer, tiling.pieces, tiling.inner, sizeof(State)}, DType::u8, device());
  launch_early(reduce_kernel<Rule, In, kCount, kKept>, Grid(blocks * tiling.pieces), rule, out.data_ptr(), x, tiling,
               blocks * tiling.pieces);
  return tiling.pieces == 1 ? out : reduce_by(rule, elements<State>(out), {tiling.outer, tiling.pieces, tiling.inner});
}

template <class Rule, class In>
Buffer reduce_by(Rule rule, const In* x, Tiling sizes) {
  if constexpr (sizeof(In) < 8) {
    constexpr int kPack = std::min<int>(8, 16 / sizeof(In));
    if (is_aligned(x) && sizes.inner == 1 && sizes.length % kPack == 0) return reduce_pieces<kPack, 1>(rule, x, sizes);
    if constexpr (sizeof(typename Rule::State) <= 8) {
      if (is_aligned(x) && sizes.inner % kPack == 0) return reduce_pieces<kPack, kPack>(rule, x, sizes);
    }
  }
  return reduce_pieces<1, 1>(rule, x, sizes);
}

Tiling sizes_of(const RawArray& x) { return {x.size(0), x.size(1), x.size(2)}; }

/// `rule_for(T())` gives the rule for the compute type T.
template <bool kTakesWhole, class RuleFor>
Buffer reduce_numbers(const RawArray& x, const RuleFor& rule_for) {
  Buffer out;
  const auto run = [&]<class T>() { out = reduce_by(rule_for(Compute<T>()), elements<T>(x), sizes_of(x)); };
  if (is_floating_point(x.dtype())) {
    with_float_type(x.dtype(), run);
  } else if constexpr (kTakesWhole) {
    run.template operator()<int64_t>();
  }
  return out;
}

Buffer reduce_middle(Combine how, const RawArray& x) {
  if (x.dtype() == DType::boolean) {
    const Tiling words{.outer = x.size(0), .length = ceil_div(x.size(1) + 7, 8), .inner = 1, .booleans = x.size(1)};
    const bool in_words = x.size(2) == 1 && is_aligned(x.data_ptr());
    return in_words ? reduce_by(Count(), elements<Booleans>(x), words)
                    : reduce_by(Count(), elements<std::uint8_t>(x), sizes_of(x));
  }
  if (how == Combine::sum) return reduce_numbers<true>(x, []<class T>(T) { return Total<T>(); });
  return reduce_numbers<true>(x, [how]<class T>(T) { return Extreme<T>{{}, how == Combine::max}; });
}

Buffer sum_middle(const RawArray& x, double divisor) {
  return reduce_numbers<false>(x, [divisor]<class T>(T) { return Quotient<T>{{}, divisor}; });
}

Buffer find_extremes(Combine how, const RawArray& x) {
  return reduce_numbers<true>(x, [how]<class T>(T) { return PlaceOfExtreme<T>{how == Combine::max}; });
}

}  // namespace

const ReduceKernels ReduceKernels::cuda{reduce_middle, sum_middle, find_extremes};

}  // namespace lacuna::detail
