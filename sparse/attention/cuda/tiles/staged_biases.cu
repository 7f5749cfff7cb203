#include "lacuna/sparse/attention/cuda/tiles/before_passes.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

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

__global__ void stage_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ StagedBiases first,
                             const __grid_constant__ StagedBiases second, int64_t key_count) {
  wait_for_earlier_kernels();
  const StagedBiases& staged = blockIdx.y == 0 ? first : second;
  const int64_t words = staged.word_count();
  for (int64_t at = thread_index(); at < 2 * staged.copies * words; at += thread_count()) staged.pair_grad[at] = {};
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
    for_elements(p, staged, word, [&](int i, int64_t at) {
      void* grad = p.rule.bias.grad;
      if (!p.route.shared_bias)
        static_cast<float*>(grad)[at] = values[i];
      else if (p.dtype == DType::f16)
        static_cast<__half*>(grad)[at] = values[i];
      else
        static_cast<__nv_bfloat16*>(grad)[at] = values[i];
    });
  }
  wait_for_earlier_kernels();  // Those that follow wait only for this one.
}

}  // namespace

StagedBiases room_for_biases(const AttentionProblem& p, bool owns_keys, int64_t copies, std::vector<Buffer>& memory) {
  StagedBiases staged{.owns_keys = owns_keys,
                      .padded_keys = round_up(p.k.rows, kBandRows),
                      .copies = p.rule.bias.grad == nullptr ? 0 : copies,
                      .matrices = p.rule.bias.data == nullptr ? 0 : p.rule.bias.matrix.count(),
                      .strips = round_up(owns_keys ? p.k.rows : p.q.rows, kBandRows) / 16,
                      .squares = round_up(owns_keys ? p.q.rows : p.k.rows, kTile) / 16};
  const auto allocate = [&](const Shape& shape, DType dtype) -> auto& {
    return memory.emplace_back(shape, dtype, device());
  };
  staged.keys = elements<float>(allocate({p.rule.key_bias.matrix.count(), staged.padded_keys}, DType::f32));
  staged.pair = elements<uint4>(allocate({staged.word_count(), 8}, p.dtype));
  if (staged.copies > 0) staged.pair_grad = elements<float4>(allocate({copies, staged.word_count(), 8}, DType::f32));
  return staged;
}

void stage_biases(const AttentionProblem& p, const StagedBiases& first, const StagedBiases& second) {
  const int64_t key_count = p.rule.key_bias.matrix.count() * first.padded_keys;
  Grid grid = Grid::of_threads(std::max(first.word_count(), key_count));
  grid.layers = second.keys == nullptr ? 1 : 2;
  launch_early(stage_kernel, grid, p, first, second, key_count);
}

void unstage_gradient(const AttentionProblem& p, const StagedBiases& staged, bool runs_beside) {
  const int64_t words = p.rule.bias.copies * staged.word_count(), terms = staged.copies / p.rule.bias.copies;
  if (runs_beside) return launch_early(unstage_kernel, Grid::of_threads(words), p, staged, words, terms);
  launch(unstage_kernel, Grid::of_threads(words), p, staged, words, terms);
}

}  // namespace lacuna::detail::cuda
