#include "lacuna/nn/detail/state_checks.h"

#include <unordered_map>
#include <unordered_set>

#include "lacuna/engine/modes.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {
namespace {

/// The names that `other` lacks, with commas between them.
std::string names_beyond(const TensorMap& tensors, const TensorMap& other) {
  std::string list;
  for (const auto& [name, x] : tensors) {
    if (!other.contains(name)) list += (list.empty() ? "" : ", ") + (name.empty() ? "\"\"" : name);
  }
  return list;
}

void require_same_names(const TensorMap& tensors, const TensorMap& values) {
  const std::string missing = names_beyond(tensors, values), unexpected = names_beyond(values, tensors);
  require(missing.empty(), "there is no value for ", missing,
          unexpected.empty() ? "" : "; and the module has no parameter ", unexpected);
  require(unexpected.empty(), "the module has no parameter ", unexpected);
}

}  // namespace

void require_in_range(const std::string& name, const Tensor& x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype || from == DType::f16 || element_size(from) < element_size(dtype) || x.numel() == 0) return;
  const NoGrad no_grad;
  const auto fits = [&](const Tensor& values) {
    return (isfinite(to(amin(values), dtype)) & isfinite(to(amax(values), dtype))).item<bool>();
  };
  require(fits(x) || fits(where(isfinite(x), x, 0)), name, " has a value that is too large for ", dtype,
          ", where it would be infinite");
}

void require_not_diverged(const std::string& name, const Tensor& x, bool allows_infinity) {
  if (!is_floating_point(x.dtype())) return;
  require(allows_infinity ? !any(isnan(x)).item<bool>() : all(isfinite(x)).item<bool>(), name,
          " holds NaN or an infinity, so the run has diverged; nothing was written");
}

void ModuleChecks::require_loadable(const nn::Module& module, const TensorMap& tensors, const TensorMap& values) {
  require_same_names(tensors, values);
  std::unordered_map<const TensorImpl*, Tensor> value_for;
  for (const auto& [name, value] : values) {
    const Tensor& target = tensors.at(name);
    require_defined(value, name.c_str());
    if (is_floating_point(target.dtype()))
      require_float(value, name.c_str());
    else
      require(value.dtype() == target.dtype(), name, " is ", target.dtype(), ", but the value is ", value.dtype());
    require(value.shape() == target.shape(), name, " has shape ", target.shape(), ", but the value has ",
            value.shape());
    require_in_range(name, value, target.dtype());
    value_for[&impl(target)] = value;
  }
  for (const auto& [prefix, below] : module.descendants()) {
    TensorMap buffers;
    for (const auto& [name, x] : below->buffers_) buffers[name] = value_for.try_emplace(&impl(x), x).first->second;
    try {
      below->check_buffers(buffers);
    } catch (const Error& error) {
      if (prefix.empty()) throw;
      throw Error(text(error.what(), " (in the module ", prefix.substr(0, prefix.size() - 1), ")"));
    }
  }
}

void ModuleChecks::require_savable(const nn::Module& module, const TensorMap& tensors) {
  const std::unordered_set<const TensorImpl*> statistics = module.statistics();
  // A tensor that training does not change may be a mask.
  for (const auto& [name, x] : tensors)
    require_not_diverged(name, x, !x.requires_grad() && !statistics.contains(&impl(x)));
}

}  // namespace lacuna::detail
