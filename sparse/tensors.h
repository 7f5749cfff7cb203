#pragma once

#include <iosfwd>

#include "lacuna/sparse/block_pattern.h"
#include "lacuna/tensor/call.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/random.h"

// A sparse tensor is a pattern and a dense tensor of values, through which gradients flow. Its shape is the values'
// leading dimensions followed by the pattern's shape: [..., P..., M, N].

namespace lacuna {
namespace detail {

/// What the two sparse types share.
template <class Self, class Structure>
class SparseTensor {
 public:
  Structure pattern() const { return pattern_; }
  Tensor values() const { return values_; }
  Self with_values(const Tensor& values) const { return Self(pattern_, values); }

  Shape shape() const { return shape_; }
  std::int64_t nnz() const { return pattern_.nnz(); }
  DType dtype() const { return values_.dtype(); }
  Device device() const { return values_.device(); }
  TensorOptions options() const { return values_.options(); }

  bool requires_grad() const { return values_.requires_grad(); }
  Self requires_grad(bool on) const { return with_values(values_.requires_grad(on)); }
  /// On the same pattern; zeros until a gradient arrives.
  Self grad() const { return with_values(values_.grad().defined() ? values_.grad() : zeros_like(values_)); }
  void zero_grad() const { values_.zero_grad(); }

 private:
  friend Self;
  SparseTensor(const Structure& pattern, const Tensor& values, const Shape& shape)
      : pattern_(pattern), values_(values), shape_(shape) {}

  Structure pattern_;
  Tensor values_;
  Shape shape_;
};

}  // namespace detail

/// The values are [..., nnz], in the order of the pattern's entries.
class CsrTensor : public detail::SparseTensor<CsrTensor, Pattern> {
 public:
  CsrTensor(const Pattern& pattern, const Tensor& values);
  /// Values [..., count] at these places of a pattern with that shape. Those at one place are added up.
  static CsrTensor from_coo(const Tensor& rows, const Tensor& columns, const Tensor& values, const Shape& shape);
};

/// The values are [..., T, s, s]: one square for each entry of the layout, in order. Slots of a partly filled tile that
/// are outside the pattern take no part, and are zero in results and gradients.
class BlockSparseTensor : public detail::SparseTensor<BlockSparseTensor, BlockPattern> {
 public:
  BlockSparseTensor(const BlockPattern& pattern, const Tensor& values);
};

using CsrArg = Located<CsrTensor>;
using BlockSparseArg = Located<BlockSparseTensor>;

/// Swaps the last two dimensions, which are the only ones that may be named.
CsrTensor transpose(const CsrArg& x, int a = -2, int b = -1);
BlockSparseTensor transpose(const BlockSparseArg& x, int a = -2, int b = -1);

// These take a pattern of one matrix, and a list of rows or columns that may repeat and may be on any device. They run
// on the pattern's device, and wait for it to learn the result's size.

/// The listed rows or columns, in that order.
CsrTensor index_select(const CsrArg& x, int dim, const Tensor& index);
Pattern index_select(const Pattern& pattern, int dim, const Tensor& index);
/// The edges among the listed nodes, which are numbered anew in that order.
CsrTensor subgraph(const CsrArg& graph, const Tensor& nodes);
Pattern subgraph(const Pattern& graph, const Tensor& nodes);
/// The nodes' rows, each with `count` of its entries drawn evenly without replacement, or all if it has no more.
CsrTensor sample_neighbors(const CsrArg& graph, const Tensor& nodes, std::int64_t count,
                           Generator& generator = default_generator());
Pattern sample_neighbors(const Pattern& graph, const Tensor& nodes, std::int64_t count,
                         Generator& generator = default_generator());

struct CompactColumns {
  Pattern pattern;      ///< Its entries keep their order, so the same values fit it.
  Tensor columns = {};  ///< The number that each of its columns had, in ascending order.
  Tensor kept = {};     ///< The new number of each column that was listed.
};

/// Drops the columns that have no entry and are not listed in `kept`, and numbers the rest anew.
CompactColumns compact_columns(const Pattern& pattern, const Tensor& kept = {});

std::ostream& operator<<(std::ostream& stream, const CsrTensor& x);
std::ostream& operator<<(std::ostream& stream, const BlockSparseTensor& x);

}  // namespace lacuna
