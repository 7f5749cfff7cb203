#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/check.h"

// What the readers of text formats share.

namespace lacuna::detail {

/// As load_text does, but counted against the memory limit. Its errors leave the file unnamed.
HostVector<char> read_text(const std::filesystem::path& path);

/// A place in a text with any line ends. Its errors name the line.
class Lines {
 public:
  explicit Lines(const HostVector<char>& all) : rest_(all.data(), all.size()) {}

  /// Moves to the next line that is not blank; false at the end.
  bool next();
  /// Trimmed, and as it is.
  std::string_view line() const { return line_; }
  std::string_view whole_line() const { return whole_line_; }

  /// A decimal number of any length, with C's or Fortran's exponent; or a whole one, which may be written as such.
  template <class T>
  T number(std::string_view word, const char* what) const;
  int64_t number_within(std::string_view word, const char* what, int64_t low, int64_t high) const;

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail("line ", std::max<int64_t>(number_, 1), ": ", parts...);
  }

 private:
  std::string_view rest_, line_, whole_line_;
  int64_t number_ = 0;
};

bool is_space(char letter);
std::string_view trimmed(std::string_view words);
/// Cuts the first word off `rest`; empty if there is none.
std::string_view take_word(std::string_view& rest);
std::string lower_case(std::string_view word);
/// The start of a word, in quotes, for an error.
std::string excerpt(std::string_view word);

}  // namespace lacuna::detail
