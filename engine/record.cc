#include "lacuna/engine/record.h"

#include <algorithm>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/cuts.h"
#include "lacuna/engine/detail/in_place.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {
namespace {

using namespace detail;

bool is_differentiable(const Tensor& x) { return is_floating_point(impl(x).options.dtype); }

/// The set of leaves behind the inputs: empty if none requires a gradient.
std::uint64_t leaves_behind(TensorList inputs) {
  std::uint64_t leaves = 0;
  for (const Tensor& input : inputs) {
    if (input.defined() && impl(input).slot != nullptr) leaves |= impl(input).slot->leaves;
  }
  return leaves;
}

void save(Node& node, const Tensor& x, std::span<const Tensor> outs, TensorList inputs) {
  static const Saved& nothing = *new Saved;  // Copying it is faster than clearing.
  if (!x.defined()) return node.saved.push_back(nothing);
  Saved& saved = node.saved.emplace_back(impl(x), impl(x).storage->version.load());
  const auto is_x = [&](const Tensor& other) { return other.is_same(x); };
  const auto out = std::ranges::find_if(outs, is_x);
  if (out != outs.end() && is_differentiable(x) && std::ranges::none_of(inputs, is_x)) {
    saved.tensor.slot = nullptr;
    saved.output = static_cast<int>(out - outs.begin());
  }
}

/// Makes `out` a handle of its own, since it may be an input or have a history already.
TensorImpl& unshared(Tensor& out) {
  if (!TensorAccess::is_only_handle(out)) out = TensorAccess::wrap(impl(out));
  return impl(out);
}

void give_history(Tensor& out, std::shared_ptr<GradSlot> slot, TensorList inputs) {
  TensorImpl& result = unshared(out);
  result.slot = std::move(slot);
  result.cuts = cuts_of(inputs);
  const auto shares_memory = [&](const Tensor& input) {
    return input.defined() && impl(input).storage == result.storage;
  };
  result.is_view = result.is_view || std::ranges::any_of(inputs, shares_memory);
}

/// For an op that is not recorded: if an input is learnable, the way back to it ends here.
void leave_constant(std::span<Tensor> outs, TensorList inputs, const ThreadModes& modes) {
  std::shared_ptr<const Cuts> cuts = cuts_of(inputs);
  if (const std::uint64_t leaves = leaves_behind(inputs); leaves != 0) {
    cuts = with_cut(std::move(cuts), modes.grad_enabled ? Cut{CutKind::conversion, current_call().location, leaves}
                                                        : Cut{CutKind::no_grad, modes.grad_mode_location, leaves});
  }
  for (Tensor& out : outs) {
    if (cuts != nullptr && !out.requires_grad()) unshared(out).cuts = cuts;
  }
}

std::unique_ptr<KeptValues> values_of(TensorList inputs, std::span<const Tensor> outs) {
  auto kept = std::make_unique<KeptValues>();
  for (const Tensor& input : inputs) kept->inputs.push_back(input.defined() ? alias(input) : input);
  for (const Tensor& out : outs) kept->outputs.push_back(alias(out));
  return kept;
}

/// Replaces `outs` by tensors that belong to a new node, which it returns; null if there is nothing to record.
Node* add_node(std::string_view name, std::span<Tensor> outs, TensorList inputs, TensorList saved, GradientRule& rule,
               SourceLocation location) {
  const ThreadModes& modes = thread_modes();
  const bool is_in_a_walk = !modes.grad_enabled && modes.grad_mode_location.file == nullptr;
  if (is_in_a_walk && modes.anomaly_scopes == 0) return nullptr;
  const OpScope scope(name, location);
  for (const Tensor& out : outs) require(out.defined(), "the output is undefined");
  if (modes.anomaly_scopes > 0) refuse_new_anomaly("the result", outs, inputs);
  if (modes.on_read != nullptr) {
    (*modes.on_read)(inputs);
    (*modes.on_read)(saved);
  }
  if (modes.grad_enabled) std::ranges::for_each(inputs, require_current_history);
  const std::uint64_t leaves = modes.grad_enabled ? leaves_behind(inputs) : 0;
  if (leaves == 0 || std::ranges::none_of(outs, is_differentiable)) {
    if (!is_in_a_walk) leave_constant(outs, inputs, modes);
    return nullptr;
  }

  const auto node = make_recycled<Node>(name, current_call().location, std::move(rule));
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(input.defined() ? impl(input).slot : nullptr);
  node->saved.reserve(saved.size());
  for (const Tensor& x : saved) save(*node, x, outs, inputs);
  if (modes.keep_values_scopes > 0) node->values = values_of(inputs, outs);
  node->outputs.reserve(outs.size());
  for (Tensor& out : outs) {
    GradSlot& slot = node->outputs.emplace_back(impl(out), node.get(), leaves);
    if (is_differentiable(out)) give_history(out, {node, &slot}, inputs);
  }
  return node.get();
}

}  // namespace

Tensor record(std::string_view name, Tensor out, TensorList inputs, TensorList saved, GradientRule rule,
              SourceLocation location) {
  add_node(name, {&out, 1}, inputs, saved, rule, location);
  return out;
}

std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outs, TensorList inputs, TensorList saved,
                           GradientRule rule, SourceLocation location) {
  if (Node* node = add_node(name, outs, inputs, saved, rule, location)) node->lists_outputs = true;
  return outs;
}

}  // namespace lacuna
