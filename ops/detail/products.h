#pragma once

#include "lacuna/tensor/tensor.h"

// Matrix products that the tape does not see, for the ops that are built on them.

namespace lacuna::detail {

/// Checks the arguments of `linear`.
void require_linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Whether x is contiguous, and each of its rows begins on 16 bytes.
bool is_in_packs(const Tensor& x);

/// From so many elements on, a pass over a result takes longer than tracing it, and Hopper's tiles fill the GPU.
inline constexpr std::int64_t kLargeResult = 1 << 21;

/// Whether BentProduct and OutputProduct take these, for a result of that width.
bool can_overlap_epilogue(const Tensor& left, const Tensor& weight, std::int64_t width);

/// What a product does as it writes its result. See Product.
struct Epilogue {
  Tensor bias = {};  ///< [N]. It needs b to be one matrix.
  Tensor addend = {};
  Tensor gelu = {};
};

/// a [..., M, K] times b [..., K, N] into `out`, which is contiguous and has a's kernel dtype or its compute dtype.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Epilogue& epilogue = {});

/// That product, rounded to `dtype`.
Tensor product_of(const Tensor& a, const Tensor& b, DType dtype, const Epilogue& epilogue = {});

}  // namespace lacuna::detail
