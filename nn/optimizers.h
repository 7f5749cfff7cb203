#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace detail {
struct OptimizerState;
struct UpdateRule;
/// Names the tensors 0, 1, 2 and so on.
TensorMap numbered(const std::vector<Tensor>& parameters);
}  // namespace detail

namespace nn {

/// Parameters with settings of their own.
struct ParameterGroup {
  TensorMap parameters = {};
  std::optional<double> weight_decay = {};  ///< The optimizer's if absent.
  double learning_rate_scale = 1;           ///< Times the optimizer's learning rate, so that one schedule serves all.
};

/// What an optimizer is given: a module's parameters(), a list of groups, or tensors without names, as in SGD({w, b}),
/// which are called 0, 1, 2 and so on.
struct ParameterGroups {
  ParameterGroups(std::vector<ParameterGroup> groups) : list(std::move(groups)) {}
  ParameterGroups(std::initializer_list<ParameterGroup> groups) : list(groups) {}
  ParameterGroups(const std::map<std::string, Tensor>& named) : list{ParameterGroup{named}} {}
  ParameterGroups(std::initializer_list<TensorMap::value_type> named) : ParameterGroups(TensorMap(named)) {}
  ParameterGroups(const std::vector<Tensor>& tensors) : ParameterGroups(detail::numbered(tensors)) {}
  ParameterGroups(std::initializer_list<Tensor> tensors) : ParameterGroups(detail::numbered(tensors)) {}

  std::vector<ParameterGroup> list;
};

/// What an optimizer of your own is given for one parameter. All are on its device, and in float32 if it has 16 bits.
struct ParameterUpdate {
  Tensor parameter;  ///< To change in place.
  Tensor grad;
  TensorMap moments;  ///< Of the parameter's shape, and zeros at first. Change them in place too.
  /// Scalars, which a CapturedStep reads anew for each replay. `step` counts the parameter's updates from 1.
  Tensor learning_rate, step;
  double weight_decay;
};

/// Parameters are leaves on one device. One that is listed twice in a group is updated once. One of 16 bits has its
/// moments and a master copy in float32, so that small steps add up; what you write to the parameter overrides that.
class Optimizer {
 public:
  Optimizer(Optimizer&) = delete;  // With const, SGD({{.parameters = p}}) could also mean a copy.
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer();

  /// Updates each parameter that has a gradient and is not frozen. SGD and AdamW take one kernel for that, and if they
  /// throw, nothing has changed. Nor does anything change while a GPU has a bad index to report.
  /// Where a gradient is sparse, those two leave each row of zeros at rest, with its moments.
  void step();
  /// The step that would follow clip_grad_norm_() on all its parameters, and the same result. It spares a pass over the
  /// gradients, which it leaves as they are.
  Tensor clipped_step(double max_norm);
  void zero_grad() const;

  double learning_rate() const;
  void set_learning_rate(double rate);

  /// "learning_rate", and for each parameter that has been updated "GROUP.NAME.steps", its moments, and with 16 bits
  /// "master.GROUP.NAME". These are the tensors that step() changes, not copies. After the first step, the other
  /// settings are there too, as "settings.NAME".
  TensorMap state() const;
  /// Copies in what state() gave for the same kind of optimizer over the same names, or else changes nothing. The
  /// settings that are among them must be this optimizer's.
  void load(const TensorMap& state);

 protected:
  Optimizer(const ParameterGroups& groups, const detail::UpdateRule& rule, double rate, double weight_decay);

 private:
  friend class CustomOptimizer;

  std::unique_ptr<detail::OptimizerState> state_;
};

struct SGDOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double weight_decay = 0;  ///< Added to the gradient.
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(const ParameterGroups& groups, SGDOptions options = {});
};

struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;  ///< Shrinks the parameter, apart from the gradient.
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const ParameterGroups& groups, AdamWOptions options = {});
};

struct CustomOptimizerOptions {
  double learning_rate = 1e-3;
  double weight_decay = 0;                ///< Only passed on to the rule.
  std::vector<std::string> moments = {};  ///< The names of the tensors to keep for each parameter.
};

/// An optimizer whose rule is yours. step() calls it under NoGrad, and inside fuse() where that pays. The rest works as
/// for the others.
class CustomOptimizer : public Optimizer {
 public:
  using Rule = std::function<void(const ParameterUpdate&)>;

  CustomOptimizer(const ParameterGroups& groups, const Rule& rule, const CustomOptimizerOptions& options = {});
};

/// Scales the gradients so that their joint Euclidean norm is at most `max_norm`. Returns the norm that they had, as
/// an f64 scalar on their device, without waiting for it.
Tensor clip_grad_norm_(const TensorMap& parameters, double max_norm);
/// Likewise for parameters without names, as in clip_grad_norm_({w, b}, 1).
template <std::same_as<Tensor> Parameter>
Tensor clip_grad_norm_(const std::vector<Parameter>& parameters, double max_norm) {
  return clip_grad_norm_(detail::numbered(parameters), max_norm);
}
template <std::same_as<Tensor> Parameter>
Tensor clip_grad_norm_(std::initializer_list<Parameter> parameters, double max_norm) {
  return clip_grad_norm_(detail::numbered(parameters), max_norm);
}

}  // namespace nn
}  // namespace lacuna
