#pragma once

#include <ostream>
#include <string>
#include <utility>

#include "lacuna/tensor/version.h"  // Before the rest, since it refuses an older C++.

#include "lacuna/inspect/close.h"
#include "lacuna/inspect/dependencies.h"
#include "lacuna/inspect/flow.h"
#include "lacuna/inspect/gradcheck.h"
#include "lacuna/inspect/health.h"

// Matchers for GoogleTest's EXPECT_THAT, which <gmock/gmock.h> declares (version 1.11 or later).

namespace lacuna {
namespace detail {

/// Makes a matcher of a function from the tested value to a CheckResult.
template <class Check>
class CheckMatcher {
 public:
  using is_gtest_matcher = void;

  CheckMatcher(std::string claim, std::string denial, Check check)
      : claim_(std::move(claim)), denial_(std::move(denial)), check_(std::move(check)) {}

  template <class Value>
  bool MatchAndExplain(const Value& value, std::ostream* explanation) const {
    const CheckResult result = check_(value);
    if (explanation != nullptr) *explanation << result.message;
    return result.passed;
  }
  void DescribeTo(std::ostream* stream) const { *stream << claim_; }
  void DescribeNegationTo(std::ostream* stream) const { *stream << denial_; }

 private:
  std::string claim_, denial_;
  Check check_;
};

template <class Check>
auto gradient_matcher(Check check) {
  return CheckMatcher("has gradients that agree with finite differences", "has a wrong gradient", std::move(check));
}

}  // namespace detail

/// For a function; see gradcheck().
inline auto HasCorrectGradients(const std::vector<Tensor>& inputs, const GradcheckOptions& options = {}) {
  return detail::gradient_matcher([=](const auto& function) { return gradcheck(function, inputs, options); });
}

template <class... Inputs>
auto HasCorrectGradients(const std::tuple<Inputs...>& inputs, const GradcheckOptions& options = {}) {
  return detail::gradient_matcher([=](const auto& function) { return gradcheck(function, inputs, options); });
}

inline auto HasCorrectGradients(const std::vector<Tensor>& inputs, const Modules& modules,
                                const GradcheckOptions& options = {}) {
  return detail::gradient_matcher([=](const auto& function) { return gradcheck(function, inputs, modules, options); });
}

/// For a function; see is_causal().
inline auto IsCausal(const Tensor& x, const DependencyOptions& options = {}) {
  return detail::CheckMatcher("is causal, and keeps samples apart", "is not causal, or mixes samples",
                              [=](const auto& f) { return is_causal(std::cref(f), x, options); });
}

/// For a function; see depends_only_on().
inline auto DependsOnlyOn(const Pattern& allowed, const Tensor& x, const DependencyOptions& options = {}) {
  return detail::CheckMatcher("depends only on what the pattern allows", "does not keep to the pattern",
                              [=](const auto& f) { return depends_only_on(std::cref(f), allowed, x, options); });
}

/// For a function; see depends_exactly_on().
inline auto DependsExactlyOn(const Pattern& expected, const Tensor& x, const DependencyOptions& options = {}) {
  return detail::CheckMatcher("has just the pattern's dependencies", "has other dependencies than the pattern's",
                              [=](const auto& f) { return depends_exactly_on(std::cref(f), expected, x, options); });
}

/// For a result; see flows_to().
inline auto FlowsTo(const Tensor& x, const FlowOptions& options = {}) {
  const std::string way = (options.from ? " from position " + std::to_string(*options.from) : std::string()) +
                          (options.to ? " to position " + std::to_string(*options.to) + " of" : " to") +
                          " the given tensor" +
                          (options.dim ? ", along dimension " + std::to_string(*options.dim) : "");
  return detail::CheckMatcher("sends a gradient" + way, "sends no gradient" + way,
                              [=](const Tensor& out) { return flows_to(out, x, options); });
}

/// For a loss; see trains_exactly().
inline auto TrainsExactly(const TensorMap& parameters, const TrainingCheckOptions& options = {}) {
  return detail::CheckMatcher("trains every parameter and nothing else", "does not train exactly the parameters",
                              [=](const Tensor& loss) { return trains_exactly(loss, parameters, options); });
}

/// For a tensor or a module's parameters(); see is_frozen().
inline auto IsFrozen() {
  return detail::CheckMatcher("is frozen", "is not frozen",
                              [](const auto& parameters) { return is_frozen(parameters); });
}

/// For a tensor; see allclose().
inline auto AllClose(const Tensor& expected, const CloseOptions& options = {}) {
  return detail::CheckMatcher("is close to the expected tensor", "is not close to the expected tensor",
                              [=](const Tensor& actual) { return allclose(actual, expected, options); });
}

}  // namespace lacuna
