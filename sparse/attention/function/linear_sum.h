#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/sparse/attention/function/program.h"

namespace lacuna::detail {

/// A read's position as a constant plus steps times factors, modulo 2^32. In this form the terms of the query, and
/// those of the key, can be added up apart from the pair's. It holds only if the indices pass the checks.
struct LinearSum {
  struct Term {
    int step;
    uint32_t factor;
    Side side;  ///< What depends on neither counts as the query's.
  };

  LinearSum(const PairProgram& program, int position);

  uint32_t constant = 0;
  std::vector<Term> terms;
  std::vector<int> checks;
};

/// Whether a check could fail in one head or sample, and not for the same pair in another.
bool checks_differ_by_head(const PairProgram& program);

}  // namespace lacuna::detail
