#include "lacuna/engine/record.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/modes.h"

namespace lacuna {
namespace {

using namespace detail;

std::atomic<std::uint64_t> next_order{0};

bool is_differentiable(const Tensor& x) { return is_floating_point(x.dtype()); }

Saved save(const Tensor& x, std::span<const Tensor> outs, const std::vector<Tensor>& inputs) {
  if (!x.defined()) return {};
  Saved saved{.tensor = impl(x), .version = impl(x).storage->version};
  const auto is_x = [&](const Tensor& other) { return other.is_same(x); };
  const auto out = std::ranges::find_if(outs, is_x);
  if (out != outs.end() && is_differentiable(x) && std::ranges::none_of(inputs, is_x)) {
    saved.tensor.slot = nullptr;
    saved.output = static_cast<int>(out - outs.begin());
  }
  return saved;
}

/// A new handle, since `out` may be an input or have a history of its own.
Tensor with_history(const Tensor& out, std::shared_ptr<GradSlot> slot, const std::vector<Tensor>& inputs) {
  TensorImpl result = impl(out);
  result.slot = std::move(slot);
  result.is_view = result.is_view || std::ranges::any_of(inputs, [&](const Tensor& input) {
                     return input.defined() && impl(input).storage == result.storage;
                   });
  return TensorAccess::wrap(std::move(result));
}

/// Replaces `outs` by tensors that belong to a new node, which it returns; null if there is nothing to record.
Node* add_node(std::string_view name, std::span<Tensor> outs, const std::vector<Tensor>& inputs,
               const std::vector<Tensor>& saved, GradientRule rule, SourceLocation location) {
  const OpScope scope(name, location);
  for (const Tensor& out : outs) require_defined(out, "the output");
  if (is_detecting_anomalies()) refuse_new_anomaly("the result", outs, inputs);
  if (!is_grad_enabled()) return nullptr;
  std::ranges::for_each(inputs, require_current_history);
  const auto learns = [](const Tensor& input) { return input.requires_grad(); };
  if (std::ranges::none_of(inputs, learns) || std::ranges::none_of(outs, is_differentiable)) return nullptr;

  const auto node = std::make_shared<Node>();
  node->name = name;
  node->location = current_call().location;
  node->order = next_order++;
  node->rule = std::move(rule);
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(learns(input) ? impl(input).slot : nullptr);
  node->saved.reserve(saved.size());
  for (const Tensor& x : saved) node->saved.push_back(save(x, outs, inputs));
  node->outputs.reserve(outs.size());
  for (Tensor& out : outs) {
    const auto index = static_cast<int>(node->outputs.size());
    node->outputs.push_back({.shape = out.shape(), .options = out.options(), .producer = node.get(), .grad = {}});
    if (is_differentiable(out)) out = with_history(out, node->output_slot(index), inputs);
  }
  return node.get();
}

}  // namespace

Tensor record(std::string_view name, Tensor out, const std::vector<Tensor>& inputs, const std::vector<Tensor>& saved,
              GradientRule rule, SourceLocation location) {
  add_node(name, {&out, 1}, inputs, saved, std::move(rule), location);
  return out;
}

std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outs, const std::vector<Tensor>& inputs,
                           const std::vector<Tensor>& saved, GradientRule rule, SourceLocation location) {
  if (Node* node = add_node(name, outs, inputs, saved, std::move(rule), location)) node->lists_outputs = true;
  return outs;
}

}  // namespace lacuna
