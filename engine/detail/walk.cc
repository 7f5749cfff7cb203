#include "lacuna/engine/detail/walk.h"

#include <algorithm>
#include <ranges>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/modes.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

bool fits(const Tensor& gradient, const GradSlot& slot) {
  return gradient.shape() == slot.shape && gradient.dtype() == slot.options.dtype &&
         gradient.device() == slot.options.device;
}

std::string describe(const Shape& shape, TensorOptions options) {
  return text(shape, " ", options.dtype, " on ", options.device);
}

Tensor checked_seed(const Tensor& out, const Tensor& seed) {
  if (!seed.defined()) {
    require(out.numel() == 1, "out has shape ", out.shape(), "; reduce it to one element, or give a seed");
    return ones_like(out);
  }
  require(fits(seed, *impl(out).slot), "the seed is ", describe(seed.shape(), seed.options()), " but out is ",
          describe(out.shape(), out.options()));
  return seed;
}

void require_runnable(const Node& node) {
  require(!node.freed, "an earlier walk has freed ", node.name, ", recorded at ", node.location,
          "; give that walk {.retain_graph = true}, or run the forward pass again");
  require(node.rule != nullptr, node.name, ", recorded at ", node.location, ", has no gradient rule");
  for (const Saved& saved : node.saved) {
    require(saved.tensor.storage == nullptr || saved.tensor.storage->version == saved.version, node.name,
            ", recorded at ", node.location, ", saved a tensor of shape ", saved.tensor.shape,
            " that has since been changed in place; change a clone(), or change it after the walk");
  }
}

/// Gives a variable another value while it lives.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = previous_; }

 private:
  T& variable_;
  T previous_;
};

}  // namespace

Walk::Walk(const Tensor& out, const GradOptions& options, const std::vector<Tensor>* targets)
    : retain_graph_(options.retain_graph || options.create_graph),
      create_graph_(options.create_graph),
      to_all_leaves_(targets == nullptr) {
  require_defined(out, "out");
  require(out.requires_grad(), "out does not require a gradient: no learnable tensor leads to it, ",
          "or it was computed under NoGrad or from a detach()");
  require_current_history(out);
  GradSlot& root = *impl(out).slot;
  gradients_[&root] = checked_seed(out, options.seed);

  if (to_all_leaves_) {
    nodes_ = nodes_behind(root);
  } else {
    std::uint64_t earliest = UINT64_MAX;
    for (const Tensor& target : *targets) {
      const GradSlot* slot = impl(target).slot.get();
      targets_.insert(slot);
      earliest = std::min(earliest, slot->producer == nullptr ? 0 : slot->producer->order);
    }
    for (Node* node : nodes_behind(root, earliest)) {
      if (std::ranges::none_of(node->inputs, [&](const auto& input) { return is_needed(input.get()); })) continue;
      nodes_.push_back(node);
      leads_to_target_.insert(node);
    }
  }
  for (const Node* node : std::views::reverse(nodes_)) require_runnable(*node);
}

bool Walk::is_target(const GradSlot& slot) const {
  return to_all_leaves_ ? slot.producer == nullptr || slot.retains : targets_.contains(&slot);
}

bool Walk::is_needed(const GradSlot* slot) const {
  return slot != nullptr && (to_all_leaves_ || is_target(*slot) || leads_to_target_.contains(slot->producer));
}

Walk::Gradients Walk::run() {
  const GradMode mode(create_graph_);
  for (Node* node : std::views::reverse(nodes_)) {
    visit(*node);
    if (retain_graph_) continue;
    node->saved.clear();
    node->rule = nullptr;
    node->freed = true;
  }
  return std::move(gradients_);
}

Tensor Walk::take_gradient(GradSlot& slot) {
  const auto found = gradients_.find(&slot);
  if (found == gradients_.end()) return {};
  Tensor gradient = found->second;
  if (!is_target(slot)) gradients_.erase(found);
  return gradient;
}

void Walk::visit(Node& node) {
  std::vector<Tensor> grads;
  grads.reserve(node.outputs.size());
  for (GradSlot& output : node.outputs) grads.push_back(take_gradient(output));
  if (std::ranges::none_of(grads, &Tensor::defined)) return;

  // Errors and new nodes carry the name and line of the op whose rule is running.
  const Override caller(current_call(), Call{node.name, node.location});
  std::vector<Tensor> results = apply_rule(node, std::move(grads));
  require(results.size() == node.inputs.size(), "the gradient rule returned ", results.size(), " gradients for ",
          node.inputs.size(), " inputs");
  for (std::size_t i = 0; i < results.size(); ++i) {
    GradSlot* input = node.inputs[i].get();
    if (!is_needed(input) || !results[i].defined()) continue;
    if (!fits(results[i], *input)) {
      fail("the gradient rule returned ", describe(results[i].shape(), results[i].options()), " for input ", i,
           ", which is ", describe(input->shape, input->options));
    }
    Tensor& total = gradients_[input];
    total = accumulate(std::move(total), std::move(results[i]));
  }
}

std::vector<Tensor> Walk::apply_rule(Node& node, std::vector<Tensor> grads) const {
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const GradSlot& output = node.outputs[i];
    if (!grads[i].defined() && is_floating_point(output.options.dtype)) grads[i] = zeros(output.shape, output.options);
  }
  RuleContext context;
  context.grad = grads[0];
  context.saved = node.saved_tensors();
  if (node.lists_outputs) context.grads = grads;
  for (const auto& input : node.inputs) context.needed_.push_back(is_needed(input.get()));

  std::vector<Tensor> results = [&] {
    // A rule is judged by what it returns, not by its steps.
    const Override no_checks(anomaly_scopes(), 0);
    return node.rule(context);
  }();
  if (is_detecting_anomalies()) refuse_new_anomaly("a gradient", results, grads);
  return results;
}

Tensor accumulate(Tensor a, Tensor b) {
  if (!a.defined()) return b;
  if (!b.defined()) return a;
  if (!is_grad_enabled() && !is_exclusive(a)) std::swap(a, b);
  const Tensor total = !is_grad_enabled() && is_exclusive(a) ? a : empty_like(a);
  add_into(total, a, b);
  return record("accumulate", total, {a, b}, {}, [](const RuleContext& c) { return std::vector{c.grad, c.grad}; });
}

}  // namespace lacuna::detail
