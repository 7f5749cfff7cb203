#include "lacuna/engine/detail/walk.h"

#include <algorithm>
#include <ranges>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/modes.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

Tensor checked_seed(const Tensor& out, const Tensor& seed) {
  if (!seed.defined()) {
    require(out.numel() == 1, "out has shape ", out.shape(), "; reduce it to one element, or give a seed");
    return ones_like(out);
  }
  const GradSlot& slot = *impl(out).slot;
  require(slot.fits(seed), "the seed is ", Described{seed.shape(), seed.options()}, " but out is ", slot.described());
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

/// a + b, where an undefined a is zero. It reuses the memory of one that nothing else holds.
Tensor accumulate(Tensor a, Tensor b) {
  if (!a.defined()) return b;
  if (!is_exclusive(a)) std::swap(a, b);
  // A sum in place would hide an overflow from the anomaly check.
  if (!is_grad_enabled() && !is_detecting_anomalies() && is_exclusive(a)) {
    add_into(a, a, b);
    return a;
  }
  Tensor total = empty_like(a);
  add_into(total, a, b);
  return record("accumulate", std::move(total), {a, b}, {},
                [](const RuleContext& c) { return std::vector{c.grad, c.grad}; });
}

}  // namespace

Walk::Walk(const Tensor& out, const GradOptions& options, const Targets& targets)
    : retain_graph_(options.retain_graph || options.create_graph),
      create_graph_(options.create_graph),
      has_boundary_(targets.boundary > 0),
      kind_(targets.kind) {
  require_defined(out, "out");
  require(out.requires_grad(), "out does not require a gradient: no learnable tensor leads to it, ",
          "or it was computed under NoGrad or from a detach()");
  require_current_history(out);
  GradSlot& root = *impl(out).slot;
  growing_[&root] = checked_seed(out, options.seed);
  select_nodes(root, targets);
  for (const Node* node : nodes_) require_runnable(*node);
  if (is_done()) finish();
}

void Walk::select_nodes(const GradSlot& root, const Targets& targets) {
  if (kind_ != Targets::Kind::listed) {
    nodes_ = nodes_behind(root);
    return;
  }
  std::uint64_t earliest = UINT64_MAX;
  for (const Tensor& target : targets.list) {
    const GradSlot* slot = impl(target).slot.get();
    listed_.insert(slot);
    earliest = std::min(earliest, slot->producer == nullptr ? 0 : slot->producer->order);
  }
  nodes_ = nodes_behind(root, std::max(earliest, targets.boundary));
  for (const Node* node : std::views::reverse(nodes_)) {
    if (std::ranges::any_of(node->inputs, [&](const auto& input) { return is_needed(input.get()); }))
      leads_to_target_.insert(node);
  }
  std::erase_if(nodes_, [&](const Node* node) { return !leads_to_target_.contains(node); });
}

bool Walk::is_target(const GradSlot& slot) const {
  if (kind_ == Targets::Kind::listed) return listed_.contains(&slot);
  return kind_ == Targets::Kind::all || slot.producer == nullptr || slot.retains;
}

bool Walk::is_needed(const GradSlot* slot) const {
  return slot != nullptr &&
         (kind_ != Targets::Kind::listed || is_target(*slot) || leads_to_target_.contains(slot->producer));
}

Walk::Gradients Walk::run() {
  while (!is_done()) step();
  return std::move(complete_);
}

void Walk::step(std::vector<Tensor>* passed) {
  Node& node = *nodes_[next_++];
  const GradMode mode(create_graph_, {});
  // Errors and new nodes carry the name and line of the op whose rule is running.
  const Override caller(current_call(), Call{node.name, node.location});
  require_runnable(node);  // Again, since a hook or the caller may have run in between.

  for (GradSlot& output : node.outputs) context_.grads.push_back(take_gradient(output));
  std::vector<Tensor> results = std::ranges::any_of(context_.grads, &Tensor::defined)
                                    ? apply_rule(node)
                                    : std::vector<Tensor>(node.inputs.size());
  context_.grad = {};
  context_.grads.clear();
  context_.saved.clear();
  if (passed != nullptr) *passed = results;
  pass_on(node, std::move(results));
  if (!retain_graph_) node.free();
  if (is_done()) finish();
}

Tensor Walk::take_gradient(GradSlot& slot) {
  auto entry = growing_.extract(&slot);
  if (entry.empty()) return {};
  Tensor gradient = run_hooks(slot, std::move(entry.mapped()));
  if (is_target(slot)) complete_[&slot] = gradient;
  return gradient;
}

std::vector<Tensor> Walk::apply_rule(Node& node) {
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const GradSlot& output = node.outputs[i];
    if (!context_.grads[i].defined() && is_floating_point(output.options.dtype))
      context_.grads[i] = zeros(output.shape, output.options);
  }
  context_.grad = context_.grads[0];
  if (!node.lists_outputs) context_.grads.clear();
  node.read_saved(context_.saved);
  context_.needed_.clear();
  for (const auto& input : node.inputs) context_.needed_.push_back(is_needed(input.get()));

  std::vector<Tensor> results = [&] {
    const auto unchecked = allow_anomalies();  // A rule is judged by what it returns, not by its steps.
    const ObservedRule observed(node.name);
    return node.rule(context_);
  }();
  if (is_detecting_anomalies())
    refuse_new_anomaly("a gradient", results, node.lists_outputs ? context_.grads : std::vector{context_.grad});
  return results;
}

void Walk::pass_on(const Node& node, std::vector<Tensor> results) {
  require(results.size() == node.inputs.size(), "the gradient rule returned ", results.size(), " gradients for ",
          node.inputs.size(), " inputs");
  for (std::size_t i = 0; i < results.size(); ++i) {
    GradSlot* input = node.inputs[i].get();
    if (!is_needed(input) || !results[i].defined()) continue;
    if (!input->fits(results[i])) {
      fail("the gradient rule returned ", Described{results[i].shape(), results[i].options()}, " for input ", i,
           ", which is ", input->described());
    }
    Tensor& total = growing_[input];
    total = accumulate(std::move(total), std::move(results[i]));
  }
}

/// What is left has reached the leaves, and the targets whose nodes needed no visit.
void Walk::finish() {
  const GradMode mode(create_graph_, {});
  for (auto& [slot, gradient] : growing_) {
    if (is_target(*slot)) complete_[slot] = has_boundary_ ? std::move(gradient) : run_hooks(*slot, std::move(gradient));
  }
  growing_.clear();
}

Tensor Walk::gradient_of(GradSlot* slot) const {
  for (const Gradients* gradients : {&complete_, &growing_}) {
    if (const auto found = gradients->find(slot); found != gradients->end()) return found->second;
  }
  return {};
}

}  // namespace lacuna::detail
