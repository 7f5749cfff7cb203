#include "lacuna/nn/module.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <ostream>
#include <ranges>
#include <unordered_set>

#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/repeats.h"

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
    require_in_range(name, parameter, options.dtype);
    const Tensor fresh = cloned(parameter, options);
    if (impl(parameter).own_slot() == nullptr) {  // A buffer.
      converted.emplace_back(parameter, fresh);
      continue;
    }
    fresh.requires_grad(true);
    impl(fresh).slot->hooks = impl(parameter).own_slot()->hooks;
    if (const Tensor grad = parameter.grad(); grad.defined()) {
      require_in_range("the gradient of " + name, grad, options.dtype);
      impl(fresh).slot->grad = cloned(grad, options);
    }
    converted.emplace_back(parameter, fresh.requires_grad(parameter.requires_grad()));
  }
  for (const auto& [parameter, fresh] : converted) {
    // A graph recorded earlier would send its gradient to the old slot: this makes its walk an error instead.
    if (const auto& slot = impl(parameter).own_slot()) slot->state = GradSlot::State::replaced;
    note_write(parameter);
    impl(parameter) = impl(fresh);
  }
}

/// Drops the names that `other` lacks, and returns them.
std::vector<std::string> keep_shared(TensorMap& tensors, const TensorMap& other) {
  std::vector<std::string> dropped;
  for (const auto& [name, x] : tensors) {
    if (!other.contains(name)) dropped.push_back(name);
  }
  for (const std::string& name : dropped) tensors.erase(name);
  return dropped;
}

std::string type_of(const Module& module) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(typeid(module).name(), nullptr, nullptr, nullptr), std::free);
  std::string type = name == nullptr ? "Module" : name.get();
  for (const std::string_view scope : {"lacuna::", "(anonymous namespace)::"}) {
    while (type.find(scope) != std::string::npos) type.erase(type.find(scope), scope.size());
  }
  return type;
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
    for (const auto& [name, child] : std::views::reverse(module->children_)) {
      require(!child.expired(), "the module ", prefix, name, " was destroyed after add_module() was given it; ",
              "make it a member of its parent, or keep layers that a loop makes in a ModuleList");
      waiting.emplace_back(prefix + name + ".", child.lock().get());
    }
  }
  return found;
}

TensorMap Module::listed(bool with_parameters, bool with_buffers) const {
  TensorMap found;
  std::unordered_set<const TensorImpl*> seen;
  for (const auto& [prefix, module] : descendants()) {
    for (const auto* own :
         {with_parameters ? &module->parameters_ : nullptr, with_buffers ? &module->buffers_ : nullptr}) {
      if (own == nullptr) continue;
      for (const auto& [name, x] : *own) {
        if (seen.insert(&impl(x)).second)
          require(found.try_emplace(prefix + name, x).second, "two of a module's tensors are named ", prefix, name);
      }
    }
  }
  return found;
}

std::unordered_set<const TensorImpl*> Module::statistics() const {
  std::unordered_set<const TensorImpl*> found;
  for (const auto& [prefix, module] : descendants()) {
    for (const Tensor& x : module->statistics_) found.insert(&impl(x));
  }
  return found;
}

TensorMap Module::parameters() const { return listed(true, false); }
TensorMap Module::buffers() const { return listed(false, true); }
TensorMap Module::state_dict() const { return listed(true, true); }

TensorMap Module::learnable_parameters() const {
  TensorMap found = parameters();
  std::erase_if(found, [](const auto& named) { return !named.second.requires_grad(); });
  return found;
}

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const auto& [name, parameter] : parameters()) count += parameter.numel();
  return count;
}

void Module::zero_grad() const {
  for (const auto& [name, parameter] : parameters()) parameter.zero_grad();
}

LoadResult Module::load(const TensorMap& values, LoadOptions options) {
  const OpScope scope("Module::load");
  TensorMap own = state_dict(), used = values;
  LoadResult passed_over;
  if (!options.strict) passed_over = {keep_shared(own, used), keep_shared(used, own)};
  ModuleChecks::require_loadable(*this, own, used);
  std::unordered_set<const Storage*> changing;
  for (const auto& [name, parameter] : own) changing.insert(impl(parameter).storage.get());
  TensorMap staged;
  for (const auto& [name, value] : used) {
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
  return passed_over;
}

void Module::to(Device device) {
  const OpScope scope("Module::to");
  convert_all(state_dict(), [&](const Tensor& x) { return TensorOptions(x.dtype(), device); });
}

void Module::to(DType dtype) {
  const OpScope scope("Module::to");
  require(is_floating_point(dtype), "parameters must have a floating-point dtype, not ", dtype);
  const std::unordered_set<const TensorImpl*> wide = statistics();
  convert_all(state_dict(), [&](const Tensor& x) {
    if (!is_floating_point(x.dtype())) return x.options();
    return TensorOptions(wide.contains(&impl(x)) ? compute_dtype(dtype) : dtype, x.device());
  });
}

void Module::train(bool on) {
  for (const auto& [prefix, module] : descendants()) {
    const std::shared_ptr<bool>& flag = module->training_;
    after_recomputing([flag, was = *flag] { *flag = was; });
    *flag = on;
    after_replays(flag.get(), [flag, on] { *flag = on; });
  }
}

bool Module::is_training() const {
  if (is_capturing()) {
    before_replays(
        training_.get(), [flag = training_, on = *training_] { return *flag == on; },
        "a module has changed between train() and eval() since the capture; change it back, or make a new "
        "CapturedStep");
  }
  return *training_;
}

void Module::require_new_name(const std::string& name) const {
  require(('.' + name + '.').find("..") == std::string::npos, "the name \"", name, "\" has an empty part");
  const auto has_it = [&](const auto& named) { return named.first == name; };
  require(std::ranges::none_of(parameters_, has_it) && std::ranges::none_of(buffers_, has_it) &&
              std::ranges::none_of(children_, has_it),
          "the name ", name, " is taken");
}

Tensor Module::add_parameter(const std::string& name, const Tensor& value) {
  const OpScope scope("Module::add_parameter");
  if (!value.defined()) return value;
  require_new_name(name);
  require(value.is_leaf(), name, " is the result of a recorded op; make it from a detach() or under NoGrad");
  parameters_.emplace_back(name, impl(value).own_slot() == nullptr ? value.requires_grad(true) : value);
  return value;
}

Tensor Module::add_buffer(const std::string& name, const Tensor& value) {
  const OpScope scope("Module::add_buffer");
  if (!value.defined()) return value;
  require_new_name(name);
  require(!value.requires_grad(), name, " requires a gradient; detach() it, or make it a parameter");
  for (int dim = 0; dim < value.dim() && value.numel() > 0; ++dim)
    require(value.strides()[dim] != 0 || value.size(dim) == 1, name, " is expanded, so its elements overlap");
  buffers_.emplace_back(name, value);
  return value;
}

Tensor Module::add_statistic(const std::string& name, const Tensor& value) {
  const OpScope scope("Module::add_statistic");
  require_float(value, name.c_str());
  return statistics_.emplace_back(add_buffer(name, to(value, compute_dtype(value.dtype()))));
}

void Module::add_module(const std::string& name, Module& child) {
  const OpScope scope("Module::add_module");
  require_new_name(name);
  for (const auto& [prefix, below] : child.descendants()) require(below != this, name, " would contain itself");
  children_.emplace_back(name, child.self_);
}

std::ostream& operator<<(std::ostream& stream, const Module& module) {
  for (const auto& [prefix, below] : module.descendants()) {
    stream << (prefix.empty() ? "" : prefix.substr(0, prefix.size() - 1) + ": ") << type_of(*below);
    const auto describe = [&](const std::string& name, const Tensor& x, const char* kind) {
      stream << ", " << kind << name << ' ' << Described{x.shape(), x.options()};
    };
    for (const auto& [name, x] : below->parameters_) describe(name, x, x.requires_grad() ? "" : "frozen ");
    for (const auto& [name, x] : below->buffers_) describe(name, x, "buffer ");
    stream << '\n';
  }
  return stream << module.parameter_count() << " parameters";
}

void Sequential::push_back(std::function<Tensor(const Tensor&)> function) {
  require(function != nullptr, "Sequential: the function is empty");
  steps_.push_back(std::move(function));
}

Tensor Sequential::operator()(const TensorArg& x) const {
  Tensor result = x;
  for (const auto& step : steps_) result = step(result);
  return result;
}

}  // namespace lacuna::nn
