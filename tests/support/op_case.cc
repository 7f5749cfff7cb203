#include "tests/support/op_case.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lacuna/sparse/attention/route/control.h"

namespace lacuna::test {
namespace {

Tensors draw_inputs(const OpCase& op_case, Generator& generator) {
  Tensors inputs;
  for (const auto& [shape, low, high] : op_case.inputs)
    inputs.push_back(low + (high - low) * rand(shape, generator, DType::f64));
  return inputs;
}

Tensors fresh_leaves(Tensors values) {
  for (Tensor& value : values) value = detach(value).requires_grad(true);
  return values;
}

Tensor call(const OpCase& op_case, const Tensors& inputs) {
  manual_seed(kCaseSeed);
  return op_case.op(inputs);
}

Array reference_at(const OpCase& op_case, const Tensors& inputs) {
  manual_seed(kCaseSeed);
  return op_case.reference(Arrays(inputs.begin(), inputs.end()));
}

double dot(const std::vector<double>& a, const Tensor& b) {
  return std::inner_product(a.begin(), a.end(), b.to_vector<double>().begin(), 0.0);
}

double root_mean_square(const Tensor& x) {
  double norm = 0;
  for (const double value : x.to_vector<double>()) norm = std::isfinite(value) ? std::hypot(norm, value) : norm;
  return x.numel() == 0 ? 0 : norm / std::sqrt(x.numel());
}

/// The usual size of each input's gradient, and last of the output. A sum may happen to cancel, but its rounding error
/// stays that of its terms, whose size shows in the median over other draws.
std::vector<double> sizes_of_terms(const OpCase& op_case) {
  constexpr int kDraws = 5;
  Generator generator(9);
  std::vector<std::vector<double>> draws(op_case.inputs.size() + 1);
  for (int draw = 0; draw < kDraws; ++draw) {
    const Tensors inputs = fresh_leaves(draw_inputs(op_case, generator));
    const Tensor out = call(op_case, inputs);
    Tensors results = grad(out, inputs, {.seed = randn(out.shape(), generator, DType::f64)});
    results.push_back(out);
    for (std::size_t i = 0; i < results.size(); ++i) draws[i].push_back(root_mean_square(results[i]));
  }
  std::vector<double> sizes;
  for (std::vector<double>& each : draws) {
    std::ranges::sort(each);
    sizes.push_back(each[kDraws / 2]);
  }
  // What cancels in every draw, as the gradient of a bias that a softmax ignores, is made of terms like the others'.
  const double largest = std::ranges::max(sizes);
  for (double& size : sizes) size = size < 1e-12 * largest ? largest : size;
  return sizes;
}

testing::AssertionResult agrees(const OpCase& op_case, const Tensor& actual, const std::vector<double>& expected,
                                double terms) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  // A tenth of the inputs' size covers what cancels, and more would excuse errors in the small ones of large values.
  const testing::AssertionResult result =
      is_close(actual, expected, tolerance_of(actual.dtype()), std::min(terms, 0.1));
  return result && op_case.has_routes ? is_close_in_norm(actual, expected, terms) : result;
}

/// Compares the slope of a function along a random direction of each input with a central difference.
void expect_slopes(const Tensors& inputs, const Tensors& gradients, Generator& generator,
                   const std::function<double(const Tensors&)>& function) {
  constexpr double kStep = 1e-6;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor direction = randn(inputs[i].shape(), generator, DType::f64);
    const auto moved = [&](double by) {
      Tensors shifted = inputs;
      shifted[i] = detach(inputs[i]) + by * direction;
      return function(shifted);
    };
    const double slope = (moved(kStep) - moved(-kStep)) / (2 * kStep);
    const double size = std::abs(slope) + std::min(1.0, root_mean_square(gradients[i]));
    constexpr double kRounding = 1e-7;  // A few hundred roundings of float64, over the step.
    EXPECT_NEAR(dot(gradients[i].to_vector<double>(), direction), slope, 1e-5 * size + kRounding) << "input " << i;
  }
}

/// Without the memory checks, an element that the op saves but never writes would differ between the two calls.
void expect_same_under_checkpoint(const OpCase& op_case, const Tensors& inputs, const Tensor& upstream) {
  set_memory_checks(false);
  const auto on_copies = [&](Tensors copies) {
    for (Tensor& x : copies) x = clone(x);
    return call(op_case, copies);
  };
  const Tensors plain = grad(on_copies(inputs), inputs, {.seed = upstream});
  const Tensors found = grad(checkpoint(on_copies, inputs), inputs, {.seed = upstream});
  for (std::size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(equal(found[i], plain[i])) << "checkpointed input " << i;
  set_memory_checks(true);
}

void check_derivatives(const OpCase& op_case) {
  Generator generator(3);
  const Tensors inputs = fresh_leaves(draw_inputs(op_case, generator));
  // The checker that users have must agree with the checks below, which do not rely on it.
  const CheckResult verdict = gradcheck(op_case.op, inputs, {.fast = true, .second_order = true});
  const std::vector<double> terms = sizes_of_terms(op_case);
  const DetectAnomaly no_false_alarms;
  const Tensor out = call(op_case, inputs);
  const Array expected = reference_at(op_case, inputs);
  ASSERT_EQ(out.shape(), Shape(expected.shape));
  EXPECT_TRUE(agrees(op_case, out, expected.values, terms.back()));

  const Tensor upstream = randn(out.shape(), generator, DType::f64);
  const Tensors gradients = grad(out, inputs, {.seed = upstream, .retain_graph = true});
  const bool has_slope = std::ranges::any_of(gradients, [](const Tensor& x) { return root_mean_square(x) > 1e-12; });
  EXPECT_EQ(verdict.passed, has_slope) << verdict.message;
  expect_slopes(inputs, gradients, generator,
                [&](const Tensors& at) { return dot(reference_at(op_case, at).values, upstream); });
  expect_same_under_checkpoint(op_case, inputs, upstream);

  // Second derivatives, of a random mixture of the gradients, with respect to the inputs and the upstream gradient.
  Tensors all = inputs, weights;
  all.push_back(detach(upstream).requires_grad(true));
  for (const Tensor& input : inputs) weights.push_back(randn(input.shape(), generator, DType::f64));
  const auto mixture = [&](const Tensors& at, bool differentiable) {
    const Tensors own(at.begin(), at.end() - 1);
    const Tensors found = grad(call(op_case, own), own, {.seed = at.back(), .create_graph = differentiable});
    Tensor mixed = 0 * sum(at.back());
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (differentiable) {
        EXPECT_TRUE(agrees(op_case, found[i], gradients[i].to_vector<double>(), terms[i]))
            << "the recorded gradient of input " << i;
      }
      mixed = mixed + sum(found[i] * weights[i]);
    }
    return mixed;
  };
  SCOPED_TRACE("second derivatives");
  expect_slopes(all, grad(mixture(all, true), all), generator,
                [&](const Tensors& at) { return mixture(fresh_leaves(at), false).item<double>(); });
}

/// The same values with the dimensions reversed in memory, gaps between them, and a start that is not aligned.
Tensor strided(const Tensor& x) {
  Dims reversed;
  for (int dim = x.dim() - 1; dim >= 0; --dim) reversed.push_back(dim);
  const Tensor turned = permute(x, reversed);
  return permute(select(stack({full_like(turned, kNaN), turned}, -1), -1, 1), reversed);
}

/// What the float64 CPU path gives on inputs that a dtype holds exactly.
struct Expectation {
  Expectation(const OpCase& op_case, DType dtype, std::vector<double> sizes) : terms(std::move(sizes)) {
    Generator generator(5);
    const auto rounded = [&](const Tensor& x) { return to(to(x, dtype), DType::f64); };
    for (const Tensor& input : draw_inputs(op_case, generator)) inputs.push_back(rounded(input));
    values = reference_at(op_case, inputs).values;
    const Tensors leaves = fresh_leaves(inputs);
    const Tensor out = call(op_case, leaves);
    upstream = rounded(randn(out.shape(), generator, DType::f64));
    gradients = grad(out, leaves, {.seed = upstream});
  }

  /// `only` is the one input that wants a gradient, or -1 for all.
  void check(const OpCase& op_case, TensorOptions options, bool with_strides, int only = -1) const {
    detail::RouteControl control;
    check_once(op_case, options, with_strides, only);
    if (!op_case.has_routes || with_strides) return;
    const detail::Route automatic = control.taken;
    for (const detail::Route& route : control.possible) {
      if (route == automatic) continue;
      SCOPED_TRACE(printed(route));
      control.forced = route;
      check_once(op_case, options, false, only);
      EXPECT_EQ(control.taken, route);
    }
  }

  void check_once(const OpCase& op_case, TensorOptions options, bool with_strides, int only) const {
    SCOPED_TRACE(
        printed(options.dtype, with_strides ? ", strided" : "", only < 0 ? "" : printed(", only input ", only)));
    const auto placed = [&](const Tensor& x) {
      return detach(with_strides ? strided(to(x, options)) : to(x, options));
    };
    Tensors leaves;
    for (const Tensor& input : inputs)
      leaves.push_back(placed(input).requires_grad(only < 0 || only == std::ssize(leaves)));
    const Tensor out = call(op_case, leaves);
    ASSERT_EQ(out.dtype(), options.dtype);
    ASSERT_EQ(out.device(), options.device);
    EXPECT_TRUE(agrees(op_case, out, values, terms.back()));
    backward(out, {.seed = placed(upstream)});
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (!leaves[i].requires_grad()) continue;
      EXPECT_TRUE(agrees(op_case, leaves[i].grad(), gradients[i].to_vector<double>(), terms[i]))
          << "the gradient of input " << i;
    }
  }

  Tensors inputs, gradients;
  Tensor upstream;
  std::vector<double> values, terms;
};

void check_device(const OpCase& op_case, Device device) {
  const std::vector<double> terms = sizes_of_terms(op_case);
  for (const DType dtype : kFloats) {
    const Expectation expected(op_case, dtype, terms);
    expected.check(op_case, {dtype, device}, false);
    expected.check(op_case, {dtype, device}, true);
    for (int only = 0; dtype == DType::bf16 && op_case.inputs.size() > 1 && only < std::ssize(op_case.inputs); ++only) {
      expected.check(op_case, {dtype, device}, false, only);
    }
    if (device.is_cuda() || element_size(dtype) == 2) continue;
    on_older_instruction_sets([&] { expected.check(op_case, {dtype, device}, false); });
  }
}

class CaseTest : public testing::Test {
 public:
  CaseTest(OpCase op_case, std::string check) : case_(std::move(op_case)), check_(std::move(check)) {}

  void TestBody() override {
    if (check_ == "derivatives") return check_derivatives(case_);
    if (check_ == "cuda" && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
    check_device(case_, Device::parse(check_));
  }

 private:
  OpCase case_;
  std::string check_;
};

}  // namespace

bool register_cases(const char* suite, std::vector<OpCase> (*make_cases)()) noexcept {
  for (const OpCase& op_case : make_cases()) {
    for (const char* check : {"derivatives", "cpu", "cuda"}) {
      testing::RegisterTest(suite, (op_case.name + "/" + check).c_str(), nullptr, nullptr, __FILE__, __LINE__,
                            [op_case, check] { return new CaseTest(op_case, check); });
    }
  }
  return true;
}

}  // namespace lacuna::test
