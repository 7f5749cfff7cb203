#pragma once

#include <string_view>

#include "lacuna/tensor/detail/allocator.h"

// One line of a table, cut into its fields.

namespace lacuna::detail {

struct Fields {
  /// A space as the separator stands for any blanks. In the first `plain` fields, a # begins no comment.
  void split(std::string_view line, char at, std::size_t plain = 1);

  /// Empty ones at the end do not count.
  std::size_t size() const { return words.size(); }
  /// Without its quotes; empty if there is none.
  std::string_view operator[](std::size_t column) const { return column < size() ? words[column] : ""; }

  HostVector<std::string_view> words;
  std::size_t empty_at_end = 0;
  char separator = ' ';
  bool begins_quoted = false, ends_in_quotes = false;
  std::string_view attributes;  ///< The dictionary that NetworkX writes in place of a third field.
};

/// The one that follows the first field, which is a number or a name.
char separator_of(std::string_view line);
bool is_comment(std::string_view line);
/// Also true of what tools write for a missing number.
bool looks_numeric(std::string_view field);

}  // namespace lacuna::detail
