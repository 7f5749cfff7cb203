#pragma once

#include <vector_types.h>

#include <vector>

#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail::cuda {

/// Biases that many heads share, copied once into the order in which one pass's registers hold a tile.
struct StagedBiases {
  /// Within each 16 keys, those of one thread come together.
  LACUNA_HOST_DEVICE static int64_t place_of_key(int64_t key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
  }

  LACUNA_HOST_DEVICE int64_t word_count() const { return matrices * strips * squares * 32; }

  bool owns_keys = false;
  const float* keys =
      nullptr;  ///< [key_bias's matrices, padded_keys], padded with -inf; null unless the biases are staged.
  /// [matrices, strips of 16 own rows, squares of 16 streamed columns, lanes], or null.
  const uint4* pair = nullptr;
  float4* pair_grad = nullptr;  ///< [copies, matrices, strips, 2 * squares, lanes], or null.
  int64_t padded_keys = 0, copies = 0, matrices = 0, strips = 0, squares = 0;
};

/// With so many copies of the gradient, if that is wanted. `memory` keeps it all.
StagedBiases room_for_biases(const AttentionProblem& problem, bool owns_keys, int64_t copies,
                             std::vector<Buffer>& memory);

/// Copies the biases and clears the gradient, for one pass or two.
void stage_biases(const AttentionProblem& problem, const StagedBiases& first, const StagedBiases& second = {});

/// Moves pair_grad into the problem's own gradient, adding up the copies if that has fewer. If the latest kernel does
/// not touch pair_grad, this can run beside it.
void unstage_gradient(const AttentionProblem& problem, const StagedBiases& staged, bool runs_beside = false);

/// A pattern's lists, less what the problem's mask hides: its tiles then cost nothing, and the kernels need no code for
/// a mask. They are made on the GPU, with a matrix for each of `masked_matrix`. `memory` keeps them.
TileLists masked_lists(const AttentionProblem& problem, const TileLists& lists, bool owns_keys,
                       std::vector<Buffer>& memory);

}  // namespace lacuna::detail::cuda
