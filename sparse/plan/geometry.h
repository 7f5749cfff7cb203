#pragma once

#include <optional>
#include <vector>

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/plan/slot_order.h"

// Finds the grid behind a pattern, and the boxes of it that make the fewest tiles. It goes by the pattern's entries
// alone, so it also serves patterns that users have built. A wrong guess costs only time.

namespace lacuna::detail {

/// One digit of a token's number.
struct GridAxis {
  int64_t stride, size;
  int side = 1;  ///< Of a box.
  /// Where each box of queries (0) and of keys (1) begins, and then the size.
  std::array<std::vector<int64_t>, 2> cuts = {};
};

struct TokenGrid {
  int64_t coordinate(int64_t token, std::size_t axis) const {
    for (std::size_t slower = 0; slower < axis; ++slower) token %= axes[slower].stride;
    return token / axes[axis].stride;
  }

  std::vector<GridAxis> axes;  ///< The slowest is first, and the last has a stride of 1.
  double tiles = 0;            ///< An estimate.
  double slots = 0;            ///< The mean of the queries' and the keys'.
  /// The entries that it is for, if the pattern has several grids, as an axial one does.
  std::optional<Pattern> part = {};
};

/// Empty if the pattern shows none.
const std::vector<TokenGrid>& grids_of(const PatternImpl& pattern);

/// A pattern with several grids has a part for each. Any other is its own one part.
int part_count(const PatternImpl& pattern);
const RunRows& runs_of_part(const PatternImpl& pattern, int which);

/// Tokens go into the slots of a grid's boxes, or into those of the rooms of windows.h.
enum class Packing { boxes, rooms };

/// One of the pattern's parts, between the slots.
const Pattern& pattern_of_slots(const PatternImpl& pattern, int which, Packing packing = Packing::boxes);
const SlotOrders& slot_orders(const PatternImpl& pattern, int which, Packing packing, Device device);
/// Whether all the grids' orders have corners.
bool has_corners(const PatternImpl& pattern);

}  // namespace lacuna::detail
