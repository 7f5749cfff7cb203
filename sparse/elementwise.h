#pragma once

#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/random.h"

// Ops on a sparse tensor's values. For any other, use x.with_values(op(x.values())).
//
// Two operands may have different patterns of one shape: a sum has their union and a product their intersection.
// The values' leading dimensions broadcast, and block sizes must agree.
// A dense operand broadcasts to the sparse one, as [M, 1] does to scale rows, and is read only at the entries.

namespace lacuna {

CsrTensor operator+(const CsrArg& a, const CsrTensor& b);
CsrTensor operator-(const CsrArg& a, const CsrTensor& b);
CsrTensor operator*(const CsrArg& a, const CsrTensor& b);
CsrTensor operator*(const CsrArg& x, double factor);
CsrTensor operator*(double factor, const CsrArg& x);
CsrTensor operator/(const CsrArg& x, double divisor);
CsrTensor operator*(const CsrArg& x, const Tensor& factors);
CsrTensor operator*(const TensorArg& factors, const CsrTensor& x);
CsrTensor operator/(const CsrArg& x, const Tensor& divisors);
CsrTensor operator-(const CsrArg& x);
/// Of the stored values; the pattern stays.
CsrTensor dropout(const CsrArg& x, double p, Generator& generator = default_generator());
CsrTensor clone(const CsrArg& x);
CsrTensor detach(const CsrArg& x);
CsrTensor to(const CsrArg& x, DType dtype);
CsrTensor to(const CsrArg& x, Device device);
CsrTensor to(const CsrArg& x, TensorOptions options);
/// The patterns must be equal. To replace the pattern too, assign a clone.
CsrTensor copy_(const CsrArg& target, const CsrTensor& source);
/// Whether the patterns and the values are the same.
bool equal(const CsrArg& a, const CsrTensor& b);

BlockSparseTensor operator+(const BlockSparseArg& a, const BlockSparseTensor& b);
BlockSparseTensor operator-(const BlockSparseArg& a, const BlockSparseTensor& b);
BlockSparseTensor operator*(const BlockSparseArg& a, const BlockSparseTensor& b);
BlockSparseTensor operator*(const BlockSparseArg& x, double factor);
BlockSparseTensor operator*(double factor, const BlockSparseArg& x);
BlockSparseTensor operator/(const BlockSparseArg& x, double divisor);
BlockSparseTensor operator*(const BlockSparseArg& x, const Tensor& factors);
BlockSparseTensor operator*(const TensorArg& factors, const BlockSparseTensor& x);
BlockSparseTensor operator/(const BlockSparseArg& x, const Tensor& divisors);
BlockSparseTensor operator-(const BlockSparseArg& x);
BlockSparseTensor dropout(const BlockSparseArg& x, double p, Generator& generator = default_generator());
BlockSparseTensor clone(const BlockSparseArg& x);
BlockSparseTensor detach(const BlockSparseArg& x);
BlockSparseTensor to(const BlockSparseArg& x, DType dtype);
BlockSparseTensor to(const BlockSparseArg& x, Device device);
BlockSparseTensor to(const BlockSparseArg& x, TensorOptions options);
BlockSparseTensor copy_(const BlockSparseArg& target, const BlockSparseTensor& source);
bool equal(const BlockSparseArg& a, const BlockSparseTensor& b);

}  // namespace lacuna
