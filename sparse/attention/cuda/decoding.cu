// One kernel appends new tokens to a cache, attends over it, merges its parts and advances the count, since a step of
// decoding is bound by the number of its kernels.

#include <bit>

#include "lacuna/sparse/attention/cuda/entry_pair.cuh"
#include "lacuna/sparse/attention/kernels/decoding.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kPack = 8, kBlock = 128, kWarps = kBlock / kWarp, kSlice = kPack * kWarp;

__device__ uint4 zeros[sizeof(Pack<double, kPack>) / sizeof(uint4)];

/// Whether every other block of these has come here before. It leaves the counter at zero for the next kernel.
__device__ bool is_last(int64_t* counter, unsigned blocks) {
  return atomicInc(reinterpret_cast<unsigned*>(counter), blocks - 1) == blocks - 1;
}

/// One head's keys or values. The new tokens are read from where they came, so no block waits for the one that appends
/// them.
template <class T>
class Tokens {
 public:
  __device__ Tokens(const Heads& cache, const Heads& fresh, const Head& head, int column, int begin)
      : cache_(cache.row<T>(head) + column),
        fresh_(fresh.row<T>(head) + column),
        cache_stride_(static_cast<int>(cache.row_stride)),
        fresh_stride_(static_cast<int>(fresh.row_stride)),
        begin_(begin) {}

  __device__ const T* operator[](int key) const {
    return key < begin_ ? cache_ + int64_t{key} * cache_stride_ : fresh_ + int64_t{key - begin_} * fresh_stride_;
  }
  __device__ void append(int key, int shift = 0) const {
    store_pack(cache_ + int64_t{key} * cache_stride_ + shift, load_raw<kPack>((*this)[key] + shift));
  }

 private:
  T *cache_, *fresh_;
  int cache_stride_, fresh_stride_, begin_;
};

/// The softmax of some of a row's keys, with a pack of its weighted sums.
template <class Real>
struct Softmax {
  __device__ Real weight_of(Real score) const { return exp((score - finite_top(top)) * unit); }

  __device__ void raise_top(Real larger) {
    const Real previous = top;
    top = larger;
    const Real kept = weight_of(previous);
    total *= kept;
    for (Real& sum : sums.values) sum *= kept;
  }

  Real unit, top = -kInfinity<Real>, total = 0;
  Pack<Real, kPack> sums{};
};

/// The blocks of a task take one query, and one slice of the values' columns. Each takes a part of the keys, and a team
/// of its lanes takes a key. A plain kernel has no code for options, or for keys wider than a slice.
template <class T, bool kIsPlain, class Real = Compute<T>>
__global__ void __launch_bounds__(kBlock) decoding_kernel(const __grid_constant__ DecodingStep step, int team,
                                                          Real* parts, const __grid_constant__ AttentionProblem p) {
  constexpr int kInFlight = 8 / sizeof(T);
  const ScoreRule& rule = p.rule;
  const unsigned task = blockIdx.x, part = blockIdx.y, tokens = p.q.rows, heads = p.q.heads,
                 group = heads / static_cast<unsigned>(p.k.heads), slices = kIsPlain ? 1 : ceil_div(p.v.width, kSlice);
  const unsigned slice = task % slices, query = task / slices % tokens, flat = task / slices / tokens;
  const Head head{flat, flat / heads, flat % heads, flat % heads / group};
  const int teams = kBlock / team, lane = threadIdx.x % team, own_team = threadIdx.x / team;
  const int channel = lane * kPack, columns = min(p.v.width - slice * kSlice, int64_t{kSlice});
  const auto* nothing = reinterpret_cast<const T*>(zeros);
  const T* q = p.q.row<T>(head, query) + channel;
  const bool has_channels = channel < p.q.width, has_columns = channel < columns;
  const int64_t first_row = step.height == 0 ? 0 : p.pattern_matrix(flat) * step.height;

  wait_for_earlier_kernels();
  __shared__ int earlier_tokens;
  if (threadIdx.x == 0) earlier_tokens = static_cast<int>(step.counters[0]);
  const Pack<T, kPack> first_channels = load_raw<kPack>(has_channels ? q : nothing);
  __syncthreads();
  const int begin = earlier_tokens, end = begin + tokens, position = begin + query;
  const Tokens<T> all_keys(step.keys, p.k, head, channel, begin);
  const Tokens<T> all_values(step.values, p.v, head, slice * kSlice + channel, begin);
  const bool advances = threadIdx.x == kBlock - 1 && is_last(step.counters + 1, gridDim.x * gridDim.y);

  Softmax<Real> own{rule.unit.as<Real>()};
  if (step.rows.entry_count > 0) {
    const unsigned length = step.rows.length(first_row + position), stretch = teams * kInFlight;
    RowCursor cursor(step.rows, first_row + position);
    for (unsigned first = part * stretch; first < length; first += gridDim.y * stretch) {
      int keys[kInFlight];  // `end` stands for none.
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned index = first + i * teams + own_team;
        keys[i] = index < length ? min(cursor.column(index), end) : end;
        if (!kIsPlain && rule.mask.defined() && keys[i] < end && rule.hides(rule.mask.start(head), query, keys[i]))
          keys[i] = end;
      }
      // No branch lies between the loads, so that all are under way together.
      Pack<T, kPack> k[kInFlight], v[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        k[i] = load_raw<kPack>(keys[i] < end && has_channels ? all_keys[keys[i]] : nothing);
        v[i] = load_raw<kPack>(keys[i] < end && has_columns ? all_values[keys[i]] : nothing);
      }
      Real scores[kInFlight] = {}, largest = own.top;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto add = [&](const Pack<T, kPack>& a, const Pack<T, kPack>& b) {
          for (int j = 0; j < kPack; ++j) scores[i] += convert_element<Real>(a[j]) * convert_element<Real>(b[j]);
        };
        add(first_channels, k[i]);
#pragma unroll 1
        for (int at = kSlice; !kIsPlain && at + channel < p.q.width && keys[i] < end; at += kSlice)
          add(load_raw<kPack>(q + at), load_raw<kPack>(all_keys[keys[i]] + at));
      }
      for (int distance = 1; distance < team; distance *= 2) {
        for (Real& score : scores) score += __shfl_xor_sync(kWholeWarp, score, distance);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (keys[i] == end) {
          scores[i] = -kInfinity<Real>;
        } else if (!kIsPlain) {
          const PairTable& bias = rule.bias;
          const Real added =
              bias.defined() ? load_float<Real>(bias.data, bias.dtype, bias.start(head) + bias.place(query, keys[i]))
                             : 0;
          scores[i] = score_of(rule, scores[i], EntryPair<T>{head, keys[i] - position, added}).value;
        }
        largest = fmax(largest, scores[i]);
      }
      own.raise_top(largest);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Real weight = own.weight_of(scores[i]);
        own.total += weight;
        for (int j = 0; j < kPack; ++j) own.sums[j] += weight * convert_element<Real>(v[i][j]);
      }
    }
  }

  // The last part has the fewest keys.
  if (part == gridDim.y - 1 && own_team == 0 && head.query == head.key * group) {
    if (has_columns) all_values.append(position);
#pragma unroll 1
    for (int at = 0; slice == 0 && at + channel < p.k.width; at += kSlice) all_keys.append(position, at);
  }
  if (advances) step.counters[0] = end;

  // The teams' results meet in their block. The last block of a task to end then does the same with the blocks'.
  __shared__ Real sums_of_warps[kWarps][kSlice];
  constexpr int kPart = kSlice + 2;  // The sums, the top and the total.
  Real* of_task = parts + int64_t{task} * gridDim.y * kPart;
#pragma unroll 1
  for (bool is_whole = gridDim.y == 1;; is_whole = true) {
    own.raise_top(across_team(own.top, Larger(), kBlock));
    for (int distance = team; distance < kWarp; distance *= 2) {
      for (Real& sum : own.sums.values) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    if (threadIdx.x % kWarp < team) {
      for (int j = 0; j < kPack; ++j) sums_of_warps[threadIdx.x / kWarp][channel + j] = own.sums[j];
    }
    const Real total = across_team(lane == 0 ? own.total : 0, Plus(), kBlock);
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += kBlock) {
      Real sum = 0;
      for (const auto& of_warp : sums_of_warps) sum += of_warp[column];
      if (is_whole) {
        Statistics<Real> unused;
        sum *= finish_row(rule, head, !kIsPlain, own.top, total, unused);
        p.out.row<T>(head, query)[slice * kSlice + column] = convert_element<T>(sum);
      } else {
        of_task[part * kPart + column] = sum;
      }
    }
    if (is_whole) return;

    if (threadIdx.x == 0) of_task[part * kPart + kSlice] = own.top, of_task[part * kPart + kSlice + 1] = total;
    __syncthreads();
    bool merges = false;
    if (threadIdx.x == 0) __threadfence(), merges = is_last(step.counters + 2 + task, gridDim.y), __threadfence();
    if (!__syncthreads_or(merges)) return;
    own = {own.unit};
#pragma unroll 1
    for (unsigned other = own_team; other < gridDim.y; other += teams) {
      const Real* theirs = of_task + other * kPart;
      const Real their_top = __ldcg(theirs + kSlice), their_total = __ldcg(theirs + kSlice + 1);
      Pack<Real, kPack> their_sums;
      for (int j = 0; j < kPack; ++j) their_sums[j] = __ldcg(theirs + (has_columns ? channel : 0) + j);
      own.raise_top(fmax(own.top, their_top));
      const Real weight = own.weight_of(their_top);
      own.total += weight * their_total;
      for (int j = 0; j < kPack; ++j) own.sums[j] += weight * their_sums[j];
    }
  }
}

void launch_decoding(const AttentionProblem& p, const DecodingStep& step) {
  constexpr int64_t kLeastKeys = 64, kBlocksPerMultiprocessor = 6;
  const int64_t width = std::max(p.q.width, p.v.width), tasks = p.head_count * p.q.rows * ceil_div(p.v.width, kSlice);
  const int64_t room = std::min(kBlocksPerMultiprocessor * multiprocessor_count(), kMostSplitTasks);
  Grid grid(tasks, kBlock);
  grid.layers = static_cast<unsigned>(std::clamp<int64_t>(room / tasks, 1, ceil_div(step.keys.rows, kLeastKeys)));
  const Buffer parts({grid.layers > 1 ? tasks : 0, grid.layers, kSlice + 2}, compute_dtype(p.dtype), device());
  const int team = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(width, kSlice) / kPack));
  const bool is_plain = p.rule.is_plain && !p.rule.mask.defined() && !p.rule.sinks.defined() && width <= kSlice;
  with_float_type(p.dtype, [&]<class T>() {
    launch_early(is_plain ? decoding_kernel<T, true> : decoding_kernel<T, false>, grid, step, team,
                 elements<Compute<T>>(parts), p);
  });
}

}  // namespace

const DecodingKernels DecodingKernels::cuda{launch_decoding};

}  // namespace lacuna::detail
