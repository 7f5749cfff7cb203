#include "lacuna/inspect/flow.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "lacuna/engine/hooks.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/detail/tape_listing.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/observers/detail/cuts.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor part_of(const Tensor& x, int dim, std::optional<int64_t> position) {
  return position && x.defined() ? select(alias(x), dim, *position) : x;
}

Tensor random_seed(const Tensor& out, int dim, std::optional<int64_t> from) {
  const Tensor seed = zeros_like(out), chosen = part_of(seed, dim, from);
  Generator generator;
  if (out.requires_grad()) copy(chosen, randn(chosen.shape(), generator, chosen.options()));
  return seed;
}

/// While it lives, each gradient between the ops of a tape is changed at random in its last digits. That hardly moves
/// a true gradient, but it swamps one that is what rounding has left of terms that cancel.
class Jitter {
 public:
  explicit Jitter(const Tape& tape) {
    const auto shake = [this](const Tensor& gradient) {
      const double size = std::exp2(-0.8 * mantissa_digits(gradient.dtype()));  // The last fifth of the digits.
      return gradient * (1 + size * randn(gradient.shape(), generator_, gradient.options()));
    };
    for (Node* node : tape.impl().nodes) {
      for (GradSlot& output : node->outputs) {
        if (!is_floating_point(output.options.dtype)) continue;
        // A tape does not keep its tensors, but a hook needs only their slots.
        const Tensor stand_in = empty({0});
        impl(stand_in).slot = {node->shared_from_this(), &output};
        hooks_.push_back(register_hook(stand_in, shake));
      }
    }
  }
  Jitter(const Jitter&) = delete;
  Jitter& operator=(const Jitter&) = delete;
  ~Jitter() {
    for (HookHandle& hook : hooks_) hook.remove();
  }

 private:
  Generator generator_;
  std::vector<HookHandle> hooks_;
};

/// One backward pass, and what it shows about a gradient that is missing, tiny or not finite.
class Flow {
 public:
  Flow(const Tensor& out, const Tensor& seed) : out_(out), tape_(out) {
    if (!out.requires_grad()) return;
    const auto unchecked = allow_anomalies();
    tape_.rewind(seed);
    while (const std::optional<TapeStep> step = tape_.step()) {
      Norms& norms = norms_.emplace_back();
      for (const Tensor& gradient : step->received) norms.received += norm_of(gradient);
      for (const Tensor& gradient : step->passed) norms.passed.push_back(norm_of(gradient));
    }
  }

  Tensor gradient(const Tensor& x) const { return tape_.grad(x); }
  const Tape& tape() const { return tape_; }

  /// Empty if x's gradient is finite and not zero.
  std::string fault(const std::string& name, const Tensor& x) const {
    const double norm = norm_of(gradient(x));
    if (norm == 0) return text(name, " gets no gradient: ", why_zero(x), "\n");
    return std::isfinite(norm) ? ""
                               : text(name, " gets a gradient of norm ", spelled(norm), ": ", why_not_finite(x), "\n");
  }

  std::string where_it_shrinks(const Tensor& x) const {
    const std::vector<Passage> passages =
        ops_before(x, [](double received, double /*passed*/) { return received > 0; });
    const auto worst = std::ranges::min_element(passages, {}, &Passage::factor);
    if (worst == passages.end()) return "";
    return text("; it shrinks most in ", place(*worst), ", by a factor of ", spelled(worst->factor, 2));
  }

  std::string why_zero(const Tensor& x) const {
    std::string causes;
    const auto add = [&](const std::string& cause) { causes += (causes.empty() ? "" : "; ") + cause; };
    const std::vector<Passage> dead =
        ops_before(x, [](double received, double passed) { return received != 0 && passed == 0; });
    for (std::size_t i = 0; i < std::min<std::size_t>(dead.size(), 3); ++i) {
      add(text(place(dead[i]), " receives a gradient and passes on only zeros"));
    }
    const uint64_t leaves = impl(x).slot->leaves;
    for (const Cut& cut : impl(out_).cuts == nullptr ? std::vector<Cut>() : impl(out_).cuts->places) {
      if ((leaves & ~cut.leaves) == 0) add(text("the way is cut by ", cut));
    }
    if (!causes.empty()) return causes;
    return gradient(x).defined() ? "the gradients that arrive add up to zero"
                                 : "no recorded op leads from it to the output";
  }

  std::string why_not_finite(const Tensor& x) const {
    const std::vector<Passage> ops =
        ops_before(x, [](double received, double passed) { return std::isfinite(received) && !std::isfinite(passed); });
    if (ops.empty()) return "the sum of the gradients that arrive overflows";
    return text("it stops being finite in ", place(ops[0]));
  }

 private:
  struct Norms {
    double received = 0;
    std::vector<double> passed;
  };

  /// An op, and the norm of what it passes on towards some tensor over that of what it receives.
  struct Passage {
    std::size_t op;
    double factor;
  };

  std::string place(const Passage& passage) const {
    return text(tape_[passage.op].name, " at ", tape_[passage.op].location);
  }

  /// The ops that lead to x, nearest to the output first, for which the test holds on the norms of their gradients.
  std::vector<Passage> ops_before(const Tensor& x, bool (*test)(double received, double passed)) const {
    const std::vector<GradSlot*>& slots = tape_.impl().slots;
    std::vector<bool> follows_x(slots.size());
    for (std::size_t i = 0; i < slots.size(); ++i) follows_x[i] = slots[i] == impl(x).slot.get();
    std::vector<Passage> found;
    for (std::size_t op = 0; op < tape_.size(); ++op) {
      const Norms& norms = norms_[tape_.size() - 1 - op];
      std::optional<double> passed;
      for (std::size_t i = 0; i < norms.passed.size(); ++i) {
        if (follows_x[tape_[op].inputs[i]]) passed = passed.value_or(0) + norms.passed[i];
      }
      if (!passed) continue;
      for (const std::size_t output : tape_[op].outputs) follows_x[output] = true;
      if (test(norms.received, *passed)) found.push_back({op, *passed / norms.received});
    }
    return {found.rbegin(), found.rend()};
  }

  Tensor out_;
  Tape tape_;
  std::vector<Norms> norms_;  // For each step.
};

/// A line for each learnable leaf on the tape that is not known.
std::string unlisted_leaves(const Tape& tape, std::unordered_set<const GradSlot*> known) {
  std::string faults;
  for (const TapeEntry& entry : tape) {
    for (const std::size_t input : entry.inputs) {
      const GradSlot* slot = tape.impl().slots[input];
      if (slot == nullptr || slot->producer != nullptr || slot->state != GradSlot::State::learnable) continue;
      if (!known.insert(slot).second) continue;
      faults += text("a learnable leaf of shape ", slot->shape, ", which ", entry.name, " reads at ", entry.location,
                     ", is not among the parameters; register it with add_parameter or add_module, or list it in "
                     ".inputs\n");
    }
  }
  return faults;
}

/// `shaken` is the same gradient under a Jitter.
bool is_rounding_error(const Tensor& gradient, const Tensor& shaken) {
  return norm_of(shaken - gradient) > norm_of(gradient) / 2;
}

CheckResult verdict_on(std::string faults) {
  if (faults.empty()) return {true};
  faults.pop_back();
  return {false, faults};
}

}  // namespace

CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options) {
  const OpScope scope("flows_to");
  require_defined(out, "out");
  require(x.requires_grad(),
          "x does not require a gradient, so none could reach it; call requires_grad(true) before the forward pass");
  const int dim = options.dim.value_or(usual_input_dim(x));
  part_of(x, dim, options.to);  // A bad position is an Error even where nothing arrives.
  const Tensor seed = random_seed(out, options.dim.value_or(usual_output_dim(out, x, dim)), options.from);
  const Flow flow(out, seed);
  const Tensor arrived = part_of(flow.gradient(x), dim, options.to);
  const double norm = norm_of(arrived);
  // Zero times infinity is NaN, so this says neither that a gradient flows nor that none does.
  if (!std::isfinite(norm)) fail("the gradient of x is not finite: ", flow.why_not_finite(x));
  if (norm != 0) {
    const Jitter jitter(flow.tape());
    if (is_rounding_error(arrived, part_of(Flow(out, seed).gradient(x), dim, options.to)))
      return {false, text("only rounding error arrives, of norm ", spelled(norm, 2), flow.where_it_shrinks(x))};
    return {true, "a gradient of norm " + spelled(norm) + " arrives"};
  }
  if (norm_of(flow.gradient(x)) != 0) return {false, "no gradient arrives at that position, though one does at others"};
  return {false, "no gradient arrives: " + flow.why_zero(x)};
}

CheckResult trains_exactly(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options) {
  const OpScope scope("trains_exactly");
  require_float(loss, "the loss");
  require(loss.numel() == 1, "the loss must have one element, but its shape is ", loss.shape());
  require(!parameters.empty(), "there are no parameters");
  require(options.least_norm >= 0, "least_norm must not be negative, but is ", options.least_norm);
  const Flow flow(loss, ones_like(loss));
  const Jitter jitter(flow.tape());
  const Flow shaken(loss, ones_like(loss));

  std::string faults;
  std::unordered_set<const TensorImpl*> frozen;
  std::unordered_set<const GradSlot*> known;
  for (const Tensor& input : options.inputs) known.insert(impl(input).slot.get());
  for (const auto& [name, parameter] : options.frozen) {
    frozen.insert(&impl(parameter));
    known.insert(impl(parameter).slot.get());
    if (parameter.requires_grad()) faults += name + " is meant to be frozen, but is learnable\n";
  }
  const auto fault_of = [&](const std::string& name, const Tensor& parameter) {
    if (!parameter.requires_grad()) return name + " is frozen; if it is meant to be, list it in .frozen\n";
    if (std::string fault = flow.fault(name, parameter); !fault.empty()) return fault;
    const Tensor gradient = flow.gradient(parameter);
    const double norm = norm_of(gradient);
    const bool is_noise = is_rounding_error(gradient, shaken.gradient(parameter));
    if (!is_noise && norm >= options.least_norm) return std::string();
    return text(name, " gets a gradient of norm ", spelled(norm, 2),
                is_noise ? ", which is only rounding error, so the loss does not depend on it" : ", which has vanished",
                flow.where_it_shrinks(parameter), "\n");
  };
  bool has_checked = false;
  for (const auto& [name, parameter] : parameters) {
    known.insert(impl(parameter).slot.get());
    if (parameter.numel() == 0 || frozen.contains(&impl(parameter))) continue;
    has_checked = true;
    faults += fault_of(name, parameter);
  }
  if (!has_checked) faults += "every parameter is empty or listed as frozen, so the loss trains nothing\n";
  return verdict_on(faults + unlisted_leaves(flow.tape(), known));
}

CheckResult is_frozen(const TensorMap& parameters) {
  const OpScope scope("is_frozen");
  require(!parameters.empty(), "there are no parameters");
  std::string faults;
  for (const auto& [name, parameter] : parameters) {
    require_defined(parameter, name.c_str());
    if (parameter.requires_grad()) faults += name + " is learnable\n";
  }
  return verdict_on(faults);
}

CheckResult is_frozen(const Tensor& parameter) { return is_frozen(TensorMap{{"the tensor", parameter}}); }

}  // namespace lacuna
