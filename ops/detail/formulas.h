#pragma once

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/map_layout.h"

// Every elementwise kernel, as one line that both back ends compile. a, b and c are the inputs and N(x) is a constant.
// pick(test, x, y) selects; the other functions are the usual ones, normal_cdf is the standard normal's, and logistic
// is a sigmoid that may be wrong by as much as rounding its argument would make it. Avoid != where a NaN may come: on
// vectors it is false for them.

// These also serve whole numbers and booleans.
#define LACUNA_EXACT_FORMULAS(X)                                \
  X(add, a + b)                                                 \
  X(subtract, a - b)                                            \
  X(multiply, (a * b))                                          \
  X(negate, (N(-1) * a))                                        \
  X(abs, pick(a < N(0), N(0) - a, a + N(0)))                    \
  X(sign, pick(a > N(0), N(1), pick(a < N(0), N(-1), a)))       \
  X(maximum, pick(a < b, b, pick(b == b, a, b)))                \
  X(minimum, pick(b < a, b, pick(b == b, a, b)))                \
  X(clamp, pick(a < b, b, pick(a > c, c, a)))                   \
  X(relu, pick(a < N(0), N(0), a))                              \
  X(relu_backward, pick(b > N(0), a, N(0)))                     \
  X(equal, pick(a == b, N(1), N(0)))                            \
  X(unequal, pick(a == b, N(0), N(1)))                          \
  X(less, pick(a < b, N(1), N(0)))                              \
  X(less_or_equal, pick(a <= b, N(1), N(0)))                    \
  X(both, pick(a != N(0), pick(b != N(0), N(1), N(0)), N(0)))   \
  X(either, pick(a != N(0), N(1), pick(b != N(0), N(1), N(0)))) \
  X(where, pick(a != N(0), b, c))

#define LACUNA_REAL_FORMULAS(X)                                                              \
  X(divide, a / b)                                                                           \
  X(mix, (a * (N(1) - c) + b * c))                                                           \
  X(exp, exp(a))                                                                             \
  X(expm1, expm1(a))                                                                         \
  X(log, log(a))                                                                             \
  X(log1p, log1p(a))                                                                         \
  X(sqrt, sqrt(a))                                                                           \
  X(rsqrt, N(1) / sqrt(a))                                                                   \
  X(pow, pow(a, b))                                                                          \
  X(sin, sin(a))                                                                             \
  X(cos, cos(a))                                                                             \
  X(erf, erf(a))                                                                             \
  X(tanh, tanh(a))                                                                           \
  X(sigmoid, N(1) / (N(1) + exp(N(0) - a)))                                                  \
  X(silu, a / (N(1) + exp(N(0) - a)))                                                        \
  X(softplus, pick(a > N(0), a, N(0)) + log1p(exp(pick(a > N(0), N(0) - a, a))))             \
  X(leaky_relu, pick(a < N(0), (a * b), a))                                                  \
  X(elu, pick(a > N(0), a, (b * expm1(a))))                                                  \
  X(gelu, (a * normal_cdf(a)))                                                               \
  X(gelu_backward, (a * (normal_cdf(b) + b * N(0.3989422804014327) * exp(N(-0.5) * b * b)))) \
  X(gelu_tanh, (a * LACUNA_GELU_GATE(a)))                                                    \
  X(gelu_tanh_backward,                                                                      \
    a* pick(b* b > N(400), pick(b > N(0), N(1), N(0)),                                       \
            LACUNA_GELU_GATE(b) *                                                            \
                (N(1) + (N(1) - LACUNA_GELU_GATE(b)) * b * (N(1.5957691216057308) + N(0.21406444881780073) * b * b))))

// GELU's tanh form is x times this sigmoid of sqrt(8 / pi) (x + 0.044715 x^3). It is flat beyond 20, where x^3 could
// overflow.
#define LACUNA_GELU_GATE(x) logistic((x) * (N(1.5957691216057308) + N(0.07135481627260025) * (x) * (x)))

namespace lacuna::detail {

#define LACUNA_ENUMERATOR(name, expression) name,
enum class Formula { LACUNA_EXACT_FORMULAS(LACUNA_ENUMERATOR) LACUNA_REAL_FORMULAS(LACUNA_ENUMERATOR) };
#undef LACUNA_ENUMERATOR

constexpr bool needs_real_numbers(Formula formula) { return formula >= Formula::divide; }

struct FormulaKernels {
  /// Computes in compute_dtype(dtype).
  void (*evaluate)(Formula formula, const MapLayout& layout, DType dtype);

  static const FormulaKernels cpu, cuda;
};

}  // namespace lacuna::detail
