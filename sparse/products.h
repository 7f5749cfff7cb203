#pragma once

#include <iosfwd>

#include "lacuna/ops/index.h"
#include "lacuna/sparse/tensors.h"

// A pattern's leading dimensions P are taken as they stand: expand() it to broadcast it. Dense operands and values
// broadcast over P and over the dimensions before it. As in attention, the second operand may have fewer heads
// along dimension -3, each of which serves a group of neighbouring heads.

namespace lacuna {

enum class ProductKernel {
  automatic,
  rows,      ///< Shares out rows, longest first.
  entries,   ///< Shares out equal numbers of entries: for hubs, and for very short rows.
  tiles,     ///< Dense products on tiles whose side is a multiple of 16. On a GPU: tensor cores, for f16 and bf16.
  cusparse,  ///< NVIDIA's library: f32 and f64 on a GPU, with a pattern of one matrix.
  tiny,      ///< On a GPU, for so few entries that the time goes on waiting: the most threads, and the least code.
};

std::ostream& operator<<(std::ostream& stream, ProductKernel kernel);

struct ProductOptions {
  ProductKernel kernel = ProductKernel::automatic;  ///< A kernel forced here also finds the gradients.
};

/// a [..., M, K] times the transpose of b [..., N, K], at the pattern's entries only.
CsrTensor sddmm(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options = {});
BlockSparseTensor sddmm(const TensorArg& a, const Tensor& b, const BlockPattern& pattern, ProductOptions options = {});

/// The same, with b given as [..., K, N].
CsrTensor masked_matmul(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options = {});
BlockSparseTensor masked_matmul(const TensorArg& a, const Tensor& b, const BlockPattern& pattern,
                                ProductOptions options = {});

/// A sparse [..., M, N] times a dense x [..., N, K]. An empty row gives zeros.
Tensor spmm(const CsrArg& sparse, const Tensor& x, ProductOptions options = {});
Tensor spmm(const BlockSparseArg& sparse, const Tensor& x, ProductOptions options = {});

/// spmm, with the mean, the largest or the smallest of each row's products in place of their sum. An empty row gives
/// zeros. In max and min, NaN wins, and of equal products the first gets the gradient.
Tensor spmm(const CsrArg& sparse, const Tensor& x, Aggregation how);
Tensor spmm(const BlockSparseArg& sparse, const Tensor& x, Aggregation how);
/// With 1 for each of the pattern's entries.
Tensor spmm(const Pattern& pattern, const TensorArg& x, Aggregation how = Aggregation::sum);

/// spmm, where x may also be a vector.
Tensor matmul(const CsrArg& sparse, const Tensor& x);
Tensor matmul(const BlockSparseArg& sparse, const Tensor& x);
/// A dense x [..., K, M], or a vector, times a sparse [..., M, N].
Tensor matmul(const TensorArg& x, const CsrTensor& sparse);
Tensor matmul(const TensorArg& x, const BlockSparseTensor& sparse);
/// Each pattern is one matrix. Time and memory follow the number of pairs of entries that meet. It waits for a GPU.
CsrTensor matmul(const CsrArg& a, const CsrTensor& b);

/// The dense sums of the rows, along dim -1, or of the columns, along dim -2.
Tensor sum(const CsrArg& x, int dim);
Tensor sum(const BlockSparseArg& x, int dim);

/// The kernel that runs for these arguments. The choice follows the pattern's structure, never a timing.
ProductKernel sddmm_kernel(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options = {});
ProductKernel sddmm_kernel(const TensorArg& a, const Tensor& b, const BlockPattern& pattern,
                           ProductOptions options = {});
ProductKernel spmm_kernel(const CsrArg& sparse, const Tensor& x, ProductOptions options = {});
ProductKernel spmm_kernel(const BlockSparseArg& sparse, const Tensor& x, ProductOptions options = {});

}  // namespace lacuna
