#include "lacuna/inspect/gradcheck.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <unordered_set>

#include "lacuna/engine/backward.h"
#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/seeded.h"
#include "lacuna/inspect/detail/slope_check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/random_replay.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;
using Function = SlopeProbe::Function;

bool is_float(const Tensor& x) { return x.defined() && is_floating_point(x.dtype()); }

Tensors converted(Tensors inputs, DType dtype) {
  const bool checks_all = std::ranges::none_of(inputs, [](const Tensor& x) { return x.requires_grad(); });
  for (Tensor& x : inputs) {
    if (is_float(x)) x = cloned(x, {dtype, x.device()}).requires_grad(checks_all || x.requires_grad());
  }
  return inputs;
}

SlopeNames numbered(std::size_t count) {
  SlopeNames names;
  for (std::size_t i = 0; i < count; ++i) names.inputs.push_back(text("input ", i));
  return names;
}

/// Checks the gradients as a function of the inputs and of the upstream gradients.
CheckResult check_second_order(const Function& function, Tensors inputs, SlopeNames names,
                               const GradcheckOptions& options) {
  const auto count = std::ssize(inputs);
  const auto float_outputs = [&](const Tensors& at) {
    Tensors outs = function({at.begin(), at.begin() + count});
    std::erase_if(outs, std::not_fn(is_float));
    return outs;
  };
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    if (inputs[i].requires_grad()) names.outputs.push_back("the gradient of " + names.inputs[i]);
  }
  Generator generator(options.seed + 1);
  for (const Tensor& out : float_outputs(inputs)) {
    names.inputs.push_back(text("upstream gradient ", std::ssize(inputs) - count));
    inputs.push_back(randn(out.shape(), generator, out.options()).requires_grad(true));
  }
  const auto gradients = [&](const Tensors& at) {
    Tensors moving(at.begin(), at.begin() + count);
    std::erase_if(moving, [](const Tensor& x) { return !x.requires_grad(); });
    const Tensor joined = seeded(float_outputs(at), Tensors(at.begin() + count, at.end()));
    if (joined.requires_grad()) return grad(joined, moving, {.create_graph = true});
    for (Tensor& x : moving) x = zeros_like(x);
    return moving;
  };
  return check_slopes(gradients, inputs, names, options);
}

GradcheckOptions with_defaults_of_dtype(GradcheckOptions options) {
  require(options.dtype == DType::f64 || options.dtype == DType::f32, "gradcheck: dtype must be f64 or f32, not ",
          options.dtype);
  if (options.dtype == DType::f64) return options;
  const GradcheckOptions usual;
  if (options.step == usual.step) options.step = 4e-3;
  if (options.rtol == usual.rtol) options.rtol = 1e-3;
  if (options.atol == usual.atol) options.atol = 1e-5;
  return options;
}

CheckResult check(const Function& function, const Tensors& given, const SlopeNames& names,
                  const GradcheckOptions& options) {
  require(options.step > 0 && std::isfinite(options.step) && options.rtol >= 0 && options.atol >= 0,
          "gradcheck: step must be positive and the tolerances not negative, but they are ", options.step, ", ",
          options.rtol, " and ", options.atol);
  require(std::ranges::any_of(given, is_float), "gradcheck: there is no floating-point input to check");
  const GradMode recording(true);
  std::vector<RandomStream> random_log;
  const Function repeatable = [&](const Tensors& at) {
    const RandomReplay replay(random_log);
    return function(at);
  };
  const Tensors inputs = converted(given, options.dtype);
  CheckResult first = check_slopes(repeatable, inputs, names, options);
  if (!first || !options.second_order) return first;
  const CheckResult second = check_second_order(repeatable, inputs, names, options);
  if (!second) return {false, "in the second derivatives, " + second.message};
  return first.message.empty() ? second : first;
}

CheckResult check_with_parameters(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                                  const TensorMap& named, const GradcheckOptions& options) {
  require(function != nullptr, "gradcheck: the function is empty");
  Tensors all = converted(inputs, options.dtype), parameters;
  SlopeNames names = numbered(inputs.size());
  // The modules' own handles stand for the probe's tensors meanwhile, and get their contents back at the end.
  std::deque<Override<TensorImpl>> originals;
  std::unordered_set<const TensorImpl*> seen;
  for (const auto& [name, parameter] : named) {
    if (!seen.insert(&impl(parameter)).second) continue;
    names.inputs.push_back(name);
    all.push_back(cloned(parameter).requires_grad(parameter.requires_grad()));
    parameters.push_back(parameter);
    originals.emplace_back(impl(parameter), impl(parameter));
  }
  const auto with_parameters = [&](const Tensors& at) {
    for (std::size_t i = 0; i < parameters.size(); ++i) impl(parameters[i]) = impl(at[inputs.size() + i]);
    return Tensors{function({at.begin(), at.begin() + std::ssize(inputs)})};
  };
  return check(with_parameters, all, names, options);
}

}  // namespace

GradcheckResult gradcheck(const Function& function, const Tensors& inputs, const GradcheckOptions& options) {
  require(function != nullptr, "gradcheck: the function is empty");
  return check(function, inputs, numbered(inputs.size()), with_defaults_of_dtype(options));
}

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options) {
  require(function != nullptr, "gradcheck: the function is empty");
  return gradcheck([&](const Tensors& at) { return Tensors{function(at)}; }, inputs, options);
}

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const nn::Module& module, const GradcheckOptions& options) {
  return check_with_parameters(function, inputs, module.parameters(), with_defaults_of_dtype(options));
}

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const Modules& modules, const GradcheckOptions& options) {
  TensorMap parameters;
  for (std::size_t i = 0; i < modules.list.size(); ++i) {
    for (const auto& [name, parameter] : modules.list[i]->parameters())
      parameters[text(name, " of module ", i)] = parameter;
  }
  return check_with_parameters(function, inputs, parameters, with_defaults_of_dtype(options));
}

}  // namespace lacuna
