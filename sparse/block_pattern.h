#pragma once

#include <cstdint>
#include <iosfwd>

#include "lacuna/sparse/pattern.h"

namespace lacuna {

/// Which blocks attend to which, before their size is known.
struct BlockLayout {
  Pattern blocks;
  bool causal = false;  ///< No query attends to a later key, even inside a block.
};

/// A Pattern cut into square tiles of any size. A partly filled tile remembers which of its entries exist.
class BlockPattern {
 public:
  BlockPattern(const Pattern& pattern, int block_size);
  /// Full tiles wherever `layout` [..., R, C] is not zero: a pattern of shape [..., R * block_size, C * block_size].
  static BlockPattern from_layout(const Tensor& layout, int block_size);
  static BlockPattern from_layout(const Pattern& layout, int block_size);
  /// Likewise, but a causal layout gives only the pairs of patterns::rectangular::causal.
  static BlockPattern from_layout(const BlockLayout& layout, int block_size);

  Pattern pattern() const { return pattern_; }
  /// One entry for each tile that holds any.
  Pattern layout() const { return layout_; }
  int block_size() const { return block_size_; }
  Shape shape() const { return pattern_.shape(); }
  std::int64_t nnz() const { return pattern_.nnz(); }
  std::int64_t tile_count() const { return layout_.nnz(); }

 private:
  Pattern pattern_;
  Pattern layout_;
  int block_size_;
};

/// Swaps rows and columns.
BlockPattern transpose(const BlockPattern& pattern);

std::ostream& operator<<(std::ostream& stream, const BlockPattern& pattern);

}  // namespace lacuna
