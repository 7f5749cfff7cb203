#pragma once

#include <functional>
#include <vector>

#include "lacuna/tensor/call.h"

// Matrix products that the tape does not see, and the recorded ops of layers that are built on them.

namespace lacuna::detail {

/// Checks the arguments of `linear`.
void require_linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Whether x is contiguous, and each of its rows begins on 16 bytes.
bool is_in_packs(const Tensor& x);

/// From so many elements on, a pass over a result takes longer than tracing it, and Hopper's tiles fill the GPU.
inline constexpr int64_t kLargeResult = 1 << 21;

/// Whether BentProduct and OutputProduct take these, for a result of that width.
bool can_overlap_epilogue(const Tensor& left, const Tensor& weight, int64_t width);

/// What a product does as it writes its result. See Product.
struct Epilogue {
  Tensor bias = {};  ///< [N]. It needs b to be one matrix.
  Tensor addend = {};
  Tensor gelu = {};
};

/// a [..., M, K] times b [..., K, N] into `out`, which is contiguous and has their dtype or their compute dtype.
/// On the CPU, one of them may be float32 beside 16 bits.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Epilogue& epilogue = {});

/// That product, rounded to `dtype`.
Tensor product_of(const Tensor& a, const Tensor& b, DType dtype, const Epilogue& epilogue = {});

/// Whether a product that makes x's rows so wide can add this tensor as it writes them.
bool can_add_in_product(const Tensor& residual, const Tensor& x, int64_t width);

/// residual + linear(x, weight, bias), as one op where it can be. The residual may be undefined.
Tensor linear_plus(const Tensor& residual, const TensorArg& x, const Tensor& weight, const Tensor& bias);

using Activation = std::function<Tensor(const Tensor&)>;

/// Whether it is one of the library's functions that feed_forward can compute again.
bool is_known(const Activation& activation);

/// down(activation(up(x))) or down(activation(gate(x)) * up(x)) as one op, which keeps only x and its projections.
/// `layers` has the weight and the optional bias of each layer in turn: up and down, or gate, up and down. An up
/// with twice the rows that down takes holds the gate's first. The residual, if defined, is added to the result.
Tensor feed_forward(const Tensor& x, const std::vector<Tensor>& layers, const Activation& activation,
                    const Tensor& residual = {});

}  // namespace lacuna::detail
