#pragma once

#include <vector>

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// [..., H, rows, width] as [B, H, rows, a multiple]: in place if its dtype and strides allow, else as a copy padded
/// with zeros.
Tensor readable(const Tensor& input, int64_t multiple, DType dtype);
Heads heads_in(const Tensor& x);

/// Lays a call's tensors out as the kernels need them: a problem, and the tensors that it points into.
class Arrangement {
 public:
  /// The problem has the sizes of q, k and v, which is enough to choose a route, but not yet their data.
  Arrangement(const AttentionCall& call, const AttentionInputs& inputs);

  /// Reads q, k and v as the route's kernels need them.
  void take(const Route& route);
  /// Likewise for attend_to_stored_keys, which reads k and v where they are.
  StoredKeys take_keys_as_stored(const Route& route);

  Heads read(const Tensor& input);

  /// Allocates a result of this shape for a kernel to write. Heads and rows lie in memory in the order that they have
  /// in `model`, so that a model that keeps [B, rows, H, D] never copies. Sums are in the compute dtype, and start at
  /// 0.
  Tensor write(Heads& heads, const Tensor& model, const Shape& shape, bool holds_sums = false);

  /// Whether q, k and v are the columns of one array, as when a model projects its tokens once for all three.
  bool are_side_by_side() const;
  /// Allocates their gradients likewise, so that nothing has to join them.
  AttentionInputs write_side_by_side();

  /// Drops such a result's padding, and returns it to the inputs' dtype.
  Tensor finished(const Tensor& result, DType dtype) const;

  AttentionProblem problem;

 private:
  void read_tables_for(const Shape& batch);
  Heads describe(const Tensor& x);
  PairTable read_pairs(Tensor table, int own_dims, const Shape& batch);
  HeadTable read_heads(const Tensor& table);

  const AttentionCall& call_;
  const AttentionInputs& inputs_;
  int64_t multiple_ = 8;  ///< Of the padded widths.
  std::vector<Tensor> kept_;
};

}  // namespace lacuna::detail
