#pragma once

#include "lacuna/tensor/call.h"

// Elementwise tests, which give boolean tensors.

namespace lacuna {
namespace detail {

/// A Tensor, which explains itself if it is taken for one answer.
struct Comparison : Tensor {
  Comparison(Tensor answers) : Tensor(std::move(answers)) {}

  template <bool kIsOneAnswer = false>
  explicit operator bool() const {
    static_assert(kIsOneAnswer, "== and != compare tensors element by element; for one answer, call equal(a, b)");
    return false;
  }
};

}  // namespace detail

Tensor eq(const TensorArg& a, const Tensor& b);
Tensor ne(const TensorArg& a, const Tensor& b);
Tensor operator<(const TensorArg& a, const Tensor& b);
Tensor operator<=(const TensorArg& a, const Tensor& b);
Tensor operator>(const TensorArg& a, const Tensor& b);
Tensor operator>=(const TensorArg& a, const Tensor& b);

Tensor eq(const TensorArg& a, double b);
Tensor ne(const TensorArg& a, double b);
Tensor operator<(const TensorArg& a, double b);
Tensor operator<=(const TensorArg& a, double b);
Tensor operator>(const TensorArg& a, double b);
Tensor operator>=(const TensorArg& a, double b);

inline Tensor operator<(double a, const TensorArg& b) { return b > a; }
inline Tensor operator<=(double a, const TensorArg& b) { return b >= a; }
inline Tensor operator>(double a, const TensorArg& b) { return b < a; }
inline Tensor operator>=(double a, const TensorArg& b) { return b <= a; }

/// The same as eq and ne. For one answer, as in `if`, call equal().
inline detail::Comparison operator==(const TensorArg& a, const TensorArg& b) { return eq(a, b); }
inline detail::Comparison operator!=(const TensorArg& a, const TensorArg& b) { return ne(a, b); }
inline detail::Comparison operator==(const TensorArg& a, double b) { return eq(a, b); }
inline detail::Comparison operator!=(const TensorArg& a, double b) { return ne(a, b); }
inline detail::Comparison operator==(double a, const TensorArg& b) { return eq(b, a); }
inline detail::Comparison operator!=(double a, const TensorArg& b) { return ne(b, a); }

Tensor isnan(const TensorArg& x);
Tensor isfinite(const TensorArg& x);

/// And, or and not, of boolean tensors.
Tensor operator&(const TensorArg& a, const Tensor& b);
Tensor operator|(const TensorArg& a, const Tensor& b);
Tensor operator~(const TensorArg& x);
inline Tensor operator!(const TensorArg& x) { return ~x; }

/// Whether the shapes and all the elements are the same.
bool equal(const TensorArg& a, const Tensor& b);

}  // namespace lacuna
