#include "lacuna/sparse/attention/cuda/staged_biases.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/raw.h"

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
    if (query < p.q.rows && key < p.k.rows) body(i, word * p.bias.matrix_stride + query * p.bias.row_stride + key);
  }
}

__global__ void stage_kernel(const __grid_constant__ AttentionProblem p, StagedBiases staged, int64_t words,
                             int64_t key_count) {
  for (int64_t word = thread_index(); word < words; word += thread_count()) {
    Pack<std::uint16_t, 8> values{};
    for_elements(p, staged, word,
                 [&](int i, int64_t at) { values[i] = static_cast<const std::uint16_t*>(p.bias.data)[at]; });
    const_cast<uint4*>(staged.pair)[word] = reinterpret_cast<const uint4&>(values);
  }
  const Bias& bias = p.key_bias;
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

__global__ void unstage_kernel(const __grid_constant__ AttentionProblem p, StagedBiases staged, int64_t words) {
  for (int64_t word = thread_index(); word < words; word += thread_count()) {
    const float4* first = staged.pair_grad + word / kWarp * 2 * kWarp + word % kWarp;
    const float4 a = first[0], b = first[kWarp];
    const float values[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    for_elements(p, staged, word, [&](int i, int64_t at) { static_cast<float*>(p.bias.grad)[at] = values[i]; });
  }
}

}  // namespace

bool suits_staging(const AttentionProblem& p, const TilePlan& plan) {
  constexpr double kLeastReadsOfEach = 2;
  if (p.dropout.drops_any() || std::max(p.q.width, p.v.width) > kWidestStaged) return false;
  if (p.bias.data == nullptr) return p.key_bias.data != nullptr;
  const double reads = static_cast<double>(p.head_count) * plan.tiles_per_matrix * kTile * kTile;
  const double copied =
      static_cast<double>(p.bias.matrix.count() * round_up(p.q.rows, kTile) * round_up(p.k.rows, kTile));
  return p.bias.dtype == p.dtype && p.bias.row_stride != 0 && p.bias.column_stride != 0 &&
         reads >= kLeastReadsOfEach * copied;
}

StagedBiases stage_biases(const AttentionProblem& p, bool owns_keys, std::vector<Tensor>& memory) {
  const Device device = Device::cuda(current_device());
  StagedBiases staged{.owns_keys = owns_keys,
                      .padded_keys = round_up(p.k.rows, kBandRows),
                      .matrices = p.bias.data == nullptr ? 0 : p.bias.matrix.count(),
                      .strips = round_up(owns_keys ? p.k.rows : p.q.rows, kBandRows) / 16,
                      .squares = round_up(owns_keys ? p.q.rows : p.k.rows, kTile) / 16};
  const int64_t words = staged.word_count(), key_count = p.key_bias.matrix.count() * staged.padded_keys;
  staged.keys = elements<float>(memory.emplace_back(empty({key_count}, device)));
  staged.pair = elements<uint4>(memory.emplace_back(empty({words, 8}, {p.dtype, device})));
  if (owns_keys && p.bias.grad != nullptr)
    staged.pair_grad = elements<float4>(memory.emplace_back(zeros({p.bias.copies, words, 8}, device)));
  launch(stage_kernel, Grid::of_threads(std::max(words, key_count)), p, staged, words, key_count);
  return staged;
}

void unstage_gradient(const AttentionProblem& p, const StagedBiases& staged) {
  const int64_t words = p.bias.copies * staged.word_count();
  launch(unstage_kernel, Grid::of_threads(words), p, staged, words);
}

}  // namespace lacuna::detail::cuda
