#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <span>

#include "lacuna/inspect/detail/culprits.h"
#include "lacuna/inspect/detail/slope_judge.h"
#include "lacuna/inspect/gradcheck.h"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail {

/// What messages call the tensors. Outputs without a name are numbered.
struct SlopeNames {
  std::vector<std::string> inputs, outputs = {};
  bool notes_zero_slopes = true;  ///< Second derivatives are often zero.
};

/// Judges the first derivatives of a function with respect to the inputs that require a gradient.
class SlopeCheck {
 public:
  SlopeCheck(const SlopeProbe::Function& function, const std::vector<Tensor>& inputs, const SlopeNames& names,
             const GradcheckOptions& options)
      : probe_(function, inputs, options.dtype),
        inputs_(inputs),
        names_(names),
        options_(options),
        stream_{split_mix(options.seed, 0)},
        judge_(probe_, limits_for(options)) {}

  CheckResult run() {
    const Numbers outputs = probe_.outputs_at({}, 0);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (std::isnan(outputs[i])) return {false, output_name(i) + " is NaN"};
      judge_.weights.push_back(std::isinf(outputs[i]) ? 0 : random_factor());
    }
    try {
      judge_.gradients = probe_.gradients_at({}, 0, judge_.weights);
    } catch (const Error& error) {
      return {false, error.what()};
    }
    SlopeLimits& limits = judge_.limits;
    if (!options_.atol) {
      // A slope of zero comes out as the rounding error of terms, which are about as large as the outputs or slopes.
      const double share = options_.dtype == DType::f64 ? 2e-9 : 1e-5;
      limits.most_noise = limits.atol;
      limits.most_hidden = 1e-3 * largest_slope();
      limits.atol = std::min(limits.atol, share * std::max(largest_finite(outputs), largest_slope()));
    }
    if (!judge_.agree(0, probe_.difference({}, -limits.step, limits.step, judge_.weights))) {
      return {false, "the function gives different results for the same inputs"};
    }
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (const Failure failure = check_input(input)) return {false, *failure};
    }
    if (const Failure failure = check_ties()) return {false, *failure};
    if (const Failure failure = check_strided_upstream()) return {false, *failure};
    if (judge_.has_seen_rounding && !judge_.has_seen_slope)
      return {false, "the outputs' rounding errors hide every slope; use smaller outputs, or a longer step"};
    if (!judge_.has_seen_slope || (largest_slope() == 0 && !has_checked_nearby_))
      return {false, "every slope is zero at this point, so there is no slope to check"};
    return {true, notes_};
  }

  bool has_named_a_cause() const { return has_named_a_cause_; }

 private:
  using Verdict = SlopeJudge::Verdict;
  using Failure = std::optional<std::string>;

  /// A power of two near the element's size, if that is above 1.
  static double speed_for(double value) { return std::exp2(std::ilogb(std::max(1.0, std::abs(value)))); }

  static SlopeLimits limits_for(const GradcheckOptions& options) {
    const bool is_wide = options.dtype == DType::f64;
    const SlopeLimits limits{options.step.value_or(is_wide ? 1e-6 : 4e-3), options.rtol.value_or(is_wide ? 1e-5 : 1e-3),
                             options.atol.value_or(is_wide ? 1e-7 : 1e-5)};
    require(limits.step > 0 && std::isfinite(limits.step) && limits.rtol >= 0 && limits.atol >= 0,
            "gradcheck: step must be positive and the tolerances not negative, but they are ", limits.step, ", ",
            limits.rtol, " and ", limits.atol);
    return limits;
  }

  double largest_slope() const {
    double largest = 0;
    for (const Numbers& gradient : judge_.gradients) largest = std::max(largest, largest_finite(gradient));
    return largest;
  }

  /// From 0.5 to 1.5 in size, so that no element counts for little.
  double random_factor() {
    const double uniform = 2 * stream_.uniform(drawn_++) - 1;
    return uniform + std::copysign(0.5, uniform);
  }

  Line mixture_of(std::span<const Line> lines) {
    Line mixture;
    for (const Line& line : lines) {
      const double factor = lines.size() == 1 ? 1 : random_factor();
      for (const auto& [input, element, speed] : line) mixture.push_back({input, element, speed * factor});
    }
    return mixture;
  }

  /// Judges several lines at once, along a random mixture, and halves them until it has one to blame.
  const Line* find_wrong(std::span<const Line> lines) {
    // Within the wide tolerances of f32, errors often cancel along one mixture.
    const std::size_t mixtures = std::min<std::size_t>(lines.size(), options_.dtype == DType::f32 ? 3 : 1);
    Verdict verdict = Verdict::right;
    for (std::size_t i = 0; i < mixtures && verdict == Verdict::right; ++i) verdict = judge_.judge(mixture_of(lines));
    if (verdict == Verdict::right) return nullptr;
    if (verdict == Verdict::wrong && lines.size() == 1) return lines.data();
    // One kink would excuse all the other lines, but an input may be nothing but kinks.
    constexpr int kMostSplitKinks = 64;
    if (verdict != Verdict::wrong && (lines.size() == 1 || ++split_kinks_ > kMostSplitKinks)) {
      std::vector<Move>& noted = verdict == Verdict::kink ? kinks_ : edges_;
      if (lines.size() == 1 || noted.empty()) noted.push_back(lines[0][0]);
      return nullptr;
    }
    const Line* wrong = find_wrong(lines.first(lines.size() / 2));
    return wrong != nullptr ? wrong : find_wrong(lines.subspan(lines.size() / 2));
  }

  /// The elements that are judged at once. Their gradients are of a size, since a large one hides a small one's error.
  std::map<int64_t, std::vector<Line>> batches_of(std::size_t input) const {
    const Numbers &values = probe_.values(input), &gradients = judge_.gradients[input];
    const auto size_of = [&](int64_t i) { return std::abs(gradients[i]) * speed_for(values[i]); };
    double largest = 0;
    for (int64_t i = 0; i < std::ssize(values); ++i)
      largest = std::max(largest, std::isfinite(values[i]) ? size_of(i) : 0);
    std::map<int64_t, std::vector<Line>> batches;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (!std::isfinite(values[i])) continue;
      constexpr int kBitsInABatch = 6;
      const int64_t batch = !options_.fast                     ? i
                            : size_of(i) <= judge_.limits.atol ? -1
                                                               : std::ilogb(largest / size_of(i)) / kBitsInABatch;
      batches[batch].push_back({{input, i, speed_for(values[i])}});
    }
    return batches;
  }

  Failure check_input(std::size_t input) {
    for (int64_t i = 0; i < std::ssize(judge_.gradients[input]); ++i) {
      if (std::isfinite(judge_.gradients[input][i])) continue;
      return text("the gradient of ", element_name({input, i, 0}), " is ", spelled(judge_.gradients[input][i]),
                  on_a_new_line(cause_of_nan(probe_.sum_at({}, 0, judge_.weights))));
    }
    split_kinks_ = 0;
    bool has_slope = false;
    for (const auto& [number, lines] : batches_of(input)) {
      if (const Line* wrong = find_wrong(lines)) return explain(*wrong);
      has_slope = has_slope || std::abs(slope_along(lines[0], judge_.gradients)) > judge_.limits.atol;
    }
    if (names_.notes_zero_slopes && !has_slope && !judge_.gradients[input].empty() && kinks_.empty() && edges_.empty())
      add_note(text("every slope in ", names_.inputs[input], " is about zero, which says little about its rules"));
    note(kinks_, "the function has a kink or a jump at ", "; the rule is right on both sides");
    note(edges_, "the slope cannot be measured closely at ", "; the rule is right nearby");
    return std::nullopt;
  }

  void add_note(const std::string& line) { notes_ += (notes_.empty() ? "" : "\n") + line; }

  void note(std::vector<Move>& places, const char* before, const char* after) {
    if (places.empty()) return;
    has_checked_nearby_ = true;
    add_note(text(before, element_name(places[0]),
                  places.size() > 1 ? text(" and at ", places.size() - 1, " more") : "", after));
    places.clear();
  }

  /// Each element of a tied maximum is at a kink. But while they move together there is none, so however a rule shares
  /// out the gradient, the shares must add up.
  Failure check_ties() {
    std::map<double, Line> by_size;
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      for (int64_t i = 0; i < std::ssize(probe_.values(input)); ++i) {
        const double value = probe_.values(input)[i];
        if (std::isfinite(value))
          by_size[std::abs(value)].push_back({input, i, speed_for(value) * (value < 0 ? -1 : 1)});
      }
    }
    std::vector<Line> ties;
    for (const auto& [size, line] : by_size) {
      if (line.size() > 1) ties.push_back(line);
    }
    split_kinks_ = 0;
    const Line* wrong = find_wrong(ties);
    return wrong == nullptr ? Failure() : explain(*wrong);
  }

  /// A sum or a transpose after an op gives its rule such a gradient.
  Failure check_strided_upstream() const {
    constexpr const char* kFault = "a rule assumes that its upstream gradient is contiguous: with a strided one, ";
    std::vector<Numbers> found;
    try {
      found = probe_.gradients_at({}, 0, judge_.weights, SlopeProbe::Upstream::strided);
    } catch (const Error& error) {
      return text(kFault, error.what());
    }
    const double largest = largest_slope();
    for (std::size_t input = 0; input < found.size(); ++input) {
      for (int64_t i = 0; i < std::ssize(found[input]); ++i) {
        if (judge_.agree(found[input][i], {judge_.gradients[input][i], judge_.limits.rtol * largest})) continue;
        return text(kFault, "the gradient of ", element_name({input, i, 0}), " is ", spelled(found[input][i], 7),
                    ", not ", spelled(judge_.gradients[input][i], 7));
      }
    }
    return std::nullopt;
  }

  /// Halves the weighted outputs, to show one entry of the Jacobian.
  std::string explain(const Line& line) {
    const std::optional<SlopeJudge::Measurement> best = judge_.measure(line);
    const double step = best ? best->step : judge_.limits.step, speed = std::abs(line[0].speed);
    const auto slopes = [&](const Numbers& weights) {
      return std::pair(slope_along(line, probe_.gradients_at(line, 0, weights)),
                       probe_.difference(line, -step, step, weights));
    };
    const auto only = [&](std::size_t begin, std::size_t end) {
      Numbers weights(judge_.weights.size());
      std::copy(judge_.weights.begin() + begin, judge_.weights.begin() + end, weights.begin() + begin);
      return weights;
    };
    const auto error = [&](std::size_t begin, std::size_t end) {
      const auto [by_rule, measured] = slopes(only(begin, end));
      return std::isnan(measured.slope) ? HUGE_VAL : std::abs(by_rule - measured.slope);
    };
    std::size_t begin = 0, end = judge_.weights.size();
    while (end - begin > 1) {
      const std::size_t middle = (begin + end) / 2;
      (error(begin, middle) >= error(middle, end) ? end : begin) = middle;
    }
    Numbers one_hot(judge_.weights.size());
    one_hot[begin] = 1;
    auto [by_rule, measured] = slopes(one_hot);
    std::string what = output_name(begin), hint;
    if (judge_.agree(by_rule, measured)) {
      std::tie(by_rule, measured) = slopes(judge_.weights);
      what = "a weighted sum of the outputs";
      hint = "; the rule may not be linear in its upstream gradient";
    }
    if (std::isnan(measured.slope)) hint = "; the point is at the edge of the domain, and the rule fails inside it";
    if (line.size() > 1) hint = "; at a tie, the shares of the gradient must add up to the whole";
    const int digits = options_.dtype == DType::f64 ? 7 : 4;
    return text("the slope of ", what, " in ", element_name(line[0]),
                line.size() > 1 ? text(", moved together with the ", line.size() - 1, " tied with it,") : "", " is ",
                spelled(by_rule / speed, digits), " by the gradient rules, but ",
                spelled(measured.slope / speed, digits), " by finite differences", hint,
                on_a_new_line(culprit(line, step, slopes(judge_.weights))));
  }

  std::string culprit(const Line& line, double step, const std::pair<double, Difference>& slopes) {
    const auto sum_at = [&](double distance) { return probe_.sum_at(line, distance, judge_.weights); };
    const double error = slopes.second.slope - slopes.first;
    std::string cause = std::isfinite(error) ? cause_of(WrongSlope{sum_at, step, error}) : "";
    has_named_a_cause_ = !cause.empty();
    return cause;
  }

  static std::string with_place(const std::string& name, int64_t element, const Shape& shape) {
    return shape.empty() ? name : text(name, ", element ", coordinates(element, shape));
  }

  std::string element_name(const Move& move) const {
    return with_place(names_.inputs[move.input], move.element, inputs_[move.input].shape()) + " (" +
           spelled(probe_.value(move), 7) + ")";
  }

  std::string output_name(int64_t element) const {
    const std::vector<Tensor>& outputs = probe_.outputs();
    std::size_t at = 0;
    while (element >= outputs[at].numel()) element -= outputs[at++].numel();
    const std::string name = at < names_.outputs.size() ? names_.outputs[at]
                             : outputs.size() == 1      ? "the output"
                                                        : text("output ", at);
    return with_place(name, element, outputs[at].shape());
  }

  const SlopeProbe probe_;
  const std::vector<Tensor>& inputs_;
  const SlopeNames& names_;
  const GradcheckOptions& options_;
  const RandomStream stream_;
  int64_t drawn_ = 0;
  SlopeJudge judge_;
  int split_kinks_ = 0;
  bool has_checked_nearby_ = false, has_named_a_cause_ = false;
  std::vector<Move> kinks_, edges_;
  std::string notes_;
};

}  // namespace lacuna::detail
