#pragma once

#include <memory>

#include "lacuna/nn/layers.h"
#include "lacuna/sparse/tensors.h"

namespace lacuna::nn {

/// A Linear that keeps only some of its weights. Their pattern is in two buffers, so it is saved with them, and a load
/// replaces it with any other that has as many entries.
class SparseLinear : public Module {
 public:
  /// Copies a weight [out, in] and an optional bias [out].
  explicit SparseLinear(const CsrTensor& initial_weight, const Tensor& initial_bias = {});
  /// Prunes a layer to this share of its weights: those of the largest magnitude.
  SparseLinear(const Linear& dense, double density);

  Tensor operator()(const TensorArg& x) const;
  CsrTensor weight() const;

  const Tensor values, bias;
  const Tensor row_offsets, columns;

 private:
  struct Built;

  void check_buffers(const TensorMap& buffers) const override;

  Shape shape_;
  std::shared_ptr<Built> built_;
};

}  // namespace lacuna::nn
