#pragma once

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// A product on Hopper with an MLP's activation as its epilogue. The arrays are contiguous, aligned, and of one 16-bit
/// dtype, and their rows are a multiple of 8 long. If it is gated, `hidden` is twice as wide, and has the gates first.
struct BentProduct {
  Formula activation;  ///< gelu, gelu_tanh or silu.
  int64_t width;
  RawArray left;  ///< [rows, depth]
  RawArray weight;
  RawArray hidden;
  RawArray activated;  ///< [rows, width]. Backward writes it again, if it is defined.
};

struct BentProductKernels {
  /// hidden = left times the transpose of the weight, plus the bias if that is defined.
  void (*forward)(const BentProduct& product, const RawArray& bias);
  /// left times the weight is the gradient of `activated`. hidden_grad may be `hidden`. If `sums_rows` is set, the
  /// result is [parts, width], whose rows add up to those of hidden_grad. A gated product cannot do that.
  Buffer (*backward)(const BentProduct& product, const RawArray& hidden_grad, bool sums_rows);

  static const BentProductKernels cuda;
};

/// An output layer on Hopper in bf16, which never stores its logits. It stores their exponentials, which are their
/// gradient but for one factor in each row, so no further pass has to read them. The arrays are as for a BentProduct.
struct OutputProduct {
  RawArray x, weight;
  int64_t classes;  ///< The weight's other rows are padding.
  RawArray targets;
  int64_t ignored;
  RawArray target_logits;  ///< In float32, as are the next two.
  RawArray losses;
  RawArray factors;   ///< 0 for an ignored row.
  RawArray gradient;  ///< [rows, the weight's rows]. Times its factor, a row is the gradient of its loss.
};

struct OutputProductKernels {
  void (*multiply)(const OutputProduct& product);

  static const OutputProductKernels cuda;
};

}  // namespace lacuna::detail
