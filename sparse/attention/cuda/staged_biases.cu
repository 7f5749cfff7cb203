#include "lacuna/sparse/attention/cuda/staged_biases.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int64_t kBandRows = 128, kTile = 64;

/// Calls body(i, offset in the bias) for those of one lane's 8 elements of a square that exist.
template <class Body>
__device__ void for_elements(const AttentionProblem& p, const StagedBiases& staged, int64_t word, const Body& body) {
  const int64_t lane = take_digit(word, kWarp), square = take_digit(word, staged.squares),
                strip = take_digit(word, staged.strips);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t own = 16 * strip + lane / 4 + i / 2 % 2 * 8,
                  streamed = 16 * square + lane % 4 * 2 + i / 4 * 8 + i % 2;
    const int64_t query = staged.owns_keys ? streamed : own, key = staged.owns_keys ? own : streamed;
    if (query < p.q.rows && key < p.k.rows)
      body(i, word * p.rule.bias.matrix_stride + query * p.rule.bias.row_stride + key);
  }
}

__global__ void stage_kernel(const __grid_constant__ AttentionProblem p, StagedBiases staged, int64_t words,
                             int64_t key_count) {
  for (int64_t word = thread_index(); word < words; word += thread_count()) {
    Pack<std::uint16_t, 8> values{};
    for_elements(p, staged, word,
                 [&](int i, int64_t at) { values[i] = static_cast<const std::uint16_t*>(p.rule.bias.data)[at]; });
    const_cast<uint4*>(staged.pair)[word] = reinterpret_cast<const uint4&>(values);
  }
  const PairTable& bias = p.rule.key_bias;
  for (int64_t at = thread_index(); at < key_count; at += thread_count()) {
    int64_t matrix = at;
    const int64_t key = take_digit(matrix, staged.padded_keys);
    const_cast<float*>(staged.keys)[StagedBiases::place_of_key(at)] =
        key >= p.k.rows ? -kInfinity<float>
        : bias.data != nullptr
            ? load_float<float>(bias.data, bias.dtype, matrix * bias.matrix_stride + key * bias.column_stride)
            : 0;
  }
}

__global__ void unstage_kernel(const __grid_constant__ AttentionProblem p, StagedBiases staged, int64_t words,
                               int64_t terms) {
  for (int64_t word = thread_index(); word < words; word += thread_count()) {
    float values[8] = {};
    const float4* first = staged.pair_grad + word / kWarp * 2 * kWarp + word % kWarp;
#pragma unroll 4
    for (int64_t term = 0; term < terms; ++term, first += 2 * words) {
      const float4 a = first[0], b = first[kWarp];
      const float more[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      for (int i = 0; i < 8; ++i) values[i] += more[i];
    }
    for_elements(p, staged, word, [&](int i, int64_t at) { static_cast<float*>(p.rule.bias.grad)[at] = values[i]; });
  }
}

}  // namespace

StagedBiases stage_biases(const AttentionProblem& p, bool owns_keys, std::vector<Buffer>& memory) {
  StagedBiases staged{.owns_keys = owns_keys,
                      .padded_keys = round_up(p.k.rows, kBandRows),
                      .matrices = p.rule.bias.data == nullptr ? 0 : p.rule.bias.matrix.count(),
                      .strips = round_up(owns_keys ? p.k.rows : p.q.rows, kBandRows) / 16,
                      .squares = round_up(owns_keys ? p.q.rows : p.k.rows, kTile) / 16};
  const int64_t words = staged.word_count(), key_count = p.rule.key_bias.matrix.count() * staged.padded_keys;
  staged.keys = elements<float>(memory.emplace_back(Shape(key_count), DType::f32, device()));
  staged.pair = elements<uint4>(memory.emplace_back(Shape(words, 8), p.dtype, device()));
  if (owns_keys && p.rule.bias.grad != nullptr)
    staged.pair_grad =
        elements<float4>(memory.emplace_back(Buffer::zeros({p.rule.bias.copies, words, 8}, DType::f32, device())));
  launch(stage_kernel, Grid::of_threads(std::max(words, key_count)), p, staged, words, key_count);
  return staged;
}

void unstage_gradient(const AttentionProblem& p, const StagedBiases& staged, int64_t terms) {
  const int64_t words = p.rule.bias.copies * staged.word_count();
  launch(unstage_kernel, Grid::of_threads(words), p, staged, words, terms);
}

}  // namespace lacuna::detail::cuda
