#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace lacuna::detail {

/// Prints rows of equal length in aligned columns. The first row is the heading; a column with nothing below it is
/// left out.
void print_table(std::ostream& stream, const std::vector<std::vector<std::string>>& rows);

}  // namespace lacuna::detail
