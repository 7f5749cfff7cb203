#pragma once

#include <iosfwd>

namespace lacuna::detail {

/// Which instance of a GPU's kernel runs.
enum class Variant { plain, computed, general, staged, shared, sliced };

/// Everything that picks the kernels of one call. Each member is a row of the table in table.cc, which says what it
/// means. The rest of the code only obeys.
struct Route {
  bool operator==(const Route&) const = default;

  bool has_rows() const { return tile == 0 || mixed; }
  bool has_slots() const { return reordered || windows; }
  bool works_in_place() const { return in_place || windows; }
  /// Gathered tiles of 16 hold one query's heads and keys, and those of 64 a block's keys and queries.
  bool lists_keys() const { return gathered && tile == 16; }
  Variant tile_variant() const {
    using enum Variant;
    return plain_tiles ? plain : computed_terms ? computed : shared_bias ? shared : staged_biases ? staged : general;
  }

  int tile = 0, mixed = 0, reordered = 0, in_place = 0, windows = 0, gathered = 0, listed_forward = 0, sliced_rows = 0;
  int plain_tiles = 0, computed_terms = 0, shared_bias = 0, staged_biases = 0;
  int plain_rows = 0, narrow_rows = 0, stored_keys = 0, bf16_tiles = 0;
  int one_pass = 0, folds = 1, packed_heads = 0, splits = 1;
};

std::ostream& operator<<(std::ostream& stream, const Route& route);

/// The widest heads that the variants take on a GPU.
inline constexpr int kWidestOnHopper = 256, kWidestTile = 128, kWidestSharing = 32, kWidestWindows = 64;

}  // namespace lacuna::detail
