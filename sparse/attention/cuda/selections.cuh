#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/plan/cuda/block_lists.cuh"

// The kernels that read a selection's own lists. Each is compiled in a file of its own.

namespace lacuna::detail::cuda {

void attend_by_rows(const AttentionProblem& problem, const BlockLists& lists, bool is_backward);
void attend_to_listed_keys(const AttentionProblem& problem, const BlockLists& lists, bool is_backward);
void attend_gathered(const AttentionProblem& problem, const BlockLists& lists, bool is_backward);

}  // namespace lacuna::detail::cuda
