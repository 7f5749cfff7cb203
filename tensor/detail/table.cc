#include "lacuna/tensor/detail/table.h"

#include <algorithm>
#include <ostream>

namespace lacuna::detail {

void print_table(std::ostream& stream, const std::vector<std::vector<std::string>>& rows) {
  // A longer cell sticks out, since padding every row to it could take quadratic room.
  constexpr std::ptrdiff_t kWidestColumn = 60;
  const auto letters = [](const std::string& cell) {
    return std::ranges::count_if(cell, [](char byte) { return (byte & 0xc0) != 0x80; });
  };
  std::vector<std::string> lines(rows.size());
  for (std::size_t column = 0; column < rows[0].size(); ++column) {
    const auto is_blank = [&](const auto& row) { return row[column].empty(); };
    if (rows.size() > 1 && std::all_of(rows.begin() + 1, rows.end(), is_blank)) continue;
    std::ptrdiff_t width = 0;
    for (const auto& row : rows) {
      if (letters(row[column]) <= kWidestColumn) width = std::max(width, letters(row[column]));
    }
    for (std::size_t i = 0; i < rows.size(); ++i) {
      lines[i].append(rows[i][column]).append(std::max<std::ptrdiff_t>(width - letters(rows[i][column]), 0) + 2, ' ');
    }
  }
  for (const std::string& line : lines) stream << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
}

}  // namespace lacuna::detail
