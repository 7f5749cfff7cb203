#pragma once

#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/products.h"

// Every choice between kernels, and the figures behind it.

namespace lacuna::detail {

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);

/// The kernel that the options force, if it can run, or else the one with the least estimated cost.
AttentionKernel choose_attention_kernel(const Tensor& q, const Tensor& v, const Pattern& pattern,
                                        const AttentionOptions& options);

/// How the mixed kernel shares out a pattern.
struct PatternParts {
  Pattern tiled, scattered;
  AttentionKernel kernel;  ///< For the first.
  double cost;
};
const PatternParts& pattern_parts(const Pattern& pattern, Device device);

enum class Product { sddmm, spmm };

/// The side of the tiles into which the tile kernels cut a CsrTensor.
int product_tile(const Pattern& pattern);

/// Likewise for a product with the dense operand x. The block size is 0 for a CsrTensor.
ProductKernel choose_product_kernel(Product product, const Pattern& pattern, int block_size, const Tensor& x,
                                    ProductKernel forced);

}  // namespace lacuna::detail
