#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lacuna/ops/copies.h"

namespace lacuna::detail {
struct ModuleChecks;
}  // namespace lacuna::detail

namespace lacuna::nn {

struct LoadOptions {
  bool strict = true;  ///< Without it, names that only one side has are passed over. Shapes must still agree.
};

/// The names that a load passed over.
struct LoadResult {
  std::vector<std::string> missing = {};
  std::vector<std::string> unexpected = {};
};

/// A part of a model that owns parameters. Derive from it, keep parameters as `const Tensor` members and children as
/// plain members, and register both in the constructor.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Its own and its children's, under dotted names. A tied parameter is listed once, under its first name.
  TensorMap parameters() const;
  /// Those that are not frozen.
  TensorMap learnable_parameters() const;
  TensorMap buffers() const;
  /// The parameters and the buffers: all that there is to save.
  TensorMap state_dict() const;
  std::int64_t parameter_count() const;
  void zero_grad() const;

  /// Copies values in. The names and shapes must be just those of state_dict(), and no value may be too large for its
  /// new dtype, or nothing changes.
  LoadResult load(const TensorMap& values, LoadOptions options = {});

  /// Converts the parameters, their gradients and the buffers. Every handle to one, such as an optimizer's, follows.
  /// A buffer that is not floating-point keeps its dtype. A value that is too large for the dtype is an Error.
  void to(Device device);
  void to(DType dtype);

  /// Modules start in training mode, where dropout is on.
  void train(bool on = true);
  void eval() { train(false); }
  bool is_training() const;

  /// A line for each module, with its type and its tensors.
  friend std::ostream& operator<<(std::ostream& stream, const Module& module);

 protected:
  // Names may hold dots, to match those of a file.

  /// Makes a leaf learnable unless it has been frozen, and returns it. An undefined tensor is passed over.
  Tensor add_parameter(const std::string& name, const Tensor& value);
  /// For a tensor of any dtype that is saved and converted with the module, but not learned. Change it in place.
  Tensor add_buffer(const std::string& name, const Tensor& value);
  /// A buffer that gathers small changes, such as a running mean. 16 bits would lose them, so it has at least float32.
  Tensor add_statistic(const std::string& name, const Tensor& value);
  /// The child must live as long as this module, as a member does. Using a module that has lost one is an Error.
  void add_module(const std::string& name, Module& child);

  /// Before a load changes anything, this is given what the module's own buffers would hold. It throws to refuse them.
  virtual void check_buffers(const TensorMap& /*values*/) const {}

  /// The member above would otherwise hide the op inside derived classes.
  template <class Target>
  static Tensor to(const TensorArg& x, Target target) {
    return lacuna::to(x, target);
  }

 private:
  friend struct detail::ModuleChecks;

  void require_new_name(const std::string& name) const;
  /// This module and all below it, each once and with the prefix of its names.
  std::vector<std::pair<std::string, const Module*>> descendants() const;

  TensorMap listed(bool with_parameters, bool with_buffers) const;
  /// Its own and its children's.
  std::unordered_set<const detail::TensorImpl*> statistics() const;

  std::vector<std::pair<std::string, Tensor>> parameters_, buffers_;
  std::vector<Tensor> statistics_;
  std::vector<std::pair<std::string, std::weak_ptr<const Module>>> children_;
  const std::shared_ptr<const Module> self_{this, [](const Module* /*not_owned*/) {}};  // Its parents see it expire.
  const std::shared_ptr<bool> training_ = std::make_shared<bool>(true);                 // A CapturedStep may watch it.
};

/// Modules of one type, named 0, 1, 2 and so on.
template <class Child>
class ModuleList : public Module {
 public:
  template <class... Arguments>
  Child& emplace_back(Arguments&&... arguments) {
    Child& child = list_.emplace_back(std::forward<Arguments>(arguments)...);
    add_module(std::to_string(list_.size() - 1), child);
    child.train(is_training());
    return child;
  }

  std::size_t size() const { return list_.size(); }
  Child& operator[](std::size_t index) { return list_.at(index); }
  const Child& operator[](std::size_t index) const { return list_.at(index); }
  auto begin() { return list_.begin(); }
  auto end() { return list_.end(); }
  auto begin() const { return list_.begin(); }
  auto end() const { return list_.end(); }

 private:
  std::deque<Child> list_;
};

/// Modules of any types and plain functions, applied in turn. They are named 0, 1, 2 and so on.
class Sequential : public Module {
 public:
  template <std::derived_from<Module> Child, class... Arguments>
  Child& emplace_back(Arguments&&... arguments) {
    const auto child = std::make_shared<Child>(std::forward<Arguments>(arguments)...);
    add_module(std::to_string(steps_.size()), *child);
    child->train(is_training());
    push_back([child](const Tensor& x) { return (*child)(x); });
    return *child;
  }
  void push_back(std::function<Tensor(const Tensor&)> function);

  Tensor operator()(const TensorArg& x) const;

 private:
  std::vector<std::function<Tensor(const Tensor&)>> steps_;
};

}  // namespace lacuna::nn
