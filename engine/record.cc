#include "lacuna/engine/record.h"

#include <algorithm>

#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/detail/observer.h"
#include "lacuna/engine/modes.h"

namespace lacuna {
namespace {

using namespace detail;

bool is_differentiable(const Tensor& x) { return is_floating_point(impl(x).options.dtype); }
bool has_slot(const Tensor& x) { return x.defined() && impl(x).slot != nullptr; }

void save(Node& node, const Tensor& x, std::span<const Tensor> outs, TensorList inputs) {
  Saved& saved = node.save(x);
  const auto is_x = [&](const Tensor& other) { return other.is_same(x); };
  const auto out = std::ranges::find_if(outs, is_x);
  if (out != outs.end() && is_differentiable(x) && std::ranges::none_of(inputs, is_x)) {
    saved.tensor.slot = nullptr;
    saved.output = static_cast<int>(out - outs.begin());
  }
}

void give_history(Tensor& out, std::shared_ptr<GradSlot> slot, TensorList inputs) {
  TensorImpl& result = unshared(out);  // It may be an input, or have a history already.
  result.slot = std::move(slot);
  result.is_detached = false;
  result.rewrites_seen = result.storage->rewrites;
  const auto shares_memory = [&](const Tensor& input) {
    return input.defined() && impl(input).storage == result.storage;
  };
  result.is_view = result.is_view || std::ranges::any_of(inputs, shares_memory);
}

/// Replaces `outs` by tensors that belong to a new node, which it returns; null if there is nothing to record.
Node* add_node(std::string_view name, std::span<Tensor> outs, TensorList inputs, TensorList saved, GradientRule& rule) {
  if (!is_grad_enabled()) return nullptr;
  for (const Tensor& input : inputs) require_current_history(input);
  if (std::ranges::none_of(inputs, has_slot) || std::ranges::none_of(outs, is_differentiable)) return nullptr;

  const auto node = Link::make<Node>(name, current_call().location, std::move(rule));
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(input.defined() ? impl(input).slot : nullptr);
  node->saved.reserve(saved.size());
  for (const Tensor& x : saved) save(*node, x, outs, inputs);
  node->outputs.reserve(outs.size());
  for (Tensor& out : outs) {
    GradSlot& slot = node->outputs.emplace_back(impl(out), node.get());
    if (is_differentiable(out)) give_history(out, {node, &slot}, inputs);
  }
  return node.get();
}

void record_op(std::string_view name, std::span<Tensor> outs, TensorList inputs, TensorList saved, GradientRule& rule,
               SourceLocation location) {
  const OpScope scope(name, location);
  for (const Tensor& out : outs) require(out.defined(), "the output is undefined");
  Node* node = add_node(name, outs, inputs, saved, rule);
  observe_op(outs, inputs, node);
}

}  // namespace

Tensor record(std::string_view name, Tensor out, TensorList inputs, TensorList saved, GradientRule rule,
              SourceLocation location) {
  if (are_ops_noticed()) record_op(name, {&out, 1}, inputs, saved, rule, location);
  return out;
}

std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outs, TensorList inputs, TensorList saved,
                           GradientRule rule, SourceLocation location) {
  if (are_ops_noticed()) record_op(name, outs, inputs, saved, rule, location);
  return outs;
}

bool RuleContext::needs(int input) const {
  require(input >= 0 && input < std::ssize(needed_), "the gradient rule asks about input ", input, ", but the op has ",
          needed_.size());
  return needed_[input] != 0;
}

void CheckedTensors::refuse(std::size_t index) const {
  fail("the gradient rule reads element ", index, " of a list of ", size(),
       " tensors; saved holds only what record() was given, and grads one for each output");
}

}  // namespace lacuna
