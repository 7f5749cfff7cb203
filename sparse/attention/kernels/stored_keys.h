#pragma once

#include <cstdint>

#include "lacuna/sparse/attention/kernels/problem.h"

// The CPU computes in float32. When a call reads few of its 16-bit keys and values, as a step of decoding may, the row
// kernel widens those as it meets them, and nothing copies the rest.

namespace lacuna::detail {

/// How the rows that a problem's k and v point at are stored. The problem has their padded widths.
struct StoredKeys {
  DType dtype;
  int64_t widths[2], steps[2];
};

void attend_to_stored_keys(const AttentionProblem& problem, const RowLists& rows, const StoredKeys& stored);

}  // namespace lacuna::detail
