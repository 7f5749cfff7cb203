#include "lacuna/nn/module.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "lacuna/nn/detail/loading.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/detail/tensor_impl.h"

void lacuna::detail::require_loadable(const TensorMap& parameters, const TensorMap& values) {
  for (const auto& [name, parameter] : parameters) require(values.contains(name), "there is no value for ", name);
  for (const auto& [name, value] : values) {
    require(parameters.contains(name), "the module has no parameter ", name);
    require_float(value, name.c_str());
    require(value.shape() == parameters.at(name).shape(), name, " has shape ", parameters.at(name).shape(),
            ", but the value has ", value.shape());
  }
}

namespace lacuna::nn {

using namespace detail;

namespace {

/// All copies are made before any is swapped in, since one may run out of memory.
template <class OptionsFor>
void convert_all(const TensorMap& parameters, const OptionsFor& options_for) {
  std::vector<std::pair<Tensor, Tensor>> converted;
  for (const auto& [name, parameter] : parameters) {
    const TensorOptions options = options_for(parameter);
    if (options.dtype == parameter.dtype() && options.device == parameter.device()) continue;
    const Tensor fresh = cloned(parameter, options).requires_grad(true);
    impl(fresh).slot->hooks = impl(parameter).own_slot()->hooks;
    if (parameter.grad().defined()) impl(fresh).slot->grad = cloned(parameter.grad(), options);
    converted.emplace_back(parameter, fresh.requires_grad(parameter.requires_grad()));
  }
  for (const auto& [parameter, fresh] : converted) {
    // A graph recorded earlier would send its gradient to the old slot: this makes its walk an error instead.
    impl(parameter).own_slot()->state = GradSlot::State::replaced;
    note_write(parameter);
    impl(parameter) = impl(fresh);
  }
}

}  // namespace

std::vector<std::pair<std::string, const Module*>> Module::descendants() const {
  std::vector<std::pair<std::string, const Module*>> found, waiting{{"", this}};
  std::unordered_set<const Module*> seen;
  while (!waiting.empty()) {
    const auto [prefix, module] = waiting.back();
    waiting.pop_back();
    if (!seen.insert(module).second) continue;
    found.emplace_back(prefix, module);
    for (const auto& [name, child] : std::views::reverse(module->children_))
      waiting.emplace_back(prefix + name + ".", child);
  }
  return found;
}

TensorMap Module::parameters() const {
  TensorMap found;
  std::unordered_set<const TensorImpl*> seen;
  for (const auto& [prefix, module] : descendants()) {
    for (const auto& [name, parameter] : module->parameters_) {
      if (seen.insert(&impl(parameter)).second) found[prefix + name] = parameter;
    }
  }
  return found;
}

std::int64_t Module::parameter_count() const {
  std::int64_t count = 0;
  for (const auto& [name, parameter] : parameters()) count += parameter.numel();
  return count;
}

void Module::zero_grad() const {
  for (const auto& [name, parameter] : parameters()) parameter.zero_grad();
}

void Module::load(const TensorMap& values) {
  const OpScope scope("Module::load");
  const TensorMap own = parameters();
  require_loadable(own, values);
  std::unordered_set<const Storage*> changing;
  for (const auto& [name, parameter] : own) changing.insert(impl(parameter).storage.get());
  TensorMap staged;
  for (const auto& [name, value] : values) {
    // A value may be, or borrow the memory of, another of the parameters, which is about to change.
    const Storage* storage = impl(value).storage.get();
    const Tensor apart = changing.contains(storage) || storage->bytes == 0 ? cloned(value) : value;
    // Converting during the copy could run out of memory, and leave the work half done.
    staged[name] = value.device() == own.at(name).device() ? apart : packed(apart, own.at(name).dtype());
  }
  for (const auto& [name, parameter] : own) {
    copy(parameter, staged.at(name));
    note_write(parameter);
  }
}

void Module::to(Device device) {
  const OpScope scope("Module::to");
  convert_all(parameters(), [&](const Tensor& parameter) { return TensorOptions(parameter.dtype(), device); });
}

void Module::to(DType dtype) {
  const OpScope scope("Module::to");
  require(is_floating_point(dtype), "parameters must have a floating-point dtype, not ", dtype);
  convert_all(parameters(), [&](const Tensor& parameter) { return TensorOptions(dtype, parameter.device()); });
}

void Module::train(bool on) {
  if (Rerun* rerun = Rerun::current()) rerun->undo.emplace_back([flag = training_, was = *training_] { *flag = was; });
  *training_ = on;
  if (Capture* capture = current_capture()) capture->sets(training_.get(), [flag = training_, on] { *flag = on; });
  for (const auto& [name, child] : children_) child->train(on);
}

bool Module::is_training() const {
  if (Capture* capture = current_capture()) {
    capture->reads(
        training_.get(), [flag = training_, on = *training_] { return *flag == on; },
        "a module has changed between train() and eval() since the capture; change it back, or make a new "
        "CapturedStep");
  }
  return *training_;
}

void Module::require_new_name(const std::string& name) const {
  require(!name.empty() && name.find('.') == std::string::npos, "a name must not be empty or hold a dot, as \"", name,
          "\" does");
  const auto has_it = [&](const auto& named) { return named.first == name; };
  require(std::ranges::none_of(parameters_, has_it) && std::ranges::none_of(children_, has_it), "the name ", name,
          " is taken");
}

Tensor Module::add_parameter(const std::string& name, const Tensor& value) {
  const OpScope scope("Module::add_parameter");
  if (!value.defined()) return value;
  require_new_name(name);
  require(value.is_leaf(), name, " is the result of a recorded op; make it from a detach() or under NoGrad");
  parameters_.emplace_back(name, impl(value).own_slot() == nullptr ? value.requires_grad(true) : value);
  return value;
}

void Module::add_module(const std::string& name, Module& child) {
  const OpScope scope("Module::add_module");
  require_new_name(name);
  for (const auto& [prefix, below] : child.descendants()) require(below != this, name, " would contain itself");
  children_.emplace_back(name, &child);
}

}  // namespace lacuna::nn
