#include "lacuna/inspect/flow.h"

#include <cmath>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/cuts.h"
#include "lacuna/engine/detail/tape_state.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor part_of(const Tensor& x, int dim, std::optional<std::int64_t> position) {
  return position && x.defined() ? select(alias(x), dim, *position) : x;
}

/// One backward pass, and what it shows about a gradient that is missing or not finite.
class Flow {
 public:
  Flow(const Tensor& out, int dim, std::optional<std::int64_t> from) : out_(out), tape_(out) {
    const Tensor seed = zeros_like(out), chosen = part_of(seed, dim, from);
    if (!out.requires_grad()) return;
    Generator generator;
    copy(chosen, randn(chosen.shape(), generator, chosen.options()));
    const auto unchecked = allow_anomalies();
    tape_.rewind(seed);
    while (const std::optional<TapeStep> step = tape_.step()) {
      Norms& norms = norms_.emplace_back();
      for (const Tensor& gradient : step->received) norms.received += norm_of(gradient);
      for (const Tensor& gradient : step->passed) norms.passed.push_back(norm_of(gradient));
    }
  }

  Tensor gradient(const Tensor& x) const { return tape_.grad(x); }

  std::string why_zero(const Tensor& x) const {
    std::string causes;
    const auto add = [&](const std::string& cause) { causes += (causes.empty() ? "" : "; ") + cause; };
    const std::vector<std::size_t> dead =
        ops_before(x, [](double received, double passed) { return received != 0 && passed == 0; });
    for (std::size_t i = 0; i < std::min<std::size_t>(dead.size(), 3); ++i) {
      add(text(tape_[dead[i]].name, " at ", tape_[dead[i]].location, " receives a gradient and passes on only zeros"));
    }
    const std::uint64_t leaves = impl(x).slot->leaves;
    for (const Cut& cut : impl(out_).cuts == nullptr ? std::vector<Cut>() : impl(out_).cuts->places) {
      if ((leaves & ~cut.leaves) == 0) add(text("the way is cut by ", cut));
    }
    if (!causes.empty()) return causes;
    return gradient(x).defined() ? "the gradients that arrive add up to zero"
                                 : "no recorded op leads from it to the output";
  }

  std::string why_not_finite(const Tensor& x) const {
    const std::vector<std::size_t> ops =
        ops_before(x, [](double received, double passed) { return std::isfinite(received) && !std::isfinite(passed); });
    if (ops.empty()) return "the sum of the gradients that arrive overflows";
    return text("it stops being finite in ", tape_[ops[0]].name, " at ", tape_[ops[0]].location);
  }

 private:
  struct Norms {
    double received = 0;
    std::vector<double> passed;
  };

  /// The ops that lead to x, nearest to the output first, for which the test holds on the norms of their gradients.
  std::vector<std::size_t> ops_before(const Tensor& x, bool (*test)(double received, double passed)) const {
    const std::vector<GradSlot*>& slots = TapeState::listing_of(tape_).slots;
    std::vector<bool> follows_x(slots.size());
    for (std::size_t i = 0; i < slots.size(); ++i) follows_x[i] = slots[i] == impl(x).slot.get();
    std::vector<std::size_t> found;
    for (std::size_t op = 0; op < tape_.size(); ++op) {
      const Norms& norms = norms_[tape_.size() - 1 - op];
      std::optional<double> passed;
      for (std::size_t i = 0; i < norms.passed.size(); ++i) {
        if (follows_x[tape_[op].inputs[i]]) passed = passed.value_or(0) + norms.passed[i];
      }
      if (!passed) continue;
      for (const std::size_t output : tape_[op].outputs) follows_x[output] = true;
      if (test(norms.received, *passed)) found.push_back(op);
    }
    return {found.rbegin(), found.rend()};
  }

  Tensor out_;
  Tape tape_;
  std::vector<Norms> norms_;  // For each step.
};

}  // namespace

CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options) {
  const OpScope scope("flows_to");
  require_defined(out, "out");
  require(x.requires_grad(),
          "x does not require a gradient, so none could reach it; call requires_grad(true) before the forward pass");
  part_of(x, options.dim, options.to);  // A bad position is an Error even where nothing arrives.
  const Flow flow(out, options.dim, options.from);
  const double norm = norm_of(part_of(flow.gradient(x), options.dim, options.to));
  if (!std::isfinite(norm)) return {true, "a gradient arrives, but " + flow.why_not_finite(x)};
  if (norm != 0) return {true, "a gradient of norm " + spelled(norm) + " arrives"};
  if (norm_of(flow.gradient(x)) != 0) return {false, "no gradient arrives at that position, though one does at others"};
  return {false, "no gradient arrives: " + flow.why_zero(x)};
}

CheckResult trains_all(const Tensor& loss, const TensorMap& parameters) {
  const OpScope scope("trains_all");
  require_defined(loss, "the loss");
  const Flow flow(loss, 0, std::nullopt);
  std::string faults;
  bool has_learnable = false;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.requires_grad() || parameter.numel() == 0) continue;
    has_learnable = true;
    const double norm = norm_of(flow.gradient(parameter));
    if (norm == 0) faults += text(name, " gets no gradient: ", flow.why_zero(parameter), "\n");
    if (!std::isfinite(norm))
      faults += text(name, " gets a gradient of norm ", spelled(norm), ": ", flow.why_not_finite(parameter), "\n");
  }
  require(has_learnable, "none of the parameters requires a gradient");
  if (faults.empty()) return {true};
  faults.pop_back();
  return {false, faults};
}

}  // namespace lacuna
