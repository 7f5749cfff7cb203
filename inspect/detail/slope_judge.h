#pragma once

#include <optional>

#include "lacuna/inspect/detail/slope_probe.h"

namespace lacuna::detail {

struct SlopeLimits {
  double step, rtol, atol;
  /// The largest error that rounding inside the function can excuse, and the largest slope that it can hide wholly.
  double most_noise = 0, most_hidden = 0;
};

/// Says whether the gradient rules give the right slope along one line.
class SlopeJudge {
 public:
  using Line = SlopeProbe::Line;

  enum class Verdict {
    right,
    kink,  ///< There is no slope at the point, and the rules are right on both sides of it.
    edge,  ///< The slope cannot be measured closely at the point, and the rules are right nearby.
    wrong,
  };

  struct Measurement {
    double slope, error, step;
  };

  /// The gradients are those of the outputs times the weights. All four must outlive it.
  SlopeJudge(const SlopeProbe& probe, const Numbers& weights, const std::vector<Numbers>& gradients,
             const SlopeLimits& limits)
      : probe_(probe), weights_(weights), gradients_(gradients), limits_(limits) {}

  Verdict judge(const Line& line);
  bool agree(double by_rule, const SlopeProbe::Difference& measured) const;
  /// The slope by whichever step gives it best, without a look at the rules. Empty if none gives it within 1%.
  std::optional<Measurement> measure(const Line& line) const;
  bool has_seen_rounding() const { return has_seen_rounding_; }
  /// Whether the outputs have ever moved by clearly more than their rounding errors.
  bool has_seen_slope() const { return has_seen_slope_; }

 private:
  bool holds(const Line& line, double at, double by_rule);
  double noise(const Line& line, double at) const;
  bool is_smooth(const Line& line, double step, double by_rule) const;

  const SlopeProbe& probe_;
  const Numbers& weights_;
  const std::vector<Numbers>& gradients_;
  const SlopeLimits& limits_;
  bool has_seen_rounding_ = false, has_seen_slope_ = false;
};

double slope_along(const SlopeProbe::Line& line, const std::vector<Numbers>& gradients);

}  // namespace lacuna::detail
