#pragma once

#include <functional>

#include "lacuna/inspect/check_result.h"
#include "lacuna/sparse/pattern.h"

// Which positions of a function's input its output depends on. These change values and use no gradient, so they also
// see a leak through a detach(). Every call of the function gets the same random numbers.

namespace lacuna {

struct DependencyOptions {
  int input_dim = -2;    ///< Where the positions run in x. For token ids [..., tokens], it is -1.
  int output_dim = -2;   ///< Likewise in f(x).
  double tolerance = 0;  ///< An output counts as changed if it moves by more than this.
};

/// The measured receptive field: it has the entry (i, j) if output i changes with input j. x should be random, since
/// zeros and repeats can hide a dependency. It calls the function four times for each position of x.
Pattern dependencies(const std::function<Tensor(const Tensor&)>& f, const Tensor& x,
                     const DependencyOptions& options = {});

/// Whether every dependency is in `allowed`, and there is at least one. A failure names the first pair that leaks.
CheckResult depends_only_on(const std::function<Tensor(const Tensor&)>& f, const Pattern& allowed, const Tensor& x,
                            const DependencyOptions& options = {});

/// Whether the dependencies are just those of `expected`. A failure names the first pair that leaks or is missing.
CheckResult depends_exactly_on(const std::function<Tensor(const Tensor&)>& f, const Pattern& expected, const Tensor& x,
                               const DependencyOptions& options = {});

}  // namespace lacuna
