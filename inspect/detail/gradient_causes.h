#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/detail/backward_pass.h"

// Which op is to blame for a gradient that is missing, tiny, huge or not finite. x requires a gradient.

namespace lacuna::detail {

std::string why_zero(const BackwardPass& pass, const Tensor& x);
std::string why_not_finite(const BackwardPass& pass, const Tensor& x);

struct Blame {
  std::string place = {};  ///< The op and its line, which several parameters may share. Empty if none is to blame.
  std::string explanation = {};
};

Blame why_small(const BackwardPass& pass, const Tensor& x);
Blame why_large(const BackwardPass& pass, const Tensor& x);

/// Blames a cut for any rows or columns of x that get no gradient, and an op such as relu if their share is above
/// `most_dead`. Those that the batch merely does not use, as in an embedding, are no one's fault.
Blame why_rows_are_idle(const BackwardPass& pass, const Tensor& x, double most_dead);

/// For each op that passes only zeros towards x, the leaves that it reads as they are, or through a cast or a view.
std::vector<std::vector<const GradSlot*>> leaves_where_it_stops(const BackwardPass& pass, const Tensor& x);

/// The share of the slices along `dim` that are all zeros.
double idle_share(const Tensor& gradient, int dim);

}  // namespace lacuna::detail
