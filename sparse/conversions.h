#pragma once

#include "lacuna/sparse/tensors.h"

// Conversions between dense, COO, CSR and block storage. Gradients flow through all of them.

namespace lacuna {

/// Zero outside the pattern.
Tensor to_dense(const CsrArg& x);
Tensor to_dense(const BlockSparseArg& x);

/// The elements that are not zero. Each matrix of a batch keeps its own, so the pattern has x's whole shape.
CsrTensor to_csr(const TensorArg& x);
/// The elements of x [..., P..., M, N] at a pattern's entries.
CsrTensor to_csr(const TensorArg& x, const Pattern& pattern);
/// The values on another pattern of the same shape: new entries are zero, and the others are dropped.
CsrTensor to_csr(const CsrArg& x, const Pattern& pattern);
CsrTensor to_csr(const BlockSparseArg& x);

BlockSparseTensor to_blocks(const TensorArg& x, const BlockPattern& pattern);
BlockSparseTensor to_blocks(const CsrArg& x, int block_size);

/// What CsrTensor::from_coo takes.
struct Coo {
  Tensor rows = {};
  Tensor columns = {};
  Tensor values = {};
};

Coo to_coo(const CsrArg& x);

}  // namespace lacuna
