// Every dense op, and the sparse products, on zeros, infinities, NaN and the largest and smallest numbers of each
// dtype. References are in long double, whose range makes the plain formula safe even for float64's extremes.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(SpecialValues);

using Real = long double;
using Line = std::vector<Real>;

struct Format {
  DType dtype;
  double least, least_normal, largest, tolerance;
};

constexpr std::array kFormats{Format{DType::f64, 0x1p-1074, 0x1p-1022, 0x1.fffffffffffffp1023, 1e-12},
                              Format{DType::f32, 0x1p-149, 0x1p-126, 0x1.fffffep127, 1e-5},
                              Format{DType::f16, 0x1p-24, 0x1p-14, 65504, 2e-3},
                              Format{DType::bf16, 0x1p-133, 0x1p-126, 0x1.fep127, 1.6e-2}};

std::vector<double> special_values(const Format& format) {
  // The squares of these two just overflow and underflow.
  const double large = std::ldexp(1.5, std::ilogb(format.largest) / 2 + 1), small = std::sqrt(format.least_normal) / 64;
  std::vector<double> all{kNaN};
  for (const double size :
       {0.0, format.least, format.least_normal, small, 0.5, 1.0, 3.0, 100.0, large, format.largest, kInf})
    all.insert(all.end(), {size, -size});
  return all;
}

/// Every pair of special values.
std::array<std::vector<double>, 2> special_pairs(const Format& format) {
  std::array<std::vector<double>, 2> pairs;
  for (const double a : special_values(format)) {
    for (const double b : special_values(format)) {
      pairs[0].push_back(a);
      pairs[1].push_back(b);
    }
  }
  return pairs;
}

bool fits(Real x, const Format& format) { return std::abs(x) <= format.largest; }

/// The error may be a share of the result's size, or of `scale` where the result is a difference of terms that large.
bool agrees(double actual, Real expected, const Format& format, Real scale = 0) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(actual)) return (actual > 0 ? expected : -expected) * (1 + format.tolerance) > format.largest;
  // Exponentials give 0 a little before they become subnormal.
  const Real floor = format.dtype == DType::f16 ? format.least : 4 * format.least_normal;
  return std::isfinite(expected) &&
         std::abs(actual - expected) <= format.tolerance * std::max(std::abs(expected), scale) + floor;
}

// Ops on single elements.

/// NaN stands for a slope that does not exist, which is not checked.
struct Point {
  Real value, slope, other_slope = kNaN;
};

struct ElementCase {
  const char* name;
  Tensor (*op)(const Tensor& a, const Tensor& b);
  Point (*reference)(Real a, Real b);
  /// Whether the slope is 1 less something where it is near 0.
  bool saturates = false;
};

#define ELEMENT_CASE(call, ...)                                                  \
  #call, [](const Tensor& a, [[maybe_unused]] const Tensor& b) { return call; }, \
      []([[maybe_unused]] Real a, [[maybe_unused]] Real b) { return Point __VA_ARGS__; }

Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }
Real soft(Real x) { return x > 1000 ? x : std::log1p(std::exp(x)); }
Real step(bool is_up) { return is_up ? 1 : 0; }
/// The limit of a product whose weight goes to 0 faster than x grows.
Real weighed(Real weight, Real x) { return weight == 0 ? 0 : weight * x; }
Real unless_nan(Real x, Real slope) { return std::isnan(x) ? x : slope; }

Point gated(Real x, Real gate, Real gate_slope) { return {weighed(gate, x), gate + weighed(gate_slope, x)}; }

Point tanh_gated(Real x) {
  const Real scale = std::sqrt(8 / std::numbers::pi_v<Real>), u = scale * (x + 0.044715L * x * x * x);
  return gated(x, logistic(u), weighed(logistic(u) * logistic(-u), scale * (1 + 3 * 0.044715L * x * x)));
}

Point larger(Real a, Real b) {
  if (std::isnan(a) || std::isnan(b)) return {kNaN, kNaN};
  return {std::max(a, b), a == b ? 0.5 : step(a > b), a == b ? 0.5 : step(b > a)};
}

Point power(Real a, Real b) {
  const Real y = std::pow(a, b);
  // Only these have slopes that do not rest on a convention.
  if (!(a > 0) || !std::isfinite(a) || !std::isfinite(b)) return {y, kNaN};
  // A vanishing power of a subnormal number is left out: a^(b - 1) overflows before b can scale it.
  return {y, b != 0 && std::abs(b) < 1e-20 && a < 1e-39 ? kNaN : b * y / a, y * std::log(a)};
}

Tensor as_matrices(const Tensor& x) { return reshape(x, {-1, 1, 1}); }
Tensor as_channels(const Tensor& x) { return reshape(x, {1, -1, 1, 1}); }
Tensor in_order(const Tensor& x) { return arange(x.numel(), {DType::i64, x.device()}); }
Pattern diagonal(const Tensor& x) {
  return to(Pattern::from_coo(in_order(x), in_order(x), {x.numel(), x.numel()}), x.device());
}
Tensor as_number(const Tensor& test, const Tensor& like) { return to(test, like.dtype()); }

constexpr LossOptions kEach{.reduction = Reduction::none};
constexpr KLDivOptions kEachTerm{.reduction = Reduction::none};
constexpr Real kRootPi = 1 / std::numbers::inv_sqrtpi_v<Real>, kRootTwo = std::numbers::sqrt2_v<Real>;

std::vector<ElementCase> unary_cases() {
  return {
      {ELEMENT_CASE(-a, {-a, -1})},
      {ELEMENT_CASE(a + 2, {a + 2, 1})},
      {ELEMENT_CASE(2 - a, {2 - a, -1})},
      {ELEMENT_CASE(a * 0x1p-20, {a * 0x1p-20, 0x1p-20})},
      {ELEMENT_CASE(a * 0x1p140, {a * 0x1p140, 0x1p140})},
      {ELEMENT_CASE(a / 0x1p140, {a / 0x1p140, 0x1p-140})},
      {ELEMENT_CASE(1 / a, {1 / a, -1 / (a * a)})},
      {ELEMENT_CASE(abs(a), {std::abs(a), unless_nan(a, step(a > 0) - step(a < 0))})},
      {ELEMENT_CASE(sign(a), {unless_nan(a, step(a > 0) - step(a < 0)), 0})},
      {ELEMENT_CASE(floor(a), {std::floor(a), 0})},
      {ELEMENT_CASE(round(a), {std::nearbyint(a), 0})},
      {ELEMENT_CASE(as_number(bincount(flatten(nonzero(a)), {.minlength = a.numel()}), a), {step(a != 0), kNaN})},
      {ELEMENT_CASE(kl_div(a, ones_like(a), kEachTerm), {-a, -1})},
      {ELEMENT_CASE(exp(a), {std::exp(a), std::exp(a)})},
      {ELEMENT_CASE(expm1(a), {std::expm1(a), std::exp(a)})},
      {ELEMENT_CASE(log(a), {std::log(a), 1 / a})},
      {ELEMENT_CASE(log1p(a), {std::log1p(a), 1 / (1 + a)})},
      {ELEMENT_CASE(sqrt(a), {std::sqrt(a), 0.5 / std::sqrt(a)})},
      {ELEMENT_CASE(rsqrt(a), {1 / std::sqrt(a), -0.5 / std::sqrt(a) / a})},
      {ELEMENT_CASE(sin(a), {std::sin(a), std::cos(a)})},
      {ELEMENT_CASE(cos(a), {std::cos(a), -std::sin(a)})},
      {ELEMENT_CASE(erf(a), {std::erf(a), 2 / kRootPi * std::exp(-a * a)})},
      {ELEMENT_CASE(pow(a, 0), {1, 0})},
      {ELEMENT_CASE(pow(a, 2), {a * a, 2 * a})},
      {ELEMENT_CASE(pow(a, 3), {a * a * a, 3 * a * a})},
      {ELEMENT_CASE(pow(a, -1), {1 / a, -1 / (a * a)})},
      {ELEMENT_CASE(relu(a), {unless_nan(a, a > 0 ? a : 0), step(a > 0)})},
      {ELEMENT_CASE(leaky_relu(a, 0.25), {a > 0 ? a : a / 4, a > 0 ? 1 : 0.25})},
      {ELEMENT_CASE(leaky_relu(a, 0), {unless_nan(a, a > 0 ? a : 0), step(a > 0)})},
      {ELEMENT_CASE(elu(a, 2), {a > 0 ? a : 2 * std::expm1(a), a > 0 ? 1 : 2 * std::exp(a)})},
      {ELEMENT_CASE(sigmoid(a), {logistic(a), logistic(a) * logistic(-a)}), true},
      {ELEMENT_CASE(tanh(a), {std::tanh(a), 1 / std::pow(std::cosh(a), 2)}), true},
      {ELEMENT_CASE(softplus(a), {soft(a), logistic(a)})},
      {ELEMENT_CASE(silu(a), (gated(a, logistic(a), logistic(a) * logistic(-a)))), true},
      {ELEMENT_CASE(gelu(a), (gated(a, std::erfc(-a / kRootTwo) / 2, std::exp(-a * a / 2) / kRootTwo / kRootPi))),
       true},
      {ELEMENT_CASE(gelu_tanh(a), (tanh_gated(a))), true},
      {ELEMENT_CASE(clamp(a, -1, 3), {unless_nan(a, std::clamp<Real>(a, -1, 3)), step(a >= -1 && a <= 3)})},
      {ELEMENT_CASE(masked_fill(a, ~isfinite(a), 7), {std::isfinite(a) ? a : 7, step(std::isfinite(a))})},
      {ELEMENT_CASE(as_number(isnan(a), a), {step(std::isnan(a)), kNaN})},
      {ELEMENT_CASE(as_number(a < 1e-60, a), {step(a < 1e-60), kNaN})},
      {ELEMENT_CASE(as_number(a > 1e60, a), {step(a > 1e60), kNaN})},
      {ELEMENT_CASE(binary_cross_entropy_with_logits(a, zeros_like(a), kEach), {soft(a), logistic(a)})},
      {ELEMENT_CASE(binary_cross_entropy_with_logits(a, ones_like(a), kEach), {soft(-a), -logistic(-a)})},
      {ELEMENT_CASE(
          binary_cross_entropy(clamp(a, 0, 1), ones_like(a), kEach),
          {unless_nan(a, a <= 0 ? 100 : std::clamp<Real>(-std::log(a), 0, 100)), a > 0 && a < 1 ? -1 / a : kNaN})},
  };
}

std::vector<ElementCase> binary_cases() {
  return {
      {ELEMENT_CASE(a + b, {a + b, 1, 1})},
      {ELEMENT_CASE(a - b, {a - b, 1, -1})},
      {ELEMENT_CASE(a * b, {a * b, b, a})},
      {ELEMENT_CASE(a / b, {a / b, 1 / b, -a / b / b})},
      {ELEMENT_CASE(clone(a) *= b, {a * b, b, a})},
      {ELEMENT_CASE(copy_(fill_(clone(a), 1), b), {b, 0, 1})},
      {ELEMENT_CASE(pow(a, b), (power(a, b)))},
      {ELEMENT_CASE(maximum(a, b), (larger(a, b)))},
      {ELEMENT_CASE(-minimum(-a, -b), (larger(a, b)))},
      {ELEMENT_CASE(where(a < b, a, b), {a < b ? a : b, step(a < b), step(!(a < b))})},
      {ELEMENT_CASE(as_number(eq(a, b), a), {step(a == b), kNaN})},
      {ELEMENT_CASE(as_number(ne(a, b), a), {step(a != b), kNaN})},
      {ELEMENT_CASE(as_number(a <= b, a), {step(a <= b), kNaN})},
      {ELEMENT_CASE(mse_loss(a, b, kEach), {(a - b) * (a - b), 2 * (a - b), 2 * (b - a)})},
      {ELEMENT_CASE(matmul(as_matrices(a), as_matrices(b)), {a * b, b, a})},
      {ELEMENT_CASE(conv2d(as_channels(a), unsqueeze(as_matrices(b), 1), {}, {.groups = a.numel()}), {a * b, b, a})},
      {ELEMENT_CASE(conv1d(reshape(a, {1, -1, 1}), as_matrices(b), {}, {.groups = a.numel()}), {a * b, b, a})},
      {ELEMENT_CASE(spmm(CsrTensor(diagonal(a), a), unsqueeze(b, 1)), {a * b, b, a})},
      {ELEMENT_CASE(sddmm(unsqueeze(a, 1), unsqueeze(b, 1), diagonal(a)).values(), {a * b, b, a})},
      {ELEMENT_CASE(scatter_add(a, 0, in_order(a), b), {a + b, 1, 1})},
      {ELEMENT_CASE(scatter(a, 0, in_order(a), b), {b, 0, 1})},
      {ELEMENT_CASE(scatter_reduce(a, 0, in_order(a), b, Aggregation::max), (larger(a, b)))},
      {ELEMENT_CASE(cumsum(stack({a, b}), 0)[1], {a + b, 1, 1})},
      {ELEMENT_CASE(einsum("i,i->i", {a, b}), {a * b, b, a})},
      {ELEMENT_CASE(index_add(a, 0, in_order(a), b), {a + b, 1, 1})},
      {ELEMENT_CASE(scaled_index_add(a, in_order(a), b, {.alpha = -1}), {a - b, 1, -1})},
      {ELEMENT_CASE(scaled_index_add_(clone(a), in_order(a), b), {a + b, 1, 1})},
  };
}

void check_elements(const ElementCase& each, const Format& format, const std::array<std::vector<double>, 2>& values,
                    Device device) {
  SCOPED_TRACE(printed(each.name, " in ", format.dtype));
  Tensors inputs;
  for (const auto& side : values) inputs.push_back(to(tensor(side), {format.dtype, device}).requires_grad(true));
  const Tensor out = each.op(inputs[0], inputs[1]);
  std::vector<Point> expected;
  const auto at = [&](std::size_t i) { return printed(" at ", values[0][i], ", ", values[1][i]); };
  for (const double actual : out.to_vector<double>()) {
    const std::size_t i = expected.size();
    expected.push_back(each.reference(values[0][i], values[1][i]));
    const Real scale = each.saturates && std::abs(values[0][i]) == 3 ? 1 : 0;
    EXPECT_TRUE(agrees(actual, expected[i].value, format, scale)) << actual << ", not " << expected[i].value << at(i);
  }
  if (!out.requires_grad()) return;

  // The small seed brings slopes that overflow back into range.
  for (const auto& [seed, is_recorded] : {std::pair{1.0, false}, {0x1p-10, false}, {0x1p-10, true}}) {
    const bool is_binary =
        std::ranges::any_of(expected, [](const Point& point) { return !std::isnan(point.other_slope); });
    const Tensors gradients = grad(out, is_binary ? inputs : Tensors{inputs[0]},
                                   {.seed = full_like(out, seed), .retain_graph = true, .create_graph = is_recorded});
    for (std::size_t side = 0; side < gradients.size(); ++side) {
      const std::vector<double> actual = gradients[side].to_vector<double>();
      for (std::size_t i = 0; i < actual.size(); ++i) {
        const Real slope = side == 0 ? expected[i].slope : expected[i].other_slope, size = std::abs(expected[i].value);
        // Rules may read the result, so a result that has left the dtype's range takes its slope along.
        if (std::isnan(slope) || !fits(size, format) || (size > 0 && size < format.least_normal)) continue;
        EXPECT_TRUE(agrees(actual[i], seed * slope, format, each.saturates ? seed : 0))
            << "gradient " << side << " is " << actual[i] << ", not " << seed * slope << at(i) << ", seed " << seed
            << (is_recorded ? ", recorded" : "");
      }
    }
  }
}

TEST_P(SpecialValues, InOpsOfOneElement) {
  for (const Format& format : kFormats) {
    for (const ElementCase& each : unary_cases())
      check_elements(each, format, {special_values(format), special_values(format)}, device());
  }
}

TEST_P(SpecialValues, InOpsOfTwoElements) {
  for (const Format& format : kFormats) {
    for (const ElementCase& each : binary_cases()) check_elements(each, format, special_pairs(format), device());
  }
}

// Ops on rows. Each row has one special value in its first few places and another, or the same, in the rest.

constexpr int64_t kWidth = 24, kFirst = 6;

/// What the references are written in.
struct Row {
  Real a, b;

  bool has_nan() const { return std::isnan(a) || std::isnan(b); }
  bool has_infinity() const { return std::isinf(a) || std::isinf(b); }
  Real mean() const { return a == b ? a : (a + 3 * b) / 4; }
  Real variance() const { return (a - b) * (a - b) * 3 / 16 + 0 * mean(); }
  Real length() const { return std::sqrt(kFirst * a * a + (kWidth - kFirst) * b * b); }
  Real top() const { return has_nan() ? kNaN : std::max(a, b); }
  Real shift() const { return top() == -kInf ? 0 : top(); }
  Real log_total() const {
    return std::log(kFirst * std::exp(a - shift()) + (kWidth - kFirst) * std::exp(b - shift()));
  }
  Real log_share(Real x) const { return top() == -kInf ? -kInf : x - shift() - log_total(); }
  /// The first place that holds a NaN, or else the larger value.
  Real place_of_top() const { return std::isnan(a) || a >= b ? 0 : kFirst; }
};

struct RowCase {
  const char* name;
  Tensor (*op)(const Tensor& x);
  /// The result for a row, or for its element x.
  Real (*reference)(const Row& row, Real x);
};

#define ROW_CASE(call, ...)                                                                          \
  RowCase {                                                                                          \
    #call, [](const Tensor& x) { return call; },                                                     \
        []([[maybe_unused]] const Row& row, [[maybe_unused]] Real x) -> Real { return __VA_ARGS__; } \
  }

Tensor first_class(const Tensor& x) { return zeros({x.size(0)}, {DType::i64, x.device()}); }
Tensor both_values(const Tensor& x) { return slice(x, 1, kFirst - 1, kFirst + 1); }
CsrTensor as_sparse(const Tensor& x) { return {to(patterns::full(x.size(0), kWidth), x.device()), flatten(x)}; }

/// The logits are x itself, unless a weight of 0 meets an infinity.
Tensor through_output_layer(const Tensor& x) {
  const Tensor identity = to(one_hot(arange(kWidth), kWidth), x.options());
  return to(linear_cross_entropy(x, identity, first_class(x), {.reduction = Reduction::none}), x.dtype());
}
Tensor through_unique(const Tensor& x) {
  const Unique found = unique(x);
  return index_select(found.values, 0, flatten(found.inverse));
}

std::vector<RowCase> row_cases() {
  return {
      ROW_CASE(sum(both_values(x), 1), row.a + row.b),
      ROW_CASE(mean(x, 1), row.mean()),
      ROW_CASE(mean(contiguous(transpose(x, 0, 1)), 0), row.mean()),
      ROW_CASE(var(x, 1), row.variance() * kWidth / (kWidth - 1)),
      ROW_CASE(logsumexp(x, 1), std::isinf(row.top()) ? row.top() : row.top() + row.log_total()),
      ROW_CASE(amax(x, 1), row.top()),
      ROW_CASE(-amin(-x, 1), row.top()),
      ROW_CASE(topk(x, 1).values, row.top()),
      ROW_CASE(select(sort(x, {.descending = true}).values, 1, 0), row.top()),
      ROW_CASE(select(argsort(x, {.descending = true}), 1, 0), row.place_of_top()),
      ROW_CASE(max_pool2d(reshape(slice(x, 1, kFirst - 1, kFirst + 3), {-1, 1, 2, 2}), 2), row.top()),
      ROW_CASE(through_unique(x), x),
      ROW_CASE(argmax(x, 1), row.place_of_top()),
      ROW_CASE(argmin(-x, 1), row.place_of_top()),
      ROW_CASE(all(x, 1), step(row.a != 0 && row.b != 0)),
      ROW_CASE(any(x, 1), step(row.a != 0 || row.b != 0)),
      ROW_CASE(softmax(x), std::exp(row.log_share(x))),
      ROW_CASE(transpose(softmax(contiguous(transpose(x, 0, 1)), 0), 0, 1), std::exp(row.log_share(x))),
      ROW_CASE(softmax(as_sparse(x)).values(), std::exp(row.log_share(x))),
      ROW_CASE(log_softmax(x), row.log_share(x)),
      ROW_CASE(to(cross_entropy(x, first_class(x), {.reduction = Reduction::none}), x.dtype()), -row.log_share(row.a)),
      ROW_CASE(through_output_layer(x), row.has_infinity() ? kNaN : -row.log_share(row.a)),
      ROW_CASE(layer_norm(x), (x - row.mean()) / std::sqrt(row.variance() + 1e-5)),
      ROW_CASE(rms_norm(x), x / std::sqrt((row.a * row.a + 3 * row.b * row.b) / 4 + 1e-5)),
      ROW_CASE(normalize(x), row.has_nan() ? kNaN : x / std::max(row.length(), Real{1e-12})),
      ROW_CASE(cdist(x, ones({1, kWidth}, x.options())), Row{row.a - 1, row.b - 1}.length()),
      ROW_CASE(linear(x, full({1, kWidth}, 1.0 / 32, x.options())), row.mean() * kWidth / 32),
      ROW_CASE(avg_pool2d(reshape(slice(x, 1, kFirst - 1, kFirst + 3), {-1, 1, 2, 2}), 2), row.mean()),
  };
}

/// Gradients are compared with those of the same op in float64 on the CPU.
void check_rows(const RowCase& each, const Format& format, Device device) {
  SCOPED_TRACE(printed(each.name, " in ", format.dtype));
  const auto [firsts, rests] = special_pairs(format);
  std::vector<double> values;
  for (std::size_t row = 0; row < firsts.size(); ++row) {
    values.insert(values.end(), kFirst, firsts[row]);
    values.insert(values.end(), kWidth - kFirst, rests[row]);
  }
  const Tensor exact = tensor(values, {firsts.size(), kWidth}).requires_grad(true);
  const Tensor x = clone(detach(to(exact, {format.dtype, device}))).requires_grad(true), out = each.op(x);
  const std::vector<double> actual = out.to_vector<double>();
  const std::size_t per_row = actual.size() / firsts.size();
  std::vector<bool> has_gradient(firsts.size(), true);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const std::size_t at = i / per_row;
    const Row row{firsts[at], rests[at]};
    const Real expected = each.reference(row, i % per_row < kFirst ? row.a : row.b);
    if (!fits(expected, format)) has_gradient[at] = false;
    if (agrees(actual[i], expected, format)) continue;
    ADD_FAILURE() << actual[i] << ", not " << expected << " in the row of " << row.a << " and " << row.b;
    i = (at + 1) * per_row - 1;
  }
  if (!out.requires_grad()) return;

  std::vector<double> seeds(actual.size());
  for (std::size_t i = 0; i < seeds.size(); ++i) seeds[i] = static_cast<double>(i % 5) / 4 - 0.25;
  const Tensor seed = tensor(seeds, out.shape());
  const std::vector<double> expected = grad(each.op(exact), {exact}, {.seed = seed})[0].to_vector<double>();
  for (const bool is_recorded : {false, true}) {
    const std::vector<double> found =
        grad(out, {x}, {.seed = to(seed, out.options()), .retain_graph = true, .create_graph = is_recorded})[0]
            .to_vector<double>();
    for (std::size_t row = 0; row < firsts.size(); ++row) {
      if (!has_gradient[row] || std::isinf(firsts[row]) + std::isinf(rests[row]) == 2 ||
          Row{firsts[row], rests[row]}.top() == kInf)
        continue;
      double scale = 0;
      for (std::size_t i = row * kWidth; i < (row + 1) * kWidth; ++i) scale = std::max(scale, std::abs(expected[i]));
      for (std::size_t i = row * kWidth; i < (row + 1) * kWidth; ++i) {
        if (!std::isnan(found[i]) && agrees(found[i], expected[i], format, scale)) continue;
        ADD_FAILURE() << "gradient " << found[i] << ", not " << expected[i] << " in the row of " << firsts[row]
                      << " and " << rests[row] << (is_recorded ? ", recorded" : "");
        break;
      }
    }
  }
}

TEST_P(SpecialValues, InOpsOnRows) {
  for (const Format& format : kFormats) {
    for (const RowCase& each : row_cases()) check_rows(each, format, device());
  }
}

// Ops that move elements must keep every bit but a NaN's. Where each goes is found by moving its position.

Tensor moved_about(const Tensor& x) {
  const Tensor picks = tensor(std::vector<int64_t>{1, 0}, x.device());
  const Tensor table = squeeze(stack({x, detach(x)}, 1), -1),
               turned = permute(expand(unsqueeze(table, 0), {2, x.size(0), 2}), {1, 2, 0});
  Tensors parts{pad(x, {0, 0, 1, 2}),
                select(turned, 2, 1),
                index_select(table, 1, picks),
                embedding(picks, transpose(table, 0, 1)),
                take(transpose(table, 0, 1), {picks}),
                fuse([&] { return clone(turned); }),
                gather(table, 1, expand(picks, table.shape())),
                index_select_cat({transpose(table, 0, 1)}, {picks}),
                upsample_nearest2d(as_channels(x), 2),
                interpolate(as_channels(x), {2, 3}),
                unbind(table, 1)[0],
                flip(x, 0),
                roll(x, 3, 0),
                repeat_interleave(x, 2, 0),
                tril(table, -4),
                triu(table),
                split(x, 5, 0)[1],
                split_with_sizes(table, {1, 1}, 1)[1],
                to(to(x, DType::f64), x.dtype())};
  for (Tensor& part : parts) part = flatten(part);
  return cat(parts);
}

TEST_P(SpecialValues, InOpsThatMoveOrDropElements) {
  for (const Format& format : kFormats) {
    std::vector<double> values = special_values(format);
    const Tensor x = constant(values, {values.size(), 1}, format.dtype);
    const auto positions =
        moved_about(reshape(arange(1, x.numel() + 1, 1, DType::f64), x.shape())).to_vector<int64_t>();
    const std::vector<double> moved = moved_about(x).to_vector<double>();
    values.insert(values.begin(), 0);  // The padding.
    ASSERT_EQ(moved.size(), positions.size());
    for (std::size_t i = 0; i < moved.size(); ++i) {
      const double expected = values[positions[i]];
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(moved[i])
                                       : moved[i] == expected && std::signbit(moved[i]) == std::signbit(expected))
          << moved[i] << ", not " << expected << " in " << format.dtype;
    }

    const auto dropped = [&](const Tensor& input) {
      Generator generator(1);
      return dropout(expand(input, {x.numel(), 8}), 0.5, generator).to_vector<double>();
    };
    const std::vector<double> factors = dropped(ones_like(x)), results = dropped(x);
    for (std::size_t i = 0; i < results.size(); ++i)
      EXPECT_TRUE(agrees(results[i], weighed(factors[i], values[1 + i / 8]), format))
          << results[i] << " from " << values[1 + i / 8] << " in " << format.dtype;
  }
}

}  // namespace
}  // namespace lacuna::test
