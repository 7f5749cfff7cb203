#pragma once

#include "lacuna/sparse/attention/cuda/score_functions.cuh"
#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

namespace lacuna::detail::cuda {

/// Reads the copies that StagedBiases describes, 16 bytes at a time and a tile ahead. It is for tiles of 64.
template <class T, int kTile, bool kOwnsKeys>
class FetchedBiases {
 public:
  using Scores = Fragment<kTile>;

  __device__ FetchedBiases(const AttentionProblem& problem, const TileLaunch& launch, const Band<kTile>& band) {
    const StagedBiases& staged = launch.staged;
    const int64_t matrix = problem.rule.bias.matrix(band.head.flat), strip = band.top / 16 + band.warp;
    const auto own_part = [&](int64_t of_matrix) {
      return (of_matrix * staged.strips + strip) * staged.squares * kWarp;
    };
    const int lane = threadIdx.x % kWarp;
    pair_ = staged.pair == nullptr ? nullptr : staged.pair + own_part(matrix) + lane;
    if (kOwnsKeys && staged.pair_grad != nullptr)
      pair_grad_ =
          staged.pair_grad + 2 * own_part(problem.rule.bias.copy_of(band.head) * staged.matrices + matrix) + lane;
    keys_ = staged.keys + problem.rule.key_bias.matrix(band.head.flat) * staged.padded_keys;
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

  __device__ void score(const ScoreRule& rule, Scores& scores) const {
    scores.for_each([&](float& x, int half, int, int i) {
      const uint4& words = pair_words_[i / 8];
      const unsigned word = i % 8 < 2 ? words.x : i % 8 < 4 ? words.y : i % 8 < 6 ? words.z : words.w;
      x = score_of(rule, x, BiasedPair{unpack_half<T>(word, i % 2) + key_values_[kOwnsKeys ? half : i / 4 * 2 + i % 2]})
              .value;
    });
  }

  __device__ void add_to_gradient(Scores& score_grads, int left) const {
    if (pair_grad_ != nullptr) add_fragment(pair_grad_ + left / 8 * kWarp, kWarp, score_grads);
  }

 private:
  const uint4* pair_;
  const float* keys_;
  float4* pair_grad_ = nullptr;
  uint4 pair_words_[kTile / 16] = {};
  float key_values_[kOwnsKeys ? 2 : kTile / 4];
};

}  // namespace lacuna::detail::cuda
