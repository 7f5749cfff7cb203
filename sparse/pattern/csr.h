#pragma once

#include "lacuna/sparse/pattern/entries.h"
#include "lacuna/sparse/pattern/pattern_impl.h"

// What follows from a pattern's CSR. Each is found on first use, and kept with the pattern.

namespace lacuna::detail {

Entries entries_of(const PatternImpl& pattern, Device device, int side = 1);

struct TransposedCsr {
  Csr csr;
  Tensor entries;  ///< i64: each entry's number in the pattern itself.
};

const TransposedCsr& transposed_csr(const PatternImpl& pattern, Device device);

/// i64 [nnz]: each entry's row.
const Tensor& entry_rows(const PatternImpl& pattern, Device device);
/// i64 [rows]: the rows, longest first, on a GPU.
const Tensor& rows_by_length(const PatternImpl& pattern, Device device);

struct RowLengths {
  int64_t shortest = 0, longest = 0;
};

const RowLengths& row_lengths(const PatternImpl& pattern);
/// For a builder that knows them already, which spares a wait for the GPU.
Pattern pattern_with_lengths(const Shape& shape, Csr csr, RowLengths lengths);

}  // namespace lacuna::detail
