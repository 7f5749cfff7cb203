#include "lacuna/inspect/health.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "lacuna/inspect/detail/gradient_causes.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/tensor/detail/table.h"

namespace lacuna {

using namespace detail;

namespace {

struct Finding {
  std::string fault = {};  ///< Empty for a note, which does not fail the check.
  std::string line = {};
  std::string place = {};  ///< Findings with the same fault and place share a line.
};

class Examination {
 public:
  Examination(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options)
      : options_(options), pass_(loss, ones_like(loss)), shaken_(shaken_pass(loss, ones_like(loss))) {
    for (const Tensor& input : options.inputs) known_.insert(impl(input).slot.get());
    for (const auto& [name, x] : options.frozen) {
      frozen_.insert(&impl(x));
      known_.insert(impl(x).slot.get());
      if (x.requires_grad()) findings_.push_back({"learnable", name + " is meant to be frozen, but is learnable"});
    }
    for (const auto& [name, x] : in_forward_order(parameters)) measure(name, x);
    for (ParameterHealth& row : report.parameters) judge(row, parameters.at(row.name));
    if (!has_judged_)
      findings_.push_back({"frozen", "every parameter is empty or listed as frozen, so the loss trains nothing"});
    find_unlisted_leaves();
    give_verdict();
  }

  HealthReport report;

 private:
  std::vector<std::pair<std::string, Tensor>> in_forward_order(const TensorMap& parameters) const {
    std::unordered_map<const GradSlot*, std::size_t> first_use;
    for (const BackwardPass::Op& op : pass_.ops) {
      for (const auto& input : op.node->inputs) {
        if (input != nullptr) first_use.try_emplace(input.get(), first_use.size());
      }
    }
    std::vector<std::pair<std::string, Tensor>> list(parameters.begin(), parameters.end());
    std::ranges::stable_sort(list, {}, [&](const auto& named) {
      const auto found = first_use.find(impl(named.second).slot.get());
      return found == first_use.end() ? SIZE_MAX : found->second;
    });
    return list;
  }

  void measure(const std::string& name, const Tensor& x) {
    const Tensor gradient = pass_.gradient(x);
    const ParameterHealth row{name, x.shape(), norm_of(x), norm_of(gradient), idle_share(gradient, 0)};
    known_.insert(impl(x).slot.get());
    largest_ = std::max(largest_, row.gradient_norm);
    if (row.weight_norm == 0 && row.gradient_norm > 0) leaving_zero_[impl(x).slot.get()] = name;
    report.parameters.push_back(row);
  }

  void judge(ParameterHealth& row, const Tensor& x) {
    if (x.numel() == 0 || frozen_.contains(&impl(x))) return;
    has_judged_ = true;
    Finding finding = finding_on(x, row.gradient_norm);
    if (finding.line.empty()) return;
    row.fault = finding.fault;
    finding.line.insert(0, row.name);
    findings_.push_back(finding);
  }

  Finding finding_on(const Tensor& x, double norm) const {
    if (!x.requires_grad()) return {"frozen", " is frozen; if it is meant to be, list it in .frozen"};
    if (norm == 0) {
      if (const std::string zeros = zeros_before(x); !zeros.empty())
        return {"", text(" gets no gradient until ", zeros, " has moved from zero; check again after a step")};
      return {"no gradient", " gets no gradient: " + why_zero(pass_, x)};
    }
    const std::string gets = " gets a gradient of norm " + spelled(norm, 2);
    if (!std::isfinite(norm)) return {"not finite", text(gets, ": ", why_not_finite(pass_, x))};
    const auto blaming = [](const char* fault, const std::string& start, const Blame& blame) {
      return Finding{fault, start + blame.explanation, blame.place};
    };
    if (is_rounding_error(pass_.gradient(x), shaken_.gradient(x))) {
      return {"rounding error", text(gets, ", which is only rounding error, so the loss does not depend on it",
                                     why_small(pass_, x).explanation)};
    }
    if (norm > options_.most_norm) return blaming("explodes", gets + ", which has exploded", why_large(pass_, x));
    if (norm < options_.least_norm) return blaming("vanishes", gets + ", which has vanished", why_small(pass_, x));
    // Beside a gradient that has exploded, a healthy one would look tiny.
    if (largest_ <= options_.most_norm && norm < options_.least_share * largest_) {
      return blaming("vanishes", text(gets, ", which has vanished beside the largest, ", spelled(largest_, 2)),
                     why_small(pass_, x));
    }
    const Blame idle = why_rows_are_idle(pass_, x, options_.most_dead);
    return idle.place.empty() ? Finding() : blaming("idle rows", " gets no gradient in ", idle);
  }

  /// A parameter that starts at zero, as LoRA's does, if such ones are all that stop x's gradient.
  std::string zeros_before(const Tensor& x) const {
    std::string name;
    for (const std::vector<const GradSlot*>& leaves : leaves_where_it_stops(pass_, x)) {
      const auto zero =
          std::ranges::find_if(leaves, [&](const GradSlot* leaf) { return leaving_zero_.contains(leaf); });
      if (zero == leaves.end()) return "";
      name = leaving_zero_.at(*zero);
    }
    return name;
  }

  void find_unlisted_leaves() {
    for (const BackwardPass::Op& op : pass_.ops) {
      for (const auto& slot : op.node->inputs) {
        if (slot == nullptr || slot->producer != nullptr || slot->state != GradSlot::State::learnable) continue;
        if (!known_.insert(slot.get()).second) continue;
        findings_.push_back({"unlisted", text("a learnable leaf of shape ", slot->shape, ", which ", op.node->name,
                                              " reads at ", op.node->location,
                                              ", is not among the parameters; register it with add_parameter or "
                                              "add_module, or list it in .inputs")});
      }
    }
  }

  void give_verdict() {
    CheckResult& verdict = report.verdict;
    verdict.passed = std::ranges::all_of(findings_, [](const Finding& each) { return each.fault.empty(); });
    std::map<std::string, int> alike;
    for (const Finding& finding : findings_) ++alike[finding.fault + finding.place];
    for (const auto& [fault, line, place] : findings_) {
      const int count = place.empty() ? 1 : std::exchange(alike[fault + place], 0);
      if (count == 0) continue;
      verdict.message +=
          text(verdict.message.empty() ? "" : "\n", line, count > 1 ? text(" (and ", count - 1, " more like it)") : "");
    }
  }

  const TrainingCheckOptions& options_;
  const BackwardPass pass_, shaken_;
  std::unordered_set<const TensorImpl*> frozen_;
  std::unordered_set<const GradSlot*> known_;
  std::unordered_map<const GradSlot*, std::string> leaving_zero_;
  double largest_ = 0;
  bool has_judged_ = false;
  std::vector<Finding> findings_;
};

}  // namespace

HealthReport health_report(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options) {
  const OpScope scope("health_report");
  require_float(loss, "the loss");
  require(loss.numel() == 1, "the loss must have one element, but its shape is ", loss.shape());
  require(!parameters.empty(), "there are no parameters");
  for (const auto& [name, parameter] : parameters) require_defined(parameter, name.c_str());
  require(options.least_norm >= 0 && options.most_norm >= options.least_norm,
          "least_norm must not be negative or above most_norm, but they are ", options.least_norm, " and ",
          options.most_norm);
  require_probability(options.least_share, "least_share");
  require_probability(options.most_dead, "most_dead");
  return Examination(loss, parameters, options).report;
}

CheckResult trains_exactly(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options) {
  const OpScope scope("trains_exactly");
  return health_report(loss, parameters, options).verdict;
}

std::ostream& operator<<(std::ostream& stream, const HealthReport& report) {
  std::vector<std::vector<std::string>> rows{{"parameter", "shape", "weight", "gradient", "idle rows", "fault"}};
  for (const ParameterHealth& row : report.parameters) {
    rows.push_back({row.name, text(row.shape), spelled(row.weight_norm, 2), spelled(row.gradient_norm, 2),
                    spelled(100 * row.idle_rows, 3) + "%", row.fault});
  }
  print_table(stream, rows);
  return stream << report.verdict << '\n';
}

}  // namespace lacuna
