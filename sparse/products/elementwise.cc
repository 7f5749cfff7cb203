#include "lacuna/sparse/elementwise.h"

#include <functional>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/dropout.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;

namespace {

bool stored_alike(const CsrTensor& a, const CsrTensor& b) { return equal(a.pattern(), b.pattern()); }

bool stored_alike(const BlockSparseTensor& a, const BlockSparseTensor& b) {
  return a.pattern().block_size() == b.pattern().block_size() && equal(a.pattern().pattern(), b.pattern().pattern());
}

/// Applies a dense op to the values.
template <class Sparse, class Op>
Sparse mapped(std::string_view name, const Located<Sparse>& x, const Op& op) {
  const OpScope scope(name, x);
  return x.with_values(op(x.values()));
}

/// Likewise, and then clears the slots outside the pattern.
template <class Sparse, class Op>
Sparse computed(std::string_view name, const Located<Sparse>& x, const Op& op) {
  return mapped(name, x, [&](const Tensor& values) { return present_values(x.with_values(op(values))); });
}

template <class Sparse, class Op, class Merge>
Sparse combined(std::string_view name, const Located<Sparse>& a, const Sparse& b, Op op, Merge merge) {
  const OpScope scope(name, a);
  require(a.pattern().shape() == b.pattern().shape(), "the patterns have shapes ", a.pattern().shape(), " and ",
          b.pattern().shape());
  if (stored_alike(a, b)) return a.with_values(op(present_values(a), present_values(b)));
  if constexpr (std::is_same_v<Sparse, CsrTensor>) {
    const Pattern pattern = merge(a.pattern(), b.pattern());
    return {pattern, op(to_csr(a, pattern).values(), to_csr(b, pattern).values())};
  } else {
    const int side = a.pattern().block_size();
    require(side == b.pattern().block_size(), "the block sizes are ", side, " and ", b.pattern().block_size());
    return to_blocks(combined<CsrTensor>(name, to_csr(a), to_csr(b), op, merge), side);
  }
}

template <class Sparse, class Op>
Sparse scaled(std::string_view name, const Located<Sparse>& x, const Tensor& dense, Op op) {
  const OpScope scope(name, x);
  require_alike(x.values(), "the sparse tensor", dense, "the dense one");
  require_broadcasts_to(dense.shape(), "the dense tensor", x.shape());
  if constexpr (std::is_same_v<Sparse, CsrTensor>) {
    return x.with_values(op(x.values(), values_at(dense, x.pattern())));
  } else {
    return to_blocks(scaled<CsrTensor>(name, to_csr(x), dense, op), x.pattern().block_size());
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define LACUNA_DEFINE_FOR(Sparse, Arg)                                                                                 \
  Sparse operator+(const Arg& a, const Sparse& b) { return combined("add", a, b, std::plus(), std::bit_or()); }        \
  Sparse operator-(const Arg& a, const Sparse& b) { return combined("sub", a, b, std::minus(), std::bit_or()); }       \
  Sparse operator*(const Arg& a, const Sparse& b) { return combined("mul", a, b, std::multiplies(), std::bit_and()); } \
  Sparse operator*(const Arg& x, double factor) {                                                                      \
    return computed("mul", x, [&](const Tensor& v) { return v * factor; });                                            \
  }                                                                                                                    \
  Sparse operator*(double factor, const Arg& x) { return x * factor; }                                                 \
  Sparse operator/(const Arg& x, double divisor) {                                                                     \
    return computed("div", x, [&](const Tensor& v) { return v / divisor; });                                           \
  }                                                                                                                    \
  Sparse operator*(const Arg& x, const Tensor& factors) { return scaled("mul", x, factors, std::multiplies()); }       \
  Sparse operator*(const TensorArg& factors, const Sparse& x) { return Arg(x, factors.location()) * factors; }         \
  Sparse operator/(const Arg& x, const Tensor& divisors) { return scaled("div", x, divisors, std::divides()); }        \
  Sparse operator-(const Arg& x) { return computed("neg", x, std::negate()); }                                         \
  Sparse dropout(const Arg& x, double p, Generator& generator) {                                                       \
    return computed("dropout", x, [&](const Tensor& v) { return dropout(v, p, generator); });                          \
  }                                                                                                                    \
  Sparse clone(const Arg& x) {                                                                                         \
    return computed("clone", x, [](const Tensor& v) { return clone(v); });                                             \
  }                                                                                                                    \
  Sparse detach(const Arg& x) {                                                                                        \
    return mapped("detach", x, [](const Tensor& v) { return detach(v); });                                             \
  }                                                                                                                    \
  Sparse to(const Arg& x, DType dtype) { return to(x, TensorOptions(dtype, x.device())); }                             \
  Sparse to(const Arg& x, Device device) { return to(x, TensorOptions(x.dtype(), device)); }                           \
  Sparse to(const Arg& x, TensorOptions options) {                                                                     \
    return mapped("to", x, [&](const Tensor& v) { return to(v, options); });                                           \
  }                                                                                                                    \
  Sparse copy_(const Arg& target, const Sparse& source) {                                                              \
    return mapped("copy_", target, [&](const Tensor& v) {                                                              \
      require(stored_alike(target, source), "the patterns differ: ", target.pattern(), ", and ", source.pattern());    \
      return copy_(v, present_values(source));                                                                         \
    });                                                                                                                \
  }                                                                                                                    \
  bool equal(const Arg& a, const Sparse& b) {                                                                          \
    const OpScope scope("equal", a);                                                                                   \
    return stored_alike(a, b) && equal(present_values(a), present_values(b));                                          \
  }

// NOLINTEND(bugprone-macro-parentheses)

LACUNA_DEFINE_FOR(CsrTensor, CsrArg)
LACUNA_DEFINE_FOR(BlockSparseTensor, BlockSparseArg)

}  // namespace lacuna
