#pragma once

#include "lacuna/sparse/attention/cuda/tile_parts.cuh"

// Two ways to add biases to a tile of scores, and to find their gradients. `left` is the tile's first column.

namespace lacuna::detail::cuda {

/// Adds each key's share of a tile [keys, queries] to the biases that all the queries share.
template <int kTile>
__device__ void add_to_key_gradients(const AttentionProblem& p, const Band<kTile>& band, Fragment<kTile>& score_grads) {
  if (!p.queries_share_a_gradient()) return;
  float sums[2] = {};
  score_grads.for_each([&](float x, int half, int, int) { sums[half] += x; });
  for (int half = 0; half < 2; ++half) {
    const float total = across_lanes(sums[half], Plus(), 4);
    if (threadIdx.x % 4 != 0 || band.row(half) >= p.k.rows) continue;
    if (p.bias.is_learned_by_key()) atomicAdd(p.bias.grad_of<float>(band.head) + band.row(half), total);
    if (p.key_bias.is_learned_by_key()) atomicAdd(p.key_bias.grad_of<float>(band.head) + band.row(half), total);
  }
}

/// Reads them where they are, element by element: any dtype and layout, and only at the pattern's entries.
template <class T, int kTile, bool kOwnsKeys>
class DirectBiases {
 public:
  using Scores = Fragment<kTile>;

  __device__ DirectBiases(const AttentionProblem& problem, const TileLaunch&, const Band<kTile>& band)
      : p_(problem),
        band_(band),
        start_(problem.bias.start(band.head)),
        key_start_(problem.key_bias.start(band.head)),
        gradient_(problem.bias.row_stride == 0 ? nullptr : problem.bias.grad_of<float>(band.head)) {}

  __device__ void fetch(int /*left*/) {}

  __device__ void scale_and_add(Scores& scores, float scale, int left, const TileMask<kTile>& mask) const {
    // Every pass must find the same bits, so this product is kept from fusing with a sum.
    scores.for_each([&](float& x, int, int, int) { x = __fmul_rn(x, scale); });
    add(scores, p_.bias, start_, left, mask);
    add(scores, p_.key_bias, key_start_, left, mask);
  }

  __device__ void add_to_gradients(Scores& score_grads, int left, const TileMask<kTile>& mask) const {
    if (gradient_ != nullptr)
      for_entries(score_grads, p_.bias, left, mask, [&](float x, int64_t at) { atomicAdd(gradient_ + at, x); });
    add_to_key_gradients(p_, band_, score_grads);
  }

 private:
  /// Calls body(x, offset) for each element in the pattern, with its offset in a bias's matrix.
  template <class Body>
  __device__ void for_entries(Scores& scores, const Bias& bias, int left, const TileMask<kTile>& mask,
                              const Body& body) const {
    const int64_t own_stride = kOwnsKeys ? bias.column_stride : bias.row_stride,
                  stride = kOwnsKeys ? bias.row_stride : bias.column_stride;
    const int64_t first = band_.row(0) * own_stride + (left + Scores::first_column()) * stride;
    scores.for_each([&](float& x, int half, int offset, int) {
      if (mask.has(half, offset)) body(x, first + 8 * half * own_stride + offset * stride);
    });
  }

  __device__ void add(Scores& scores, const Bias& bias, int64_t start, int left, const TileMask<kTile>& mask) const {
    const auto add_from = [&](const auto* data) {
      for_entries(scores, bias, left, mask, [&](float& x, int64_t at) { x += static_cast<float>(data[at]); });
    };
    if (bias.data == nullptr) return;
    if (bias.dtype == DType::f32)
      add_from(static_cast<const float*>(bias.data) + start);
    else
      add_from(static_cast<const T*>(bias.data) + start);
  }

  const AttentionProblem& p_;
  const Band<kTile> band_;
  const int64_t start_, key_start_;
  float* const gradient_;
};

/// Reads the copies that StagedBiases describes, 16 bytes at a time and a tile ahead. It is for tiles of 64.
template <class T, int kTile, bool kOwnsKeys>
class FetchedBiases {
 public:
  using Scores = Fragment<kTile>;

  __device__ FetchedBiases(const AttentionProblem& problem, const TileLaunch& launch, const Band<kTile>& band)
      : p_(problem), band_(band) {
    const StagedBiases& staged = launch.staged;
    const int64_t matrix = problem.bias.matrix(band.head.flat), strip = band.top / 16 + band.warp;
    const auto own_part = [&](int64_t of_matrix) {
      return (of_matrix * staged.strips + strip) * staged.squares * kWarp;
    };
    const int lane = threadIdx.x % kWarp;
    pair_ = staged.pair == nullptr ? nullptr : staged.pair + own_part(matrix) + lane;
    if (kOwnsKeys && staged.pair_grad != nullptr)
      pair_grad_ = staged.pair_grad + 2 * own_part(problem.bias.copy_of(band.head) * staged.matrices + matrix) + lane;
    keys_ = staged.keys + problem.key_bias.matrix(band.head.flat) * staged.padded_keys;
    if constexpr (kOwnsKeys) {
      for (int half = 0; half < 2; ++half) key_values_[half] = keys_[StagedBiases::place_of_key(band.row(half))];
    }
  }

  __device__ void fetch(int left) {
#pragma unroll
    for (int square = 0; square < kTile / 16; ++square) {
      if (pair_ != nullptr) pair_words_[square] = __ldg(pair_ + (left / 16 + square) * kWarp);
      if constexpr (!kOwnsKeys) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(keys_ + left + 16 * square) + threadIdx.x % 4);
        key_values_[4 * square] = four.x, key_values_[4 * square + 1] = four.y, key_values_[4 * square + 2] = four.z,
                        key_values_[4 * square + 3] = four.w;
      }
    }
  }

  __device__ void scale_and_add(Scores& scores, float scale, int /*left*/, const TileMask<kTile>&) const {
    scores.for_each([&](float& x, int half, int, int i) {
      const uint4& words = pair_words_[i / 8];
      const unsigned word = i % 8 < 2 ? words.x : i % 8 < 4 ? words.y : i % 8 < 6 ? words.z : words.w;
      x = fmaf(x, scale, unpack_half<T>(word, i % 2) + key_values_[kOwnsKeys ? half : i / 4 * 2 + i % 2]);
    });
  }

  __device__ void add_to_gradients(Scores& score_grads, int left, const TileMask<kTile>&) const {
    if (pair_grad_ != nullptr) add_fragment(pair_grad_ + left / 8 * kWarp, kWarp, score_grads);
    add_to_key_gradients(p_, band_, score_grads);
  }

 private:
  const AttentionProblem& p_;
  const Band<kTile> band_;
  const uint4* pair_;
  const float* keys_;
  float4* pair_grad_ = nullptr;
  uint4 pair_words_[kTile / 16] = {};
  float key_values_[kOwnsKeys ? 2 : kTile / 4];
};

}  // namespace lacuna::detail::cuda
