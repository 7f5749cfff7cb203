#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <utility>

#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace detail {
class PatternImpl;

/// Where a pattern's queries stand among its keys, for the terms of attention that go by distance.
struct Positions {
  /// Of a pattern that is made from two.
  Positions with(Positions other) const { return shift == 0 || !other.shift ? other : *this; }
  Positions shifted(std::int64_t by) const { return {shift ? std::optional(*shift + by) : shift}; }

  /// How far the last query stands beyond the last key. It is absent once rows or columns have been numbered anew.
  std::optional<std::int64_t> shift = 0;
};

}  // namespace detail

/// Which (row, column) pairs exist. A row is a query or an edge's target, and a column a key or an edge's source.
///
/// The shape is [M, N], or [P..., M, N] for one matrix per head or sample; M and N are below 2^31. Entries are
/// numbered in row-major order through all the matrices, and so are rows: row i of matrix p is number p * M + i.
/// A pattern is immutable and cheap to copy. It keeps the plans that kernels make for it, so build it once.
class Pattern {
 public:
  /// Each row's columns must be sorted and unique. Index tensors are i64 or i32, and are copied.
  static Pattern from_csr(const Tensor& row_offsets, const Tensor& columns, const Shape& shape);
  /// Sorts, and merges repeats.
  static Pattern from_coo(const Tensor& rows, const Tensor& columns, const Shape& shape);
  /// The elements that are not zero.
  static Pattern from_dense(const Tensor& mask);

  explicit Pattern(std::shared_ptr<const detail::PatternImpl> impl) : impl_(std::move(impl)) {}
  // Declaring these leaves no move, after which a pattern would be empty.
  Pattern(const Pattern&) = default;
  Pattern& operator=(const Pattern&) = default;
  ~Pattern() = default;

  Shape shape() const;
  /// The number of entries.
  std::int64_t nnz() const;
  /// Where the tensors below are made. A pattern serves tensors on any device.
  Device device() const;

  /// Each entry's row and column, and where each row's entries begin, as new i64 tensors.
  Tensor rows() const;
  Tensor columns() const;
  Tensor row_offsets() const;
  /// The numbers of the entries at these places, or -1 where there is none.
  Tensor find(const Tensor& rows, const Tensor& columns) const;

  const detail::PatternImpl& impl() const { return *impl_; }
  detail::Positions positions() const { return positions_; }
  Pattern at(detail::Positions positions) const {
    Pattern placed = *this;
    placed.positions_ = positions;
    return placed;
  }

 private:
  std::shared_ptr<const detail::PatternImpl> impl_;
  detail::Positions positions_;
};

/// Intersection, union and complement. M and N must agree, and the leading dimensions broadcast.
Pattern operator&(const Pattern& a, const Pattern& b);
Pattern operator|(const Pattern& a, const Pattern& b);
Pattern operator~(const Pattern& pattern);

/// Bounds are as for a tensor. In cached decoding, step t takes row t and columns 0 to t.
Pattern slice(const Pattern& pattern, int dim, std::int64_t begin, std::int64_t end);
/// Swaps rows and columns.
Pattern transpose(const Pattern& pattern);
/// These change the leading dimensions only.
Pattern unsqueeze(const Pattern& pattern, int dim);
Pattern expand(const Pattern& pattern, const Shape& shape);
Pattern to(const Pattern& pattern, Device device);

/// Whether the shapes and the entries are the same.
bool equal(const Pattern& a, const Pattern& b);
/// A boolean tensor.
Tensor to_dense(const Pattern& pattern);

std::ostream& operator<<(std::ostream& stream, const Pattern& pattern);

}  // namespace lacuna
