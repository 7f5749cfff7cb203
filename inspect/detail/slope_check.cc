#include "lacuna/inspect/detail/slope_check.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using Line = SlopeProbe::Line;
using std::int64_t;

enum class Verdict { right, kink, wrong };

double slope_along(const Line& line, const std::vector<Numbers>& gradients) {
  double slope = 0;
  for (const auto& [element, speed] : line.speeds) slope += gradients[line.input][element] * speed;
  return slope;
}

class SlopeCheck {
 public:
  SlopeCheck(const SlopeProbe::Function& function, const std::vector<Tensor>& inputs, const SlopeNames& names,
             const GradcheckOptions& options)
      : probe_(function, inputs),
        inputs_(inputs),
        names_(names),
        options_(options),
        stream_{split_mix(options.seed, 0)} {}

  CheckResult run() {
    const Numbers outputs = probe_.outputs_at({}, 0);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (std::isnan(outputs[i])) return {false, output_name(i) + " is NaN"};
      weights_.push_back(std::isinf(outputs[i]) ? 0 : random_factor());
    }
    if (!agree(0, probe_.difference({}, -options_.step, options_.step, weights_))) {
      return {false, "the function gives different results for the same inputs"};
    }
    try {
      gradients_ = probe_.gradients_at({}, 0, weights_);
    } catch (const Error& error) {
      return {false, error.what()};
    }
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (const std::optional<std::string> failure = check_input(input)) return {false, *failure};
    }
    return {true, notes_};
  }

 private:
  /// From 0.5 to 1.5 in size, so that no element counts for little.
  double random_factor() {
    const double uniform = 2 * stream_.uniform(drawn_++) - 1;
    return uniform + std::copysign(0.5, uniform);
  }

  bool agree(double by_rule, const SlopeProbe::Difference& measured) const {
    return std::isfinite(measured.slope) &&
           std::abs(by_rule - measured.slope) <=
               options_.atol + measured.rounding + options_.rtol * std::abs(measured.slope);
  }

  /// Shorter steps get past a sharp bend, or a kink nearby.
  bool holds(const Line& line, double at, double by_rule, const Numbers& weights) const {
    std::optional<double> rounding;
    for (const double step : {options_.step, options_.step / 16, options_.step / 256}) {
      const SlopeProbe::Difference measured = probe_.difference(line, at - step, at + step, weights);
      if (!rounding) rounding = measured.rounding;
      if (agree(by_rule, {measured.slope, *rounding})) return true;
    }
    return false;
  }

  Verdict judge(const Line& line) const {
    const double by_rule = slope_along(line, gradients_), step = options_.step;
    if (holds(line, 0, by_rule, weights_)) return Verdict::right;
    const SlopeProbe::Difference left = probe_.difference(line, -step, 0, weights_),
                                 across = probe_.difference(line, -step, step, weights_);
    // Where the function is smooth, one side's slope is nearer to the whole step's than the rule's is.
    const SlopeProbe::Difference outer = probe_.difference(line, step, 2 * step, weights_);
    const double bend = std::max(std::abs(left.slope - across.slope), std::abs(outer.slope - across.slope));
    if (!(bend > std::abs(by_rule - across.slope) / 100)) return Verdict::wrong;
    for (const double side : {-1, 1}) {
      const auto holds_at = [&](double steps) {
        const double at = side * steps * step;
        return holds(line, at, slope_along(line, probe_.gradients_at(line, at, weights_)), weights_);
      };
      if (!holds_at(100) && !holds_at(730)) return Verdict::wrong;
    }
    return Verdict::kink;
  }

  std::optional<std::string> check_input(std::size_t input) {
    Line all{input, {}};
    const Numbers& values = probe_.values(input);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (!std::isfinite(gradients_[input][i]))
        return text("the gradient of ", element_name(input, i), " is ", spelled(gradients_[input][i]));
      if (std::isfinite(values[i]))
        all.speeds.emplace_back(i, std::max(1.0, std::abs(values[i])) * (options_.fast ? random_factor() : 1));
    }
    std::vector<Line> lines;
    if (options_.fast && !all.speeds.empty()) lines.push_back(all);
    for (std::size_t i = 0; !options_.fast && i < all.speeds.size(); ++i) lines.push_back({input, {all.speeds[i]}});

    std::vector<const Line*> kinks;
    for (const Line& line : lines) {
      const Verdict verdict = judge(line);
      if (verdict == Verdict::wrong) return explain(narrowed_to_fault(line));
      if (verdict == Verdict::kink) kinks.push_back(&line);
    }
    if (kinks.empty()) return std::nullopt;
    notes_ +=
        text(notes_.empty() ? "" : "\n", "the function has a kink or a jump at ",
             options_.fast ? names_.inputs[input] : element_name(input, kinks[0]->speeds[0].first),
             kinks.size() > 1 ? text(" and at ", kinks.size() - 1, " more") : "", "; the rule is right on both sides");
    return std::nullopt;
  }

  /// Halves the moving elements until one is left.
  Line narrowed_to_fault(Line line) const {
    while (line.speeds.size() > 1) {
      const auto middle = line.speeds.begin() + std::ssize(line.speeds) / 2;
      const Line first{line.input, {line.speeds.begin(), middle}}, second{line.input, {middle, line.speeds.end()}};
      line = judge(first) == Verdict::wrong ? first : second;
    }
    return line;
  }

  /// Halves the weighted outputs in the same way, to show one entry of the Jacobian.
  std::string explain(Line line) const {
    const int64_t element = line.speeds[0].first;
    const double speed = line.speeds[0].second = std::abs(line.speeds[0].second);
    const auto slopes = [&](const Numbers& weights) {
      return std::pair(slope_along(line, probe_.gradients_at(line, 0, weights)),
                       probe_.difference(line, -options_.step, options_.step, weights));
    };
    const auto only = [&](std::size_t begin, std::size_t end) {
      Numbers weights(weights_.size());
      std::copy(weights_.begin() + begin, weights_.begin() + end, weights.begin() + begin);
      return weights;
    };
    const auto error = [&](std::size_t begin, std::size_t end) {
      const auto [by_rule, measured] = slopes(only(begin, end));
      return std::abs(by_rule - measured.slope);
    };
    std::size_t begin = 0, end = weights_.size();
    while (end - begin > 1) {
      const std::size_t middle = (begin + end) / 2;
      (error(begin, middle) >= error(middle, end) ? end : begin) = middle;
    }
    Numbers one_hot(weights_.size());
    one_hot[begin] = 1;
    auto [by_rule, measured] = slopes(one_hot);
    std::string what = output_name(begin), hint;
    if (agree(by_rule, measured)) {
      std::tie(by_rule, measured) = slopes(weights_);
      what = "a weighted sum of the outputs";
      hint = "; the rule may not be linear in its upstream gradient";
    }
    return text("the slope of ", what, " in ", element_name(line.input, element), " is ", spelled(by_rule / speed, 7),
                " by the gradient rules, but ", spelled(measured.slope / speed, 7), " by finite differences", hint);
  }

  static std::string with_place(const std::string& name, int64_t element, const Shape& shape) {
    return shape.empty() ? name : text(name, ", element ", coordinates(element, shape));
  }

  std::string element_name(std::size_t input, int64_t element) const {
    return with_place(names_.inputs[input], element, inputs_[input].shape()) + " (" +
           spelled(probe_.values(input)[element], 7) + ")";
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
  Numbers weights_;
  std::vector<Numbers> gradients_;
  std::string notes_;
};

}  // namespace

CheckResult check_slopes(const SlopeProbe::Function& function, const std::vector<Tensor>& inputs,
                         const SlopeNames& names, const GradcheckOptions& options) {
  return SlopeCheck(function, inputs, names, options).run();
}

}  // namespace lacuna::detail
