#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

// Kernels that work along the last dimension. Arrays are contiguous. Those shaped like x are in kernel_dtype(x),
// and the others in its compute dtype.

namespace lacuna::detail {

/// What to write once a row's softmax p is known.
enum class SoftmaxResult {
  probabilities,  ///< p
  logarithms,     ///< log p
};

struct SoftmaxRows {
  SoftmaxResult result;
  RawArray out;
  RawArray x;
};

/// An ignored row gives zeros, and is not read.
struct CrossEntropyRows {
  RawArray logits;
  std::int64_t classes;  ///< On a GPU, rows may be longer. The rest takes no part, and its gradient is 0.
  RawArray targets;      ///< i64
  std::int64_t ignored;
  double smoothing;
  double softcap;             ///< On the CPU, it overwrites the logits.
  RawArray losses = {};       ///< If defined, it gets each row's.
  RawArray gradient = {};     ///< Likewise. It may be the logits.
  double scale = 1;           ///< A factor on the gradient.
  RawArray row_weights = {};  ///< If defined, another: one for each row, or one for all.
};

struct SoftmaxKernels {
  void (*forward)(const SoftmaxRows& rows);
  /// For an x that holds the result: out = x * (grad - sum(grad * x)), or for logarithms grad - exp(x) * sum(grad).
  void (*backward)(const SoftmaxRows& rows, const RawArray& grad);
  void (*cross_entropy)(const CrossEntropyRows& rows);

  [[gnu::weak]] static const SoftmaxKernels cpu, cuda;
};

/// A softmax along the middle of [outer, length, inner], for a GPU, where moving that dimension last costs more.
struct ColumnSoftmaxKernels {
  /// Without `grad`, out = softmax(x). With it, x holds a softmax and out = x * (grad - sum(grad * x)).
  void (*run)(const RawArray& out, const RawArray& x, const RawArray& grad, std::int64_t length, std::int64_t inner);

  [[gnu::weak]] static const ColumnSoftmaxKernels cuda;
};

struct NormRows {
  RawArray x;
  RawArray weight;      ///< On a GPU it may have the dtype of x. A bias has the dtype of this.
  RawArray statistics;  ///< [rows, 4]: a RowStatistics for each.
  bool centred;         ///< False for RMS norm, which takes the mean to be 0.
};

struct NormKernels {
  /// Also writes the statistics.
  void (*forward)(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps);
  /// Returns [2, parts, width], whose rows add up to the gradients of the weight and the bias. The addend, if defined,
  /// is added to x_grad.
  Buffer (*backward)(const NormRows& rows, const RawArray& x_grad, const RawArray& grad, const RawArray& addend);

  [[gnu::weak]] static const NormKernels cpu, cuda;
};

}  // namespace lacuna::detail
