#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw_array.h"

// Kernels that work along the last dimension. Arrays are contiguous. Those shaped like x are in kernel_dtype(x),
// and the others in its compute dtype.

namespace lacuna::detail {

/// What to write once a row's softmax p is known.
enum class SoftmaxResult {
  probabilities,  ///< p
  logarithms,     ///< log p
};

/// An ignored row gives zeros, and is not read.
struct CrossEntropyRows {
  RawArray logits;
  int64_t classes;   ///< On a GPU, rows may be longer. The rest takes no part, and its gradient is 0.
  RawArray targets;  ///< i64
  int64_t ignored;
  double smoothing;
  double softcap;             ///< On the CPU, it overwrites the logits.
  RawArray losses = {};       ///< If defined, it gets each row's.
  RawArray gradient = {};     ///< Likewise. It may be the logits.
  double scale = 1;           ///< A factor on the gradient.
  RawArray row_weights = {};  ///< If defined, another: one for each row, or one for all.
};

struct SoftmaxKernels {
  /// Without `grad`, out is the result for x. With it, x holds that result, and out = x * (grad - sum(grad * x)), or
  /// for logarithms grad - exp(x) * sum(grad).
  void (*rows)(SoftmaxResult result, const RawArray& out, const RawArray& x, const RawArray& grad);
  /// Likewise for probabilities along the middle of [outer, length, inner]. Only a GPU has it, where moving that
  /// dimension last costs more.
  void (*columns)(const RawArray& out, const RawArray& x, const RawArray& grad, int64_t length,
                  int64_t inner) = nullptr;

  static const SoftmaxKernels cpu, cuda;
};

struct LossKernels {
  void (*cross_entropy)(const CrossEntropyRows& rows);
  /// Only a GPU has it. If an element is below 0 or above 1, the next synchronisation throws. The strings are literals.
  void (*check_probabilities)(const RawArray& x, const char* op, const char* name) = nullptr;

  static const LossKernels cpu, cuda;
};

struct NormRows {
  RawArray x;
  RawArray weight;      ///< On a GPU it may have the dtype of x. A bias has the dtype of this.
  RawArray statistics;  ///< [rows, 4]: a RowStatistics for each.
  bool centred;         ///< False for RMS norm, which takes the mean to be 0.
};

/// Turns the products of the rows of a [batch, m, width] and b [batch, n, width] into their Euclidean distances. All
/// arrays are contiguous and in one compute dtype.
struct Distances {
  const void *a, *b, *a_squares, *b_squares;  ///< The last two are the squared lengths of the rows.
  void* products;                             ///< [batch, m, n]
  int64_t batch, m, n, width;
  DType dtype;

  /// A squared distance is taken from the product if it is finite, and above this share of the two squared lengths plus
  /// kLeast. Below that it has lost too many digits.
  static constexpr float kLeastShare = 1.0F / 32;
  template <class T>
  static constexpr T kLeast = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

  /// From the differences themselves. Rows count through the batch.
  template <class T>
  LACUNA_HOST_DEVICE T exact(int64_t a_row, int64_t b_row) const {
    const T *u = static_cast<const T*>(a) + a_row * width, *v = static_cast<const T*>(b) + b_row * width;
    double total = 0;
    for (int64_t i = 0; i < width; ++i) total += (double{u[i]} - v[i]) * (double{u[i]} - v[i]);
    if (sizeof(T) == 4 || !(total < kLeast<double> || total == kInfinity<double>))
      return static_cast<T>(std::sqrt(total));
    total = 0;
    for (int64_t i = 0; i < width; ++i) total = std::hypot(total, double{u[i]} - v[i]);
    return static_cast<T>(total);
  }
};

struct NormKernels {
  /// Also writes the statistics.
  void (*forward)(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps);
  /// Returns [2, parts, width], whose rows add up to the gradients of the weight and the bias. The addend, if defined,
  /// is added to x_grad.
  Buffer (*backward)(const NormRows& rows, const RawArray& x_grad, const RawArray& grad, const RawArray& addend);
  void (*finish_distances)(const Distances& job);

  static const NormKernels cpu, cuda;
};

}  // namespace lacuna::detail
