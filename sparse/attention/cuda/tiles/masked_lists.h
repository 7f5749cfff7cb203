#pragma once

#include <vector>

#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail::cuda {

/// A pattern's lists, less what the problem's mask hides: its tiles then cost nothing, and the kernels need no code for
/// a mask. They are made on the GPU, with a matrix for each of `masked_matrix`. `memory` keeps them.
TileLists masked_lists(const AttentionProblem& problem, const TileLists& lists, bool owns_keys,
                       std::vector<Buffer>& memory);

}  // namespace lacuna::detail::cuda
