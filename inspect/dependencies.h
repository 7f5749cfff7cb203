#pragma once

#include <functional>
#include <optional>

#include "lacuna/inspect/check_result.h"
#include "lacuna/sparse/pattern.h"

// Which positions of a function's input its output depends on. These change values and use no gradient, so they also
// see a leak through a detach(). Every call of the function gets the same random numbers, and what it changes in
// tensors, generators and caches is put back. Parameters that are all zeros are given random values meanwhile.
//
// Each position gets four changes, from small to large. Whole numbers are replaced only by others that occur in x. A
// change that makes the function throw, or give NaN or infinity, is left out. A change can make an op choose another
// kernel, so an output that moves only in its last digits, even under far larger changes, counts as rounding, and the
// message notes it. On a GPU, a function that does not repeat itself exactly needs set_deterministic(true).
// If the function reads a constant that is all zeros, and no position affects another, a check fails.

namespace lacuna {

struct DependencyOptions {
  /// Where the positions run in x. By default it is -2 for floats, and -1 for a vector or whole numbers such as ids.
  std::optional<int> input_dim = {};
  /// Likewise in f(x). By default it is -2, or -1 for a vector or where f(x) is one number for each position of x.
  std::optional<int> output_dim = {};
  double tolerance = 0;  ///< An output that moves by no more than this has not changed.
  /// The checks take a dimension 0 that comes before the positions for the batch, and fail if one sample affects
  /// another, unless this is set.
  bool samples_mix = false;
};

/// The measured receptive field: it has the entry (i, j) if output i changes with input j. x should be random, since
/// zeros and repeats can hide a dependency. It calls the function four times for each position of x, and 16 times more
/// where it has to tell a slight dependency from a change of rounding.
Pattern dependencies(const std::function<Tensor(const Tensor&)>& f, const Tensor& x,
                     const DependencyOptions& options = {});

/// Whether every dependency is in `allowed`, and there is at least one. A failure names the first pair that leaks,
/// and the op where the leak begins.
CheckResult depends_only_on(const std::function<Tensor(const Tensor&)>& f, const Pattern& allowed, const Tensor& x,
                            const DependencyOptions& options = {});

/// Whether the dependencies are just those of `expected`. A failure names the first pair that leaks or is missing.
CheckResult depends_exactly_on(const std::function<Tensor(const Tensor&)>& f, const Pattern& expected, const Tensor& x,
                               const DependencyOptions& options = {});

/// depends_only_on() for the causal pattern. x holds embeddings [..., tokens, width] or token ids [..., tokens].
CheckResult is_causal(const std::function<Tensor(const Tensor&)>& f, const Tensor& x,
                      const DependencyOptions& options = {});

}  // namespace lacuna
