#include "lacuna/inspect/flow.h"

#include <cmath>

#include "lacuna/inspect/detail/gradient_causes.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor part_of(const Tensor& x, int dim, std::optional<int64_t> position) {
  return position && x.defined() ? select(alias(x), dim, *position) : x;
}

Tensor random_seed(const Tensor& out, int dim, std::optional<int64_t> from) {
  const Tensor seed = zeros_like(out), chosen = part_of(seed, dim, from);
  Generator generator;
  if (out.requires_grad()) copy(chosen, randn(chosen.shape(), generator, chosen.options()));
  return seed;
}

}  // namespace

CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options) {
  const OpScope scope("flows_to");
  require_defined(out, "out");
  require(x.requires_grad(),
          "x does not require a gradient, so none could reach it; call requires_grad(true) before the forward pass");
  const int dim = options.dim.value_or(usual_input_dim(x));
  part_of(x, dim, options.to);  // A bad position is an Error even where nothing arrives.
  const Tensor seed = random_seed(out, options.dim.value_or(usual_output_dim(out, x, dim)), options.from);
  const BackwardPass pass(out, seed);
  const Tensor arrived = part_of(pass.gradient(x), dim, options.to);
  const double norm = norm_of(arrived);
  // Zero times infinity is NaN, so this says neither that a gradient flows nor that none does.
  if (!std::isfinite(norm)) fail("the gradient of x is not finite: ", why_not_finite(pass, x));
  if (norm != 0) {
    if (is_rounding_error(arrived, part_of(shaken_pass(out, seed).gradient(x), dim, options.to)))
      return {false, text("only rounding error arrives, of norm ", spelled(norm, 2), why_small(pass, x).explanation)};
    return {true, "a gradient of norm " + spelled(norm) + " arrives"};
  }
  if (norm_of(pass.gradient(x)) != 0) return {false, "no gradient arrives at that position, though one does at others"};
  return {false, "no gradient arrives: " + why_zero(pass, x)};
}

CheckResult is_frozen(const TensorMap& parameters) {
  const OpScope scope("is_frozen");
  require(!parameters.empty(), "there are no parameters");
  std::string faults;
  for (const auto& [name, parameter] : parameters) {
    require_defined(parameter, name.c_str());
    if (parameter.requires_grad()) faults += text(faults.empty() ? "" : "\n", name, " is learnable");
  }
  return {faults.empty(), faults};
}

CheckResult is_frozen(const Tensor& parameter) { return is_frozen(TensorMap{{"the tensor", parameter}}); }

}  // namespace lacuna
