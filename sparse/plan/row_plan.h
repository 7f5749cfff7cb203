#pragma once

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/plan/row_lists.h"

namespace lacuna::detail {

enum class Along { rows, columns };

/// Structured patterns are walked as runs, unless the kernel needs the entries' numbers.
const RowLists& row_lists(const PatternImpl& pattern, Along along, bool numbered, Device device);

}  // namespace lacuna::detail
