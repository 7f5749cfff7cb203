#pragma once

#include <algorithm>
#include <optional>

#include "lacuna/inspect/detail/slope_probe.h"

namespace lacuna::detail {

struct SlopeLimits {
  double step, rtol, atol;
  /// The largest error that rounding inside the function can excuse, and the largest slope that it can hide wholly.
  double most_noise = 0, most_hidden = 0;
};

inline double slope_along(const Line& line, const std::vector<Numbers>& gradients) {
  double slope = 0;
  for (const auto& [input, element, speed] : line) slope += gradients[input][element] * speed;
  return slope;
}

/// Says whether the gradient rules give the right slope along one line.
class SlopeJudge {
 public:
  enum class Verdict {
    right,
    kink,  ///< There is no slope at the point, and the rules are right on both sides of it.
    edge,  ///< The slope cannot be measured closely at the point, and the rules are right nearby.
    wrong,
  };

  struct Measurement {
    double slope, error, step;
  };

  SlopeJudge(const SlopeProbe& probe, const SlopeLimits& first_limits) : limits(first_limits), probe_(probe) {}

  Verdict judge(const Line& line) {
    const double by_rule = slope_along(line, gradients), step = limits.step;
    if (holds(line, 0, by_rule)) return Verdict::right;

    const std::optional<Measurement> measured = measure(line);
    has_seen_slope = has_seen_slope || measured;
    const bool is_near = measured && agree(by_rule, {measured->slope, 4 * measured->error});
    if (is_near && measured->error <= 10 * limits.rtol * std::abs(measured->slope)) return Verdict::right;
    if (!is_near && is_smooth(line, measured ? measured->step : step, by_rule)) return Verdict::wrong;

    const auto is_inside = [&](double at) { return std::isfinite(probe_.difference(line, 0, at, weights).slope); };
    int sides = 0;
    for (const double side : {-step, step}) {
      const auto holds_at = [&](double at) {
        return is_inside(at) && holds(line, at, slope_along(line, probe_.gradients_at(line, at, weights)));
      };
      if (!is_inside(100 * side)) continue;
      if (!holds_at(100 * side) && !holds_at(730 * side)) return Verdict::wrong;
      ++sides;
    }
    if (is_near) return Verdict::edge;
    return sides == 2 ? Verdict::kink : sides == 1 ? Verdict::edge : Verdict::wrong;
  }

  bool agree(double by_rule, const Difference& measured) const {
    return std::isfinite(measured.slope) && std::isfinite(measured.rounding) &&
           std::abs(by_rule - measured.slope) <=
               limits.atol + measured.rounding + limits.rtol * std::abs(measured.slope);
  }

  /// The slope by whichever step gives it best, without a look at the rules. Empty if none gives it within 1%.
  std::optional<Measurement> measure(const Line& line) const {
    // An edge at 0 is as far away as an element is small, and a step below its last digit would not move it.
    double room = limits.step, shortest = 0;
    for (const Move& move : line) {
      const double size = std::abs(probe_.value(move) / move.speed);
      if (size > 0) room = std::min(room, size);
      shortest = std::max(shortest, size * probe_.epsilon());
    }
    constexpr int kMostSteps = 18;
    std::optional<Measurement> best;
    double previous = NAN, best_share = 0.01;
    for (int count = 0; count < kMostSteps; ++count) {
      const double step = std::exp2(std::ilogb(room) - 2 * count);  // A power of two is added without rounding.
      if (step < shortest) break;
      const auto [slope, rounding] = probe_.difference(line, -step, step, weights);
      const double error = std::abs(slope - previous) + rounding;
      previous = slope;
      if (error < best_share * std::abs(slope)) {
        best = {slope, error, step};
        best_share = error / std::abs(slope);
      }
      if (best && (best_share <= limits.rtol / 4 || rounding > best->error)) break;
    }
    return best;
  }

  SlopeLimits limits;
  Numbers weights;
  std::vector<Numbers> gradients;  ///< Of the outputs times the weights.
  bool has_seen_rounding = false;
  bool has_seen_slope = false;  ///< Whether the outputs have ever moved by clearly more than their rounding errors.

 private:
  /// The error that rounding inside the function gives a slope. Where terms cancel, as in the loss of a sure
  /// prediction, that is far more than the outputs' own. It shows in how the slopes by longer steps differ.
  double noise(const Line& line, double at) const {
    constexpr double kLongestStep = 0.5, kGrowth = 2.1;  // With a whole number, two steps would often round alike.
    const auto slope_by = [&](double step) { return probe_.difference(line, at - step, at + step, weights).slope; };
    double step = limits.step, spread = 0;
    const double first = slope_by(step);
    for (int moves = 0; moves < 3 && step * kGrowth < kLongestStep;) {
      step *= kGrowth;
      const double slope = slope_by(step);
      if (!std::isfinite(slope)) break;
      spread = std::max(spread, std::abs(slope - first));
      if (slope != 0) ++moves;
    }
    return first == 0 && spread == 0 ? limits.most_hidden : 4 * spread;
  }

  /// Shorter steps get past a sharp bend, or a kink nearby. Their greater rounding errors excuse nothing.
  bool holds(const Line& line, double at, double by_rule) {
    Difference first;
    for (const double step : {limits.step, limits.step / 16, limits.step / 256}) {
      const Difference measured = probe_.difference(line, at - step, at + step, weights);
      if (step == limits.step) first = measured;
      has_seen_rounding = has_seen_rounding || measured.rounding > 0;
      has_seen_slope = has_seen_slope || std::abs(measured.slope) > 20 * measured.rounding;
      if (agree(by_rule, {measured.slope, first.rounding})) return true;
    }
    const auto holds_within = [&](double error) { return agree(by_rule, {first.slope, first.rounding + error}); };
    return holds_within(limits.most_noise) && holds_within(noise(line, at));
  }

  /// Whether the slopes on the two sides differ too little to explain the rule's error, or come together as the step
  /// shrinks. Across a jump both sides are steep, which shows only against the slope a step further on.
  bool is_smooth(const Line& line, double step, double by_rule) const {
    const auto slope = [&](double from, double to) { return probe_.difference(line, from, to, weights).slope; };
    const auto bend = [&](double h) {
      const double across = slope(-h, h);
      return std::abs(slope(-h, 0) - across) + std::abs(slope(h, 2 * h) - across);
    };
    const double wide = bend(step), fault = std::abs(by_rule - slope(-step, step));
    return std::isfinite(wide) && (wide <= fault / 100 || (wide < fault && bend(step / 8) < wide / 4));
  }

  const SlopeProbe& probe_;
};

}  // namespace lacuna::detail
