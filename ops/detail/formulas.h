#pragma once

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/map_layout.h"
#include "lacuna/tensor/detail/portable.h"

// Every elementwise kernel, as one line that both back ends compile. a, b and c are the inputs and N(x) is a constant.
// pick(test, x, y) selects, and floored(x, y) divides and rounds down; the other functions are the usual ones, bell(x)
// is exp(-x^2 / 2), normal_cdf is the standard normal's, and logistic is a sigmoid that may be wrong by as much as
// rounding its argument would make it. Avoid != where a NaN may come: on vectors it is false for them. In a formula
// named _backward, a is the output's gradient and b what the op saved.

// These also serve whole numbers and booleans.
#define LACUNA_EXACT_FORMULAS(X)                                \
  X(add, a + b)                                                 \
  X(subtract, a - b)                                            \
  X(multiply, (a * b))                                          \
  X(floor_divide, floored(a, b))                                \
  X(remainder, a - floored(a, b) * b)                           \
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
  X(not_a_number, pick(a == a, N(0), N(1)))                     \
  X(finite, pick(a* N(0) == N(0), N(1), N(0)))                  \
  X(less, pick(a < b, N(1), N(0)))                              \
  X(less_or_equal, pick(a <= b, N(1), N(0)))                    \
  X(both, pick(a != N(0), pick(b != N(0), N(1), N(0)), N(0)))   \
  X(either, pick(a != N(0), N(1), pick(b != N(0), N(1), N(0)))) \
  X(where, pick(a != N(0), b, c))

#define LACUNA_REAL_FORMULAS(X)                                                                   \
  X(divide, a / b)                                                                                \
  X(divide_backward, (N(-1) * LACUNA_TIMES_OVER(a, b / c, c)))                                    \
  X(times_over, LACUNA_TIMES_OVER(a, b, c))                                                       \
  X(abs_backward, (a * pick(b > N(0), N(1), pick(b < N(0), N(-1), b))))                           \
  X(floor, floor(a))                                                                              \
  X(round, rint(a))                                                                               \
  X(exp, exp(a))                                                                                  \
  X(expm1, expm1(a))                                                                              \
  X(expm1_backward, (a * exp(b)))                                                                 \
  X(log, log(a))                                                                                  \
  X(log1p, log1p(a))                                                                              \
  X(log1p_backward, a / (N(1) + b))                                                               \
  X(sqrt, sqrt(a))                                                                                \
  X(sqrt_backward, a / (N(2) * b))                                                                \
  X(rsqrt, N(1) / sqrt(a))                                                                        \
  X(rsqrt_backward, (N(-0.5) * a * b * b * b))                                                    \
  X(pow, pow(a, b))                                                                               \
  X(cube, (a * a * a))                                                                            \
  X(square_backward, (a * b * N(2)))                                                              \
  X(sin, sin(a))                                                                                  \
  X(sin_backward, (a * cos(b)))                                                                   \
  X(cos, cos(a))                                                                                  \
  X(cos_backward, (N(-1) * a * sin(b)))                                                           \
  X(erf, erf(a))                                                                                  \
  X(erf_backward, (a * (N(1.1283791670955126) * exp(N(-1) * b * b))))                             \
  X(tanh, tanh(a))                                                                                \
  X(tanh_backward, (a * (N(1) - b * b)))                                                          \
  X(sigmoid, N(1) / (N(1) + exp(N(0) - a)))                                                       \
  X(sigmoid_backward, (a * b * (N(1) - b)))                                                       \
  X(softplus, pick(a > N(0), a, N(0)) + LACUNA_SOFT_CORNER(a))                                    \
  X(softplus_backward, (a * logistic(b)))                                                         \
  X(logistic_loss, LACUNA_WEIGH(LACUNA_STEP(a) - b, a) + LACUNA_SOFT_CORNER(a))                   \
  X(log_loss, ((b - N(1)) * LACUNA_LIMITED(log1p(N(0) - a)) - b * LACUNA_LIMITED(log(a))))        \
  X(log_loss_backward, (a * (N(1) - c) / LACUNA_NOT_ZERO(N(1) - b) - a * c / LACUNA_NOT_ZERO(b))) \
  X(can_be_drawn, (sqrt(pick(a > N(0), N(1), a)) + a * N(0)))                                     \
  X(leaky_relu, pick(a < N(0), LACUNA_WEIGH(b, a), a))                                            \
  X(leaky_relu_backward, pick(b > N(0), a, (a * c)))                                              \
  X(elu, pick(a > N(0), a, (b * expm1(a))))                                                       \
  X(elu_backward, pick(b > N(0), a, (a * (c * exp(b)))))                                          \
  X(silu, LACUNA_WEIGH(logistic(a), a))                                                           \
  X(silu_backward, (a * LACUNA_GATED_SLOPE(b, logistic(b) * (N(1) + b * (N(1) - logistic(b))))))  \
  X(gelu, LACUNA_WEIGH(normal_cdf(a), a))                                                         \
  X(gelu_backward, (a * (normal_cdf(b) + N(0.3989422804014327) * LACUNA_WEIGH(bell(b), b))))      \
  X(gelu_tanh, LACUNA_WEIGH(LACUNA_GELU_GATE(a), a))                                              \
  X(gelu_tanh_backward,                                                                           \
    (a * LACUNA_GATED_SLOPE(                                                                      \
             b, LACUNA_GELU_GATE(b) * (N(1) + (N(1) - LACUNA_GELU_GATE(b)) * b *                  \
                                                  (N(1.5957691216057308) + N(0.21406444881780073) * b * b)))))

#define LACUNA_STEP(x) pick((x) > N(0), N(1), N(0))
// What keeps binary cross-entropy and its gradient finite. Both numbers are PyTorch's.
#define LACUNA_LIMITED(logarithm) pick((logarithm) < N(-100), N(-100), logarithm)
#define LACUNA_NOT_ZERO(x) pick((x) == N(0), N(1e-12), x)
// log(1 + exp(-|x|)).
#define LACUNA_SOFT_CORNER(x) log1p(exp(pick((x) > N(0), N(0) - (x), x)))
// A product that is 0 for a weight of 0, even if x is infinite.
#define LACUNA_WEIGH(weight, x) ((weight) * pick((weight) == N(0), N(0), x))
// x y / z, in the order that overflows or underflows only if the result does.
#define LACUNA_TIMES_OVER(x, y, z) \
  pick(((x) * (x) - N(1)) * ((z) * (z) - N(1)) > N(0), LACUNA_WEIGH(y, (x) / (z)), (x) * (y) / (z))
// The slope of x times a gate is a step beyond 1000, where its formula could give 0 * inf.
#define LACUNA_GATED_SLOPE(x, slope) pick((x) * (x) > N(1e6), LACUNA_STEP(x), slope)
// GELU's tanh form is x times this sigmoid of sqrt(8 / pi) (x + 0.044715 x^3).
#define LACUNA_GELU_GATE(x) logistic((x) * (N(1.5957691216057308) + N(0.07135481627260025) * (x) * (x)))

// For whole numbers, and defined for them all, since a vector's spare lanes may hold anything.
#define LACUNA_FLOORED(x, y) \
  ((y) == 0 || (y) == -1 ? (x) * (y) : (x) / (y) - ((x) / (y) * (y) != (x) && ((x) < 0) != ((y) < 0)))

// What CUDA lacks of those functions. It is a macro so that fused kernels can have it as text.
#define LACUNA_GPU_FUNCTIONS                                                           \
  template <class T>                                                                   \
  __device__ T pick(bool test, T yes, T no) {                                          \
    return test ? yes : no;                                                            \
  }                                                                                    \
  template <class T>                                                                   \
  __device__ T floored(T x, T y) {                                                     \
    return LACUNA_FLOORED(x, y);                                                       \
  }                                                                                    \
  template <class T>                                                                   \
  __device__ T bell(T x) {                                                             \
    return exp(T{-0.5} * x * x);                                                       \
  }                                                                                    \
  __device__ float normal_cdf(float x) { return 0.5F + 0.5F * erff(x * 0.70710678F); } \
  __device__ double normal_cdf(double x) { return normcdf(x); }                        \
  __device__ float logistic(float x) {                                                 \
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504F));               \
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));                          \
    return x;                                                                          \
  }                                                                                    \
  __device__ double logistic(double x) { return 1 / (1 + exp(-x)); }

namespace lacuna::detail {

#define LACUNA_ENUMERATOR(name, expression) name,
enum class Formula { LACUNA_EXACT_FORMULAS(LACUNA_ENUMERATOR) LACUNA_REAL_FORMULAS(LACUNA_ENUMERATOR) };
#undef LACUNA_ENUMERATOR

constexpr bool needs_real_numbers(Formula formula) { return formula >= Formula::divide; }

/// Whether it is the and, the or or the equality of booleans, which kernels take as bytes.
constexpr bool is_logic(Formula formula, DType dtype) {
  return dtype == DType::boolean &&
         (formula == Formula::both || formula == Formula::either || formula == Formula::equal);
}

/// That, for a word whose bytes are each a boolean.
template <class Word>
LACUNA_HOST_DEVICE Word logic_of(Formula formula, Word a, Word b) {
  constexpr auto kAllTrue = static_cast<Word>(0x0101010101010101);
  return formula == Formula::both ? a & b : formula == Formula::either ? a | b : a ^ b ^ kAllTrue;
}

/// A cpu::BlockFunction that is to be cast back to its type.
using AnyBlockFunction = void (*)();

/// A formula's, for the compute type of a dtype, on the best instruction set.
AnyBlockFunction formula_block(Formula formula, DType dtype);

struct FormulaKernels {
  /// Computes in compute_dtype(dtype).
  void (*evaluate)(Formula formula, const MapLayout& layout, DType dtype);

  static const FormulaKernels cpu, cuda;
};

}  // namespace lacuna::detail
