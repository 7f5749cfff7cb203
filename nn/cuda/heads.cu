#include "lacuna/nn/detail/head_kernels.h"
#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/row_statistics.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kPack = 8, kBlock = 128, kMostHeads = 4;
using Values = Pack<float, kPack>;

/// A head, as `measure` takes it. Each lane of a team has a pack of it.
struct Head {
  __device__ float average(float sum) const { return across_lanes_of(team, sum, Plus()) * per_column; }

  __device__ std::array<float, 2> moments(float unit, float /*mean*/) const {
    float sum = 0;
    for (const float value : x.values) sum += value * unit * (value * unit);
    return {0, average(sum)};
  }

  __device__ float largest() const {
    float top = 0;
    for (const float value : x.values) top = fmax(top, fabs(value));
    return across_lanes_of(team, top, Larger());
  }

  __device__ static bool any(bool flag) { return __any_sync(kWholeWarp, flag); }

  Values x;
  int team;
  float per_column;
};

/// The queries, the keys or the values.
template <class T>
struct Kind {
  int first, count, layers;  ///< Each layer of the grid takes `share` of the heads.
  const void* weight;
  float root_eps;
  const T* grad;
  float* parts;
};

template <class T>
struct Heads {
  Kind<T> kinds[3];
  const T* projected;
  T* out;
  const float *cosines, *sines;
  int64_t tokens, table_rows;
  int heads, out_heads, team, share;
  float per_column;
  bool has_wide_weights;
};

/// A team takes a few heads of one token, which share their angles and their weights.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kBlock, 4) heads_kernel(const __grid_constant__ Heads<T> p) {
  int which = 0, layer = blockIdx.y;
  while (layer >= p.kinds[which].layers) layer -= p.kinds[which++].layers;
  const Kind<T>& kind = p.kinds[which];
  const int width = p.team * kPack, shift = __ffs(p.team) - 1, column = (threadIdx.x & (p.team - 1)) * kPack,
            per_block = kBlock >> shift;
  const int begin = layer * p.share, count = min(p.share, kind.count - begin);
  const bool turns = p.sines != nullptr && which < 2;
  wait_for_earlier_kernels();
  Values weight{}, sums{};
  if (kind.weight != nullptr) {
    weight = p.has_wide_weights ? load_pack<kPack>(static_cast<const float*>(kind.weight) + column)
                                : load_pack<kPack>(static_cast<const T*>(kind.weight) + column);
  }
  for (int64_t first = int64_t{blockIdx.x} * per_block; first < p.tokens; first += int64_t{gridDim.x} * per_block) {
    const int64_t own = first + (threadIdx.x >> shift), token = min(own, p.tokens - 1);
    uint4 inputs[kMostHeads], grads[kMostHeads];  // As elements, each would be unpacked, and so waited for, at once.
    const auto word = [&](const T* array, int64_t head) {
      return *reinterpret_cast<const uint4*>(array + head * width + column);
    };
    const auto unpacked = [](const uint4& x) { return load_pack<kPack>(reinterpret_cast<const T*>(&x)); };
#pragma unroll
    for (int i = 0; i < kMostHeads; ++i) {
      if (i < count && (!kBackward || kind.weight != nullptr))
        inputs[i] = word(p.projected, token * p.heads + kind.first + begin + i);
      if (i < count && kBackward) grads[i] = word(kind.grad, token * kind.count + begin + i);
    }
    Values cosines, sines;
    if (int64_t rest = token; turns) {
      const int64_t at = take_digit(rest, p.table_rows) * width + column;
      cosines = load_pack<kPack>(p.cosines + at), sines = load_pack<kPack>(p.sines + at);
    }
    // A pair's two sines have opposite signs, so its gradient turns by the opposite angle.
    const auto turn = [&](Values& x) {
      if (!turns) return;
      for (int j = 0; j < kPack; ++j)
        x[j] = x[j] * cosines[j] + __shfl_xor_sync(kWholeWarp, x[j], p.team / 2) * (kBackward ? -sines[j] : sines[j]);
    };
#pragma unroll
    for (int i = 0; i < kMostHeads; ++i) {
      if (i >= count) break;
      Values y = unpacked(kBackward ? grads[i] : inputs[i]);
      if (kBackward) turn(y);
      if (kind.weight != nullptr) {
        Head head{unpacked(inputs[i]), p.team, p.per_column};
        const RowStatistics<float> found = measure(head, false, kind.root_eps);
        float along = 0;
        for (int j = 0; j < kPack; ++j) {
          const float normalised = head.x[j] = head.x[j] * found.unit * found.scale;
          if (kBackward && own == token) sums[j] += y[j] * normalised;
          y[j] = (kBackward ? y[j] : normalised) * weight[j], along += y[j] * normalised;
        }
        if (kBackward) along = head.average(along);
        for (int j = 0; j < kPack && kBackward; ++j) y[j] = found.unit * found.scale * (y[j] - head.x[j] * along);
      }
      if (!kBackward) turn(y);
      if (own == token) store_pack(p.out + (token * p.out_heads + kind.first + begin + i) * width + column, y);
    }
  }
  if (!kBackward || kind.weight == nullptr) return;
  __shared__ Values table[kBlock];
  table[threadIdx.x] = sums;
  __syncthreads();
  for (int at = threadIdx.x; at < width; at += kBlock) {
    float total = 0;
    for (int other = 0; other < per_block; ++other) total += table[other * p.team + at / kPack][at % kPack];
    kind.parts[(int64_t{layer} * gridDim.x + blockIdx.x) * width + at] = total;
  }
}

template <bool kBackward>
std::array<Buffer, 2> run(const HeadRows& rows, const RawArray& out, const std::array<RawArray, 3>& grads) {
  constexpr int64_t kBlocksPerMultiprocessor = 16;
  const auto width = static_cast<int>(out.size(-1)), heads = rows.queries + 2 * rows.keys;
  const int64_t tokens = rows.projected.numel() / heads / width, blocks = ceil_div(tokens * width / kPack, kBlock);
  const int share = blocks < multiprocessor_count() ? 1 : kMostHeads;
  const auto of_queries = static_cast<int>(ceil_div(rows.queries, share)),
             of_keys = static_cast<int>(ceil_div(rows.keys, share));
  const int layers = of_queries + (kBackward ? 2 : 1) * of_keys;
  // In backward each block writes sums, so there are few.
  const int64_t most = kBackward ? ceil_div(kBlocksPerMultiprocessor * multiprocessor_count(), layers) : blocks;
  Grid grid(ceil_div(blocks, ceil_div(blocks, most)), kBlock);
  grid.layers = layers;
  std::array<Buffer, 2> parts;
  for (int i = 0; i < 2 && kBackward && rows.weights[i].defined(); ++i)
    parts[i] = Buffer({int64_t{grid.blocks} * (i == 0 ? of_queries : of_keys), width}, DType::f32, device());
  with_float_type(out.dtype(), [&]<class T>() {
    if constexpr (kIsHalf<T>) {
      const auto kind = [&](int i, int first, int count, int own_layers) {
        return Kind<T>{first,
                       count,
                       own_layers,
                       rows.weights[i].data_ptr(),
                       static_cast<float>(std::sqrt(rows.eps[i])),
                       elements<T>(grads[i]),
                       elements<float>(parts[i])};
      };
      const Kind<T> values{heads - rows.keys, rows.keys, of_keys, nullptr, 0, elements<T>(grads[2]), nullptr};
      launch_early(heads_kernel<T, kBackward>, grid,
                   Heads<T>{{kind(0, 0, rows.queries, of_queries), kind(1, rows.queries, rows.keys, of_keys), values},
                            elements<T>(rows.projected),
                            elements<T>(out),
                            elements<float>(rows.cosines),
                            elements<float>(rows.sines),
                            tokens,
                            rows.sines.numel() / width,
                            heads,
                            static_cast<int>(out.size(-2)),
                            width / kPack,
                            share,
                            1.0F / static_cast<float>(width),
                            rows.weights[0].dtype() == DType::f32});
    }
  });
  return parts;
}

}  // namespace

const HeadKernels HeadKernels::cuda{[](const HeadRows& rows, const RawArray& out) { run<false>(rows, out, {}); },
                                    run<true>};

}  // namespace lacuna::detail
