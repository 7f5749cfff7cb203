#pragma once

#include <cstdint>

#include "lacuna/distributed/detail/shares.h"
#include "lacuna/sparse/pattern.h"
#include "lacuna/tensor/detail/allocator.h"

// How a pattern is cut up. All of this goes by runs of columns, so a long causal mask never costs its entries.

namespace lacuna::detail {

using Columns = HostVector<std::int64_t>;

/// Numbers of rows that hold about as many entries each.
Shares shares_by_entries(const Pattern& pattern, int ranks);

/// In order, the columns that have an entry or are in `held`.
Columns columns_in_use(const Pattern& pattern, distributed::Range held);

/// The pattern with only these columns, among which are all that have an entry.
Pattern keeping_columns(const Pattern& pattern, const Columns& kept);

}  // namespace lacuna::detail
