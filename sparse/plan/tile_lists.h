#pragma once

#include <cstdint>

// What the tile kernels walk: for each band of rows, the square tiles that hold entries.

namespace lacuna::detail {

/// In place of a mask's number. A tile that crosses the edge of the matrix is never full.
inline constexpr int32_t kFullTile = -1;
inline constexpr int32_t kAbsentTile = -2;

/// A band is `groups` neighbouring rows of tiles, which one GPU block serves with one stream of loads.
struct TileLists {
  /// Band b of matrix p takes the steps from offsets[p * bands + b] to its end. Without a mask, that is the next
  /// offset.
  const int64_t *offsets, *ends;
  /// A step is a column of tiles, then a mask's number for each group.
  const int32_t* steps;
  /// Each matrix's bands, longest first.
  const int32_t* order;
  /// A mask is one word for each row of its tile, with a bit for each column. Equal masks are stored once.
  const uint64_t* masks;
  int64_t bands;
  int groups;
  /// These two only guide speed. For lists that the GPU makes, they are guesses.
  int64_t longest_band;
  double mean_band;
  int64_t most_steps, most_partial_tiles;  ///< In one matrix.
  /// If all the bands have so many steps, a block finds its own without waiting for `order` and `offsets`. Else 0.
  int64_t even_length = 0;
};

struct TilePlan {
  TileLists forward;
  /// For backward. Its Hopper kernels have one group: they take so many registers that smaller blocks pack better.
  TileLists by_row, by_column;
  /// For Hopper's single backward pass, if this has two groups.
  TileLists by_column_pairs;
};

}  // namespace lacuna::detail
