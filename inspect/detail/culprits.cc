#include "lacuna/inspect/detail/culprits.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <unordered_map>

#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/backward_pass.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/observers/scopes.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {
namespace {

using Numbers = std::vector<double>;

Tensor recorded(const std::function<Tensor()>& f) {
  const GradMode recording(true);
  const KeepValues keep;
  return f();
}

/// What one op read and made, or how that differs between two calls.
struct OpValues {
  std::string name;
  std::vector<Numbers> inputs = {}, outputs = {};
  bool is_known = true;  ///< An in-place op overwrites the values that a tape keeps.
};

/// For each op on the way to `out`, in the order in which they ran.
std::vector<OpValues> values_behind(const Tensor& out) {
  std::vector<OpValues> ops;
  if (!out.requires_grad()) return ops;
  for (const Node* node : nodes_behind(*impl(out).slot)) {
    OpValues& op = ops.emplace_back(OpValues{.name = node->name, .is_known = node->values != nullptr});
    const auto numbers_of = [&](const Tensor& x) {
      if (!x.defined() || !is_floating_point(x.dtype())) return Numbers();
      op.is_known = op.is_known && impl(x).storage->last_recorded_rewrite <= impl(x).rewrites_seen;
      return x.to_vector<double>();
    };
    if (!op.is_known) continue;
    for (const Tensor& x : node->values->inputs) op.inputs.push_back(numbers_of(x));
    for (const Tensor& x : node->values->outputs) op.outputs.push_back(numbers_of(x));
  }
  std::ranges::reverse(ops);
  return ops;
}

/// Empty if the two calls ran different ops.
std::vector<OpValues> difference(std::vector<OpValues> after, const std::vector<OpValues>& before) {
  const auto subtract = [](std::vector<Numbers>& from, const std::vector<Numbers>& others) {
    if (!std::ranges::equal(from, others, {}, &Numbers::size, &Numbers::size)) return false;
    for (std::size_t i = 0; i < from.size(); ++i) {
      std::ranges::transform(from[i], others[i], from[i].begin(),
                             [](double a, double b) { return std::isfinite(a - b) ? a - b : 0; });
    }
    return true;
  };
  if (!std::ranges::equal(after, before, {}, &OpValues::name, &OpValues::name)) return {};
  for (std::size_t i = 0; i < after.size(); ++i) {
    OpValues& op = after[i];
    op.is_known = op.is_known && subtract(op.inputs, before[i].inputs) && subtract(op.outputs, before[i].outputs);
  }
  return after;
}

/// The memory of an input that changes although the tape takes it for a constant; null if there is none.
const Storage* changing_constant(const Node& node, const OpValues& changes) {
  for (std::size_t i = 0; i < changes.inputs.size(); ++i) {
    if (node.inputs[i] == nullptr && largest_finite(changes.inputs[i]) > 0)
      return impl(node.values->inputs[i]).storage.get();
  }
  return nullptr;
}

std::string constant_of(const Node& reader, const Tensor& out) {
  const std::string cuts = cuts_before(out, 0, &reader);
  return text(" reads a constant that changes with the input", cuts.empty() ? "" : ": ", cuts);
}

double dot(const Tensor& gradient, const Numbers& changes) {
  if (!gradient.defined()) return 0;
  const Numbers slopes = gradient.to_vector<double>();
  double total = 0;
  for (std::size_t i = 0; i < changes.size(); ++i) total += changes[i] == 0 ? 0 : slopes[i] * changes[i];
  return total;
}

/// Whether an element both changes and reaches the leaking output, although it stands at a position that may not
/// change. Which dimension holds the positions is not known, so any reading of the shape that clears it is believed.
bool changes_too_early(const Leak& leak, const std::vector<bool>& may_change, const Numbers& changes,
                       const Tensor& gradient) {
  if (!gradient.defined()) return false;
  const Numbers slopes = gradient.to_vector<double>();
  const double rounding = 1e-4 * largest_finite(changes);
  std::vector<int64_t> carriers;
  for (int64_t i = 0; i < std::ssize(changes); ++i) {
    if (std::abs(changes[i]) > rounding && slopes[i] != 0) carriers.push_back(i);
  }
  for (int dim = 0; dim < gradient.dim() && !carriers.empty(); ++dim) {
    const int64_t inner = product(gradient.shape(), dim + 1, gradient.dim());
    const auto all_stand = [&](int64_t positions, const auto& is_allowed) {
      return gradient.numel() % (inner * positions) == 0 &&
             std::ranges::all_of(carriers, [&](int64_t i) { return is_allowed(i / inner % positions); });
    };
    if (all_stand(leak.x.size(leak.input_dim), [&](int64_t at) { return at == leak.input; }) ||
        all_stand(std::ssize(may_change), [&](int64_t at) { return may_change[at]; }))
      return false;
  }
  return !carriers.empty();
}

}  // namespace

// A right rule keeps gradient times change the same on both sides of its op, whatever gradient it is given. So each op
// is judged alone, and their errors add up to the function's.
std::string cause_of(const WrongSlope& slope) {
  const auto sum_at = [&](double distance) { return recorded([&] { return slope.sum_at(distance); }); };
  const std::vector<OpValues> before = values_behind(sum_at(-slope.step));
  const std::vector<OpValues> changes = difference(values_behind(sum_at(slope.step)), before);
  const Tensor total = sum_at(0);
  if (!total.requires_grad()) return cuts_before(total, 0);
  const BackwardPass pass(total, ones_like(total));
  if (pass.ops.size() != changes.size()) return "";

  // The errors of a harmless detach, as in a stable softmax, cancel when its readers are taken together.
  std::vector<std::pair<std::string, double>> suspects;
  std::unordered_map<const void*, std::size_t> numbers;
  const auto charge = [&](const void* suspect, const std::string& charged_with, double error) {
    const auto [number, is_new] = numbers.try_emplace(suspect, suspects.size());
    if (is_new) suspects.emplace_back(charged_with, 0);
    suspects[number->second].second += error / (2 * slope.step);
  };
  for (std::size_t at = 0; at < changes.size(); ++at) {
    const auto& [node, passed] = pass.ops[at];
    const OpValues& own = changes[at];
    if (!own.is_known) continue;
    double error = 0;
    for (std::size_t i = 0; i < own.outputs.size(); ++i) error += dot(pass.gradient(&node->outputs[i]), own.outputs[i]);
    for (std::size_t i = 0; i < passed.size(); ++i) {
      const GradSlot* input = node->inputs[i].get();
      if (input == nullptr) continue;
      error -= dot(passed[i], own.inputs[i]);
      if (input->hooks == nullptr) continue;
      const double after_hooks = numbers.contains(input) ? 0 : dot(pass.gradient(input), own.inputs[i]);
      charge(input, "a hook changes the gradient of an input of " + place_of(*node),
             dot(passed[i], own.inputs[i]) - after_hooks);
    }
    if (const Storage* constant = changing_constant(*node, own)) {
      charge(constant, place_of(*node) + constant_of(*node, total), error);
    } else {
      charge(node, text("the gradient rule of ", place_of(*node), " is wrong"), error);
    }
  }
  const auto worst = std::ranges::max_element(suspects, {}, [](const auto& each) { return std::abs(each.second); });
  constexpr double kLeastShare = 0.05;  // One wrong op may be called many times.
  return worst != suspects.end() && std::abs(worst->second) > kLeastShare * std::abs(slope.error) ? worst->first : "";
}

std::string cause_of_nan(const Tensor& out) {
  const BackwardPass pass(out, ones_like(out));
  for (const auto& [node, passed] : std::views::reverse(pass.ops)) {
    for (std::size_t i = 0; i < passed.size(); ++i) {
      if (node->inputs[i] != nullptr && !std::isfinite(norm_of(passed[i])))
        return "it stops being finite in " + place_of(*node);
    }
  }
  return "";
}

// It follows the early change back from the output. Going forward would stop at a harmless flip or slice.
std::string cause_of(const Leak& leak) {
  const std::vector<OpValues> before = values_behind(recorded([&] { return leak.f(leak.changed); }));
  const Tensor out = recorded([&] { return leak.f(leak.x); });
  if (!out.requires_grad()) return "";
  const std::vector<OpValues> changes = difference(values_behind(out), before);
  const Tensor seed = zeros_like(out), at_output = narrowed(seed, leak.output_dim, leak.output, 1);
  Generator generator;
  copy(at_output, randn(at_output.shape(), generator, at_output.options()));
  const BackwardPass pass(out, seed);
  if (pass.ops.size() != changes.size()) return "";

  const auto may_change = to_dense(slice(leak.allowed, 1, leak.input, leak.input + 1)).to_vector<bool>();
  const Node* suspect = impl(out).slot->producer;
  for (std::size_t at = changes.size(); at-- > 0;) {
    const auto& [node, passed] = pass.ops[at];
    if (node != suspect) continue;
    if (!changes[at].is_known) return "";
    for (std::size_t i = 0; i < passed.size() && suspect == node; ++i) {
      const Node* producer = node->inputs[i] == nullptr ? nullptr : node->inputs[i]->producer;
      if (producer != nullptr && changes_too_early(leak, may_change, changes[at].inputs[i], passed[i]))
        suspect = producer;
    }
    if (suspect != node) continue;
    const bool is_cut = changing_constant(*node, changes[at]) != nullptr;
    return text("the leak begins in ", place_of(*node), is_cut ? ", which" + constant_of(*node, out) : "");
  }
  return "";
}

}  // namespace lacuna::detail
