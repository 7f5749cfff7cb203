#pragma once

#include <array>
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
  TensorMap moments;  ///< Zeros at first. Change them in place too.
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

  /// Updates each parameter that has a gradient and is not frozen. If a built-in optimizer throws, nothing has
  /// changed. Nor does anything change while a GPU has a bad index to report.
  /// Where a gradient is sparse, SGD and AdamW leave each row of zeros at rest, with its moments.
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
  explicit Optimizer(std::unique_ptr<detail::OptimizerState> state);

 private:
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

struct MuonOptions {
  double learning_rate = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;  ///< Shrinks the parameter, apart from the gradient.
  bool nesterov = true;
  /// A step is multiplied by sqrt(max(1, rows / columns)). This makes that 0.2 sqrt(max(rows, columns)), so that
  /// AdamW's learning rates suit.
  bool match_rms_adamw = false;
  int ns_steps = 5;  ///< Of the Newton-Schulz iteration, which takes a singular value s to a s + b s^3 + c s^5.
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  double eps = 1e-7;  ///< The least norm that a matrix is divided by before that.
};

/// Muon (Jordan and others, 2024), for the matrices of hidden layers: each moves along its momentum, made nearly
/// orthogonal. Those of one shape share each product. A GPU takes the products in bf16, unless the matrices are f64.
class Muon : public Optimizer {
 public:
  explicit Muon(const ParameterGroups& matrices, const MuonOptions& options = {});
};

struct MuonAdamWOptions {
  MuonOptions muon = {};
  AdamWOptions adamw = {};
};

/// Muon for some groups, and AdamW for others, which are numbered after those. Its learning rate is Muon's, and AdamW's
/// keeps the ratio to it that the options have.
class MuonAdamW : public Optimizer {
 public:
  MuonAdamW(const ParameterGroups& for_muon, const ParameterGroups& for_adamw, const MuonAdamWOptions& options = {});
};

struct CustomOptimizerOptions {
  double learning_rate = 1e-3;
  double weight_decay = 0;                ///< Only passed on to the rule.
  std::vector<std::string> moments = {};  ///< The names of the tensors to keep for each parameter.
  /// The shape of that moment for a parameter of that shape. Without it, each has its parameter's.
  std::function<Shape(const std::string& moment, const Shape& parameter)> moment_shape = {};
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
