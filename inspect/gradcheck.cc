#include "lacuna/inspect/gradcheck.h"

#include <algorithm>
#include <deque>

#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/slope_check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;
using Function = SlopeProbe::Function;

constexpr int64_t kManyElements = 1000;

int64_t count_checked(const Tensors& inputs) {
  int64_t count = 0;
  for (const Tensor& x : inputs) count += x.requires_grad() ? x.numel() : 0;
  return count;
}

bool is_float(const Tensor& x) { return x.defined() && is_floating_point(x.dtype()); }

/// A copy that is a leaf, in `dtype` if x is floating-point.
Tensor leaf_like(const Tensor& x, DType dtype, bool is_learnable) {
  if (!is_float(x)) return x.defined() ? cloned(x) : x;
  return cloned(x, {dtype, x.device()}).requires_grad(is_learnable);
}

/// A function whose inputs go on with tensors that it captures. Their own handles stand for those inputs meanwhile, and
/// get their contents back at the end.
class OpenedFunction {
 public:
  OpenedFunction(const Function& function, const Tensors& arguments, DType dtype)
      : function_(function), count_(std::ssize(arguments)), given_(arguments) {
    for (const Tensor& x : arguments) {
      names.inputs.push_back(text("input ", inputs.size()));
      inputs.push_back(leaf_like(x, dtype, true));
    }
  }

  void add(const std::string& name, const Tensor& x, DType dtype, bool is_checked) {
    if (!is_float(x) || std::ranges::any_of(held_, [&](const Tensor& other) { return other.is_same(x); })) return;
    names.inputs.push_back(name);
    inputs.push_back(leaf_like(x, dtype, is_checked));
    given_.push_back(TensorAccess::wrap(impl(x)));
    held_.push_back(x);
    originals_.emplace_back(impl(x), impl(x));
  }

  /// Adds what the function puts on the tape. A function that is written for a narrower dtype shows that only when it
  /// is given that dtype, and then needs its constants widened too.
  void add_captured(DType dtype) {
    std::vector<Trial::Captured> captured;
    const auto runs_at = [&](const Tensors& at) {
      Trial trial;
      try {
        trial.call([&] { (*this)(copies_of(at)); });
      } catch (const Error&) {
        return false;  // Unless widening mends it, the check will meet it again.
      }
      captured = trial.captured();
      return true;
    };
    const bool widens_constants = !runs_at(inputs) && runs_at(given_);
    for (const auto& [x, location, is_on_tape] : captured) {
      const bool is_narrow = element_size(x.dtype()) < element_size(dtype);
      if (!is_on_tape && !(is_narrow && widens_constants)) continue;
      add(text("the tensor of shape ", x.shape(), " captured at ", location), x, is_narrow ? dtype : x.dtype(),
          is_on_tape);
    }
  }

  Tensors operator()(const Tensors& at) const {
    for (std::size_t i = 0; i < held_.size(); ++i) impl(held_[i]) = impl(at[count_ + i]);
    return function_({at.begin(), at.begin() + count_});
  }

  Tensors inputs;
  SlopeNames names;

 private:
  static Tensors copies_of(Tensors tensors) {
    for (Tensor& x : tensors) x = x.defined() ? leaf_like(x, x.dtype(), x.requires_grad()) : x;
    return tensors;
  }

  const Function& function_;
  const std::ptrdiff_t count_;
  Tensors given_, held_;
  std::deque<Override<TensorImpl>> originals_;
};

/// Checks the gradients as a function of the inputs and of the upstream gradients.
CheckResult check_second_order(const Function& function, Tensors inputs, SlopeNames names,
                               const GradcheckOptions& options) {
  const auto count = std::ssize(inputs);
  names.notes_zero_slopes = false;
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
    return weighted_gradients(float_outputs(at), {at.begin() + count, at.end()}, {at.begin(), at.begin() + count},
                              {.create_graph = true});
  };
  return SlopeCheck(gradients, inputs, names, options).run();
}

CheckResult check(const Function& function, const Tensors& inputs, const TensorMap& state,
                  const GradcheckOptions& options) {
  require(function != nullptr, "gradcheck: the function is empty");
  require(options.dtype == DType::f64 || options.dtype == DType::f32, "gradcheck: dtype must be f64 or f32, not ",
          options.dtype);
  const GradMode recording(true);
  OpenedFunction opened(function, inputs, options.dtype);
  for (const auto& [name, x] : state) opened.add(name, x, options.dtype, x.requires_grad());
  opened.add_captured(options.dtype);
  require(std::ranges::any_of(opened.inputs, [](const Tensor& x) { return x.requires_grad(); }),
          "gradcheck: there is no floating-point input to check");

  Trial trial;
  const Function repeatable = [&](const Tensors& at) { return trial.call([&] { return opened(at); }); };
  if (!options.fast && count_checked(opened.inputs) > kManyElements) {
    // Element by element, it could take minutes to reach a wrong rule in a model's last layer.
    GradcheckOptions in_groups = options;
    in_groups.fast = true;
    SlopeCheck quick(repeatable, opened.inputs, opened.names, in_groups);
    if (CheckResult result = quick.run(); quick.has_named_a_cause()) return result;
  }
  CheckResult first = SlopeCheck(repeatable, opened.inputs, opened.names, options).run();
  if (!first || !options.second_order) return first;
  const CheckResult second = check_second_order(repeatable, opened.inputs, opened.names, options);
  if (!second) return {false, "in the second derivatives, " + second.message};
  return first.message.empty() ? second : first;
}

Function with_listed_result(const std::function<Tensor(const Tensors&)>& function) {
  return function == nullptr ? Function() : [&function](const Tensors& at) { return Tensors{function(at)}; };
}

}  // namespace

CheckResult gradcheck(const Function& function, const Tensors& inputs, const GradcheckOptions& options) {
  return check(function, inputs, {}, options);
}

CheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                      const GradcheckOptions& options) {
  return check(with_listed_result(function), inputs, {}, options);
}

CheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                      const Modules& modules, const GradcheckOptions& options) {
  TensorMap state;
  for (std::size_t i = 0; i < modules.list.size(); ++i) {
    for (const auto& [name, x] : modules.list[i]->state_dict())
      state[modules.list.size() == 1 ? name : text(name, " of module ", i)] = x;
  }
  return check(with_listed_result(function), inputs, state, options);
}

}  // namespace lacuna
