#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lacuna/sparse/pattern.h"

// Once a check has failed on a whole function, these find the op that is to blame. They record the function at nearby
// points and compare the tapes op by op. Each gives an empty string if it cannot tell.

namespace lacuna::detail {

struct WrongSlope {
  /// A weighted sum of the function's outputs, at a distance along the line on which the slope is wrong.
  std::function<Tensor(double distance)> sum_at;
  double step;
  double error;  ///< The slope by finite differences, less that by the rules.
};

/// The op whose rule is wrong, the cut, or the hook.
std::string cause_of(const WrongSlope& slope);

/// The rule that first makes the gradient of `out` NaN or infinite.
std::string cause_of_nan(const Tensor& out);

struct Leak {
  std::function<Tensor(const Tensor&)> f;
  Tensor x, changed;  ///< They differ at one position.
  int input_dim, output_dim;
  int64_t input, output;  ///< That position, and one of f's result that changes although it must not.
  Pattern allowed;
};

/// The first op whose result changes where it must not.
std::string cause_of(const Leak& leak);

inline std::string on_a_new_line(const std::string& cause) { return cause.empty() ? cause : '\n' + cause; }

}  // namespace lacuna::detail
