#pragma once

#include <iosfwd>

namespace lacuna::detail {

/// Which instance of a kernel runs.
enum class Variant {
  plain,     ///< On a GPU, for a plain rule without dropout.
  computed,  ///< Hopper's tiles, for no biases and one term at most.
  general,   ///< Takes every option.
  staged,    ///< Tiles, with biases that are first copied to the order in which the kernel reads them.
  shared,    ///< Hopper's kernels for a full pattern and narrow heads, many of which share one bias.
  sliced,    ///< A GPU's rows, when they are too wide for one warp.
};

/// Everything that picks the kernels of one call. choose_route() decides it, and the rest only obeys.
struct Route {
  bool operator==(const Route&) const = default;

  int tile = 0;           ///< 16, 32 or 64; 0 for the row kernel.
  bool is_mixed = false;  ///< The tiles take the well-filled part of the pattern, and the row kernel the rest.
  Variant variant = Variant::general;      ///< Of the tiles.
  Variant key_variant = Variant::general;  ///< Of the tiles, in the pass that finds the gradients of the keys.
  Variant row_variant = Variant::general;  ///< Of the rows.
  /// Backward finds all the gradients in one pass: on Hopper's tiles, or on the CPU's rows.
  bool one_pass = false;
  bool is_forward_only = false;  ///< No gradient will be wanted, so nothing is planned for backward.
  bool is_narrow = false;        ///< The rows are those for narrow heads, which share one pass over a row's entries.
  bool keeps_entries = false;    ///< A GPU's rows keep a gradient for each entry in backward, which spares a gather.
  /// So many of the query heads that share a key head add up their gradients of k and v inside the tile kernel.
  int folds = 1;
  bool rounds_to_tf32 = false;  ///< A GPU's tiles take one product in float32, where they would take three.
  bool sums_deltas = false;     ///< In backward: see delta_rounding.h.
  // For too few queries to fill a GPU.
  int splits = 1;            ///< So many blocks share the keys of each band of queries.
  bool packs_heads = false;  ///< In forward, the query heads that share a key head become the rows of one.
  /// For a selection that does not fill tiles: the queries that take a block of keys are gathered into them.
  bool is_gathered = false;
};

std::ostream& operator<<(std::ostream& stream, const Route& route);

/// The widest heads that the variants take on a GPU.
inline constexpr int kWidestOnHopper = 256, kWidestTile = 128, kWidestSharing = 32;

}  // namespace lacuna::detail
