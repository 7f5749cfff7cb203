#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail::cuda {

/// Adds weighted vectors into the rows of a table without atomics, so that the order of each sum is fixed.
class OrderedScatter {
 public:
  /// Targets are [lists, candidates, heads], weights [lists, family, candidates, heads], and the vectors
  /// [lists, family, heads, width].
  struct Layout {
    std::int64_t family = 1, candidates = 1, heads = 1;
  };

  /// `targets` holds a row for each candidate, or `rows` to skip it.
  OrderedScatter(const RawArray& targets, std::int64_t rows, const Layout& layout);

  /// Writes the rows that are targets. Null vectors count as ones.
  void run(DType dtype, void* table, const void* weights, const void* vectors, std::int64_t width,
           double scale = 1) const;

 private:
  Layout layout_;
  Buffer places_;  // The place that each target had, in the order of the targets.
  Buffer spans_;   // [rows, 2]: where each row's targets begin and end in that order.
};

}  // namespace lacuna::detail::cuda
