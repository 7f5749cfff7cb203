#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

using Unary = std::function<Tensor(const Tensor&)>;
using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;

OpCase unary(const std::string& name, const Unary& op, double (*formula)(double), double low = -3, double high = 3) {
  return {name,
          {{{3, 5, 7}, low, high}},
          [op](const Tensors& x) { return op(x[0]); },
          [formula](const Arrays& x) { return Array(x[0].shape, [&](const Index& i) { return formula(x[0](i)); }); }};
}

OpCase binary(const std::string& name, const Binary& op, double (*formula)(double, double),
              const Input& a = {{3, 1, 8}}, const Input& b = {{4, 8}}) {
  return {name,
          {a, b},
          [op](const Tensors& x) { return op(x[0], x[1]); },
          [formula](const Arrays& x) {
            return Array(common_shape(x), [&](const Index& i) { return formula(x[0](i), x[1](i)); });
          }};
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double product(double a, double b) { return a * b; }

std::vector<OpCase> functions() {
  return {
      unary("abs", lacuna::abs, [](double x) { return std::abs(x); }),
      unary("sign", sign, [](double x) { return std::copysign(1, x); }),
      unary("exp", lacuna::exp, [](double x) { return std::exp(x); }),
      unary("expm1", lacuna::expm1, [](double x) { return std::expm1(x); }),
      unary(
          "log", lacuna::log, [](double x) { return std::log(x); }, 0.1),
      unary(
          "log1p", lacuna::log1p, [](double x) { return std::log1p(x); }, -0.5),
      unary(
          "sqrt", lacuna::sqrt, [](double x) { return std::sqrt(x); }, 0.1),
      unary(
          "rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); }, 0.1),
      unary("sin", lacuna::sin, [](double x) { return std::sin(x); }),
      unary("cos", lacuna::cos, [](double x) { return std::cos(x); }),
      unary("erf", lacuna::erf, [](double x) { return std::erf(x); }),
      unary(
          "square", [](auto& x) { return pow(x, 2); }, [](double x) { return x * x; }),
      unary(
          "cube", [](auto& x) { return pow(x, 3); }, [](double x) { return x * x * x; }),
      unary(
          "pow_zero", [](auto& x) { return pow(x, 0); }, [](double /*x*/) { return 1.0; }),
      binary(
          "pow", [](auto& a, auto& b) { return pow(a, b); }, [](double a, double b) { return std::pow(a, b); },
          {{3, 1, 8}, 0.5, 2}),
      unary("relu", relu, [](double x) { return std::max(x, 0.0); }),
      unary(
          "leaky_relu", [](auto& x) { return leaky_relu(x, 0.2); }, [](double x) { return std::max(x, 0.2 * x); }),
      unary(
          "elu", [](auto& x) { return elu(x, 0.5); }, [](double x) { return x > 0 ? x : 0.5 * std::expm1(x); }),
      unary("sigmoid", sigmoid, logistic),
      unary("tanh", lacuna::tanh, [](double x) { return std::tanh(x); }),
      unary("silu", silu, [](double x) { return x * logistic(x); }),
      unary("softplus", softplus, [](double x) { return std::log(1 + std::exp(x)); }),
      unary(
          "gelu", gelu, [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }, -6, 6),
      unary("gelu_tanh", gelu_tanh,
            [](double x) {
              return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
            }),
  };
}

std::vector<OpCase> arithmetic() {
  return {
      binary("add", std::plus(), [](double a, double b) { return a + b; }),
      binary("sub", std::minus(), [](double a, double b) { return a - b; }),
      binary("mul", std::multiplies(), product),
      binary("mul_same_shape", std::multiplies(), product, {{40003}}, {{40003}}),
      binary("mul_scalar_tensor", std::multiplies(), product, {{}}, {{2, 17}}),
      binary("mul_empty", std::multiplies(), product, {{0, 3}}, {{3}}),
      binary("div", std::divides(), [](double a, double b) { return a / b; }, {{3, 1, 8}}, {{4, 8}, 0.5, 2}),
      unary("neg", std::negate(), [](double x) { return -x; }),
      unary(
          "numbers_on_the_right", [](auto& x) { return ((x + 1) * 3 - 2) / 4; },
          [](double x) { return ((x + 1) * 3 - 2) / 4; }),
      unary(
          "numbers_on_the_left", [](auto& x) { return 2 - 3 * (1 / (5 + x)); },
          [](double x) { return 2 - 3 / (5 + x); }),
      binary("maximum", maximum, [](double a, double b) { return std::max(a, b); }),
      binary("minimum", minimum, [](double a, double b) { return std::min(a, b); }),
      unary(
          "clamp", [](auto& x) { return clamp(x, -1, 0.5); }, [](double x) { return std::clamp(x, -1.0, 0.5); }),
      binary(
          "where", [](auto& a, auto& b) { return where((a > b) | (b <= -1), a, b); },
          [](double a, double b) { return a > b || b <= -1 ? a : b; }),
      unary(
          "masked_fill", [](auto& x) { return masked_fill(x, ~(x < 1) & (x >= 0), 4); },
          [](double x) { return x >= 1 ? 4 : x; }),
      binary(
          "in_place",
          [](auto& a, auto& b) {
            const Tensor x = clone(a);
            return (((((x *= b) += b) -= 1) /= b) *= x);
          },
          [](double a, double b) { return std::pow((a * b + b - 1) / b, 2); }, {{3, 8}}, {{8}, 1, 2}),
      binary("copy_", [](auto& a, auto& b) { return copy_(a * 2, b) * a; }, product, {{3, 8}}, {{8}}),
  };
}

std::vector<OpCase> losses() {
  constexpr LossOptions kEach{.reduction = Reduction::none};
  const Input probabilities{{4, 9}, 0.05, 0.95};
  return {
      binary(
          "mse_each", [=](auto& a, auto& b) { return mse_loss(a, b, kEach); },
          [](double a, double b) { return (a - b) * (a - b); }, {{4, 9}}, {{4, 9}}),
      binary(
          "bce", [=](auto& p, auto& y) { return binary_cross_entropy(p, y, kEach); },
          [](double p, double y) { return -y * std::log(p) - (1 - y) * std::log(1 - p); }, probabilities,
          probabilities),
      binary(
          "bce_with_logits", [=](auto& x, auto& y) { return binary_cross_entropy_with_logits(x, y, kEach); },
          [](double x, double y) { return -y * std::log(logistic(x)) - (1 - y) * std::log(1 - logistic(x)); }, {{4, 9}},
          probabilities),
      {"mse_mean",
       {{{4, 9}}, {{4, 9}}},
       [](const Tensors& x) { return mse_loss(x[0], x[1]); },
       [](const Arrays& x) {
         const Array squares(x[0].shape, [&](const Index& i) { return std::pow(x[0](i) - x[1](i), 2); });
         return Array({}, std::vector{total(squares.values) / 36});
       }},
  };
}

const bool kRegistered = register_cases("Functions", functions) && register_cases("Arithmetic", arithmetic) &&
                         register_cases("Losses", losses);

}  // namespace
}  // namespace lacuna::test
