#include "lacuna/engine/detail/walk.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/detail/observer.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/sparse_gradient.h"

namespace lacuna::detail {
namespace {

constinit thread_local Walk* running = nullptr;

std::shared_ptr<GradSlot> checked_root(const Tensor& out) {
  require_defined(out, "out");
  require(
      out.requires_grad(), "out does not require a gradient: no learnable tensor leads to it, or it was computed ",
      "under NoGrad or from a detach(). A parameter stays learnable only if it is updated in place, as by w -= step");
  require_current_history(out);
  return impl(out).slot;
}

Tensor checked_seed(const Tensor& out, const Tensor& seed) {
  if (!seed.defined()) {
    require(out.numel() == 1, "out has shape ", out.shape(), "; reduce it to one element, or give a seed");
    return ones_like(out);
  }
  const GradSlot& slot = *impl(out).slot;
  require(slot.fits(seed), "the seed is ", Described{seed.shape(), seed.options()}, " but out is ", slot.described());
  return seed;
}

/// Which nodes lie between the root and the targets, and so which gradients are needed.
class Selection {
 public:
  Selection(const GradSlot& root, const Targets& targets) : kind_(targets.kind) {
    uint64_t earliest = is_listed() ? UINT64_MAX : 0;
    for (const Tensor& target : targets.list) {
      const GradSlot* slot = impl(target).slot.get();
      listed_.insert(slot);
      earliest = std::min(earliest, slot->producer == nullptr ? 0 : slot->producer->order);
    }
    nodes = nodes_behind(root, earliest);
    if (!is_listed()) return;
    for (const Node* node : std::views::reverse(nodes)) {
      if (std::ranges::any_of(node->inputs, [&](const auto& input) { return is_needed(input.get()); }))
        leads_to_target_.insert(node);
    }
    std::erase_if(nodes, [&](const Node* node) { return !visits(node); });
  }

  bool visits(const Node* node) const { return is_listed() ? leads_to_target_.contains(node) : node != nullptr; }

  bool is_target(const GradSlot& slot) const {
    if (is_listed()) return listed_.contains(&slot);
    return kind_ == Targets::Kind::all || slot.producer == nullptr || slot.retains;
  }

  bool is_needed(const GradSlot* slot) const {
    if (slot == nullptr || slot->state == GradSlot::State::frozen) return false;
    require(slot->state != GradSlot::State::replaced,
            "Module::to has converted a parameter since the forward pass; run that again");
    return visits(slot->producer) || is_target(*slot);
  }

  std::vector<Node*> nodes;

 private:
  bool is_listed() const { return kind_ == Targets::Kind::listed; }

  const Targets::Kind kind_;
  std::unordered_set<const GradSlot*> listed_;
  std::unordered_set<const Node*> leads_to_target_;
};

}  // namespace

Walk::Walk(const Tensor& out, const GradOptions& options, const Targets& targets)
    : retain_graph_(options.retain_graph || options.create_graph),
      recording_(options.create_graph ? Recording::on : Recording::off_in_a_walk),
      root_(checked_root(out)) {
  Tensor seed = checked_seed(out, options.seed);
  Selection selection(*root_, targets);
  nodes_ = std::move(selection.nodes);
  destinations_.reserve(2 * nodes_.size());
  edges_.reserve(2 * nodes_.size());
  const auto expect_part = [&](const std::shared_ptr<GradSlot>& slot) -> Destination* {
    if (!selection.is_needed(slot.get())) return nullptr;
    const auto [entry, is_new] = destinations_.try_emplace(slot.get(), &slot);
    Destination& destination = entry->second;
    if (is_new) {
      destination.is_target = selection.is_target(*slot);
      destination.is_open_end = !selection.visits(slot->producer);
    }
    destination.sum.expect_part(), ++destination.parts;
    return &destination;
  };
  for (const Node* node : nodes_) {
    node->require_intact();
    require(node->rule != nullptr, node->name, ", recorded at ", node->location, ", has no gradient rule");
    for (const auto& input : node->inputs) edges_.push_back(expect_part(input));
  }

  if (Destination* start = expect_part(root_)) {
    const Override mode(thread_modes().recording, recording_);
    start->sum.add(std::move(seed), root_->options.dtype);
    if (start->is_open_end) complete(*start);
  }
}

void Walk::run() {
  const Override unstepped(running, this);
  while (next_node_ < nodes_.size()) {
    if (Region* region = nodes_[next_node_]->region.get()) {
      region->run([&] {
        while (next_node_ < nodes_.size() && nodes_[next_node_]->region.get() == region) step();
      });
    } else {
      step();
    }
  }
}

void Walk::step(std::vector<Tensor>* passed) {
  Node& node = *nodes_[next_node_++];
  const std::span inputs(edges_.data() + next_edge_, node.inputs.size());
  next_edge_ += inputs.size();
  const Override mode(thread_modes().recording, recording_);
  // Errors and new nodes carry the name and line of the op whose rule is running.
  const Override caller(current_call(), Call{node.name, node.location});

  for (const GradSlot& output : node.outputs) context_.grads.push_back(take_gradient(output));
  node.require_intact();  // Again, since a hook or the caller may have run in between.
  const bool has_work = std::ranges::any_of(context_.grads, &Tensor::defined) &&
                        std::ranges::any_of(inputs, [](const Destination* input) { return input != nullptr; });
  std::vector<Tensor> results = has_work ? apply_rule(node, inputs) : std::vector<Tensor>(inputs.size());
  context_.grad = {};
  context_.grads.clear();
  context_.saved.clear();
  if (passed != nullptr) *passed = results;

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] != nullptr) inputs[i]->sum.add(std::move(results[i]), node.inputs[i]->options.dtype);
  }
  if (!retain_graph_) node.free();
  if (!recomputed_.empty()) recomputed_.erase(recomputed_.upper_bound(node.order), recomputed_.end());
  for (Destination* input : inputs) {
    if (input != nullptr && input->is_open_end && input->sum.is_complete()) complete(*input);
  }
}

/// Each tensor that a checkpoint has dropped is handed out once, and the first calls the checkpoint's function.
Tensor Walk::read_saved(Node& node, const Saved& saved) {
  if (saved.recipe == nullptr) return node.read(saved);
  Node& arguments = *saved.recipe->arguments;
  if (!recomputed_.contains(arguments.order)) {
    const Override caller(current_call(), Call{arguments.name, arguments.location});
    arguments.require_intact();
    std::vector<Tensor> inputs;
    for (const Saved& item : arguments.saved) inputs.push_back(read_saved(arguments, item));
    recomputed_.emplace(arguments.order, saved.recipe->follow(std::move(inputs)));
  }
  return node.read(saved, std::move(recomputed_.at(arguments.order)[saved.position]));
}

Tensor Walk::take_gradient(const GradSlot& slot) {
  const auto found = destinations_.find(&slot);
  return found == destinations_.end() ? Tensor() : complete(found->second);
}

/// Runs the hooks on a sum that has all its parts, and keeps the result if it is a target's.
Tensor Walk::complete(Destination& destination) {
  destination.is_open_end = false;
  Tensor gradient = destination.sum.take();
  if (!gradient.defined()) return gradient;
  if ((*destination.slot)->hooks != nullptr) gradient = run_hooks(**destination.slot, std::move(gradient));
  if (destination.is_target) {
    destination.sum.set(gradient);
    reached_.push_back(*destination.slot);
  }
  return gradient;
}

std::vector<Tensor> Walk::apply_rule(Node& node, std::span<Destination* const> inputs) {
  // What only this step holds may be overwritten. The rest is lent.
  lent_.storages.clear();
  const auto lend_if_shared = [&](const Tensor& x, int own_holders) {
    if (x.defined() && (!TensorAccess::is_only_handle(x) || impl(x).storage.use_count() > own_holders))
      lent_.storages.push_back(impl(x).storage.get());
  };
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const GradSlot& output = node.outputs[i];
    if (!context_.grads[i].defined() && is_floating_point(output.options.dtype))
      context_.grads[i] = zeros(output.shape, output.options);
    lend_if_shared(context_.grads[i], 1);
  }
  context_.grad = context_.grads[0];
  for (const Saved& item : node.saved) {
    context_.saved.push_back(read_saved(node, item));
    lend_if_shared(context_.saved.back(), item.recipe == nullptr ? 2 : 1);
  }
  context_.needed_.clear();
  for (const Destination* input : inputs) context_.needed_.push_back(input != nullptr);

  inputs_ = inputs;
  const Override lending(thread_modes().lent, &lent_);
  std::vector<Tensor> results = run_observed(node, context_);
  require(results.size() == inputs.size(), "the gradient rule returned ", results.size(), " gradients for ",
          inputs.size(), " inputs");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] == nullptr || !results[i].defined() || node.inputs[i]->fits(results[i])) continue;
    fail("the gradient rule returned ", Described{results[i].shape(), results[i].options()}, " for input ", i,
         ", which is ", node.inputs[i]->described());
  }
  return results;
}

Walk* Walk::unwatched(const RuleContext& context) {
  const bool is_plain = !is_grad_enabled() && !is_detecting_anomalies();
  return is_plain && running != nullptr && &running->context_ == &context ? running : nullptr;
}

Tensor take_gradient_so_far(const RuleContext& context, int input) {
  constexpr int kMostRoundings = 4;  // A longer sum of 16-bit parts stays in float32.
  const Walk* walk = Walk::unwatched(context);
  Walk::Destination* to = walk == nullptr ? nullptr : walk->inputs_[input];
  if (to == nullptr || !to->sum.value().defined()) return {};
  const Tensor& sum = to->sum.value();
  const DType dtype = (*to->slot)->options.dtype;
  const bool suits = sum.dtype() == dtype && sum.is_contiguous() && !impl(sum).storage->is_pending() &&
                     SparseGradient::of(sum) == nullptr &&
                     (to->parts <= kMostRoundings || dtype == compute_dtype(dtype));
  return suits ? to->sum.take() : Tensor();
}

bool is_last_use(const RuleContext& context, const Tensor& saved) {
  const Walk* walk = Walk::unwatched(context);
  return walk != nullptr && !walk->retain_graph_ &&
         std::ranges::count(walk->lent_.storages, impl(saved).storage.get()) == 0;
}

const Tensor& Walk::gradient_of(const GradSlot* slot) const {
  static const Tensor& none = *new Tensor;
  const auto found = destinations_.find(slot);
  return found == destinations_.end() ? none : found->second.sum.value();
}

}  // namespace lacuna::detail
