#pragma once

#include <vector>

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/problem.h"

namespace lacuna::detail {

/// Lays a call's tensors out as the kernels need them: a problem, and the tensors that it points into.
class Arrangement {
 public:
  Arrangement(const AttentionCall& call, const AttentionInputs& inputs);

  /// Reads q anew, with the heads that share a key head as the rows of one.
  void pack_heads(const AttentionCall& call, const AttentionInputs& inputs);

  /// In place if its strides allow, else as a copy padded with zeros.
  Heads read(const Tensor& input);

  /// Allocates a result of this shape for a kernel to write. Heads and rows lie in memory in the order that they have
  /// in `model`, so that a model that keeps [B, rows, H, D] never copies.
  Tensor write(Heads& heads, const Tensor& model, const Shape& shape);

  /// Drops such a result's padding, and returns it to the inputs' dtype.
  static Tensor finished(const Tensor& result, DType dtype);

  AttentionProblem problem;

 private:
  void read_queries(const AttentionCall& call, const AttentionInputs& inputs, const Tensor& q);
  Heads describe(const Tensor& x);
  PairTable read_pairs(Tensor table, int own_dims, const Shape& batch);
  HeadTable read_heads(const Tensor& table);

  std::vector<Tensor> kept_;
};

}  // namespace lacuna::detail
