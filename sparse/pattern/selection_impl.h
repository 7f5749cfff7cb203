#pragma once

#include <optional>

#include "lacuna/sparse/pattern/selected.h"
#include "lacuna/sparse/selection.h"

namespace lacuna::detail {

struct SelectionImpl {
  /// [..., Hs], or no dimensions.
  Shape matrices() const;
  /// Whether it is made of whole tiles of this size, but for the ends of its rows.
  bool fills_tiles(int tile) const {
    return is_ranges || (options.block_size % tile == 0 && options.queries % tile == 0);
  }

  /// Checks that it suits these sizes, and on the CPU its indices too. The result points into `given`.
  Selected selected(int64_t rows, int64_t columns, int64_t query_offset) const;

  Tensor given;  ///< Contiguous i64, laid out as in Selected.
  BlockSelectionOptions options;
  bool is_ranges;
  std::optional<int64_t> keys = {};  ///< How many top_blocks() chose among.
};

Selection moved_to(const Selection& selection, Device device);

/// Each of the selection's matrices is repeated for `heads` in all, unless they all share one.
Pattern selected_pattern(const Selection& selection, int64_t rows, int64_t columns, int64_t query_offset,
                         int64_t heads);

}  // namespace lacuna::detail
