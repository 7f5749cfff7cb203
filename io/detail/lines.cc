#include "lacuna/io/detail/lines.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace lacuna::detail {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

/// Fortran writes D or Q for E, and leaves the letter out before an exponent of three digits.
std::string with_c_exponent(std::string_view word) {
  std::string digits(word);
  if (const std::size_t letter = digits.find_first_of("dDqQ"); letter != std::string::npos) {
    digits[letter] = 'e';
  } else if (const std::size_t sign = digits.find_last_of("+-"); sign != std::string::npos &&
                                                                 sign + 4 == digits.size() && digits.find('.') < sign &&
                                                                 is_digit(digits[sign - 1])) {
    digits.insert(sign, 1, 'e');
  }
  return digits;
}

/// Whether a number that no double holds is too near to zero, as opposed to too large.
bool is_tiny(std::string_view digits) {
  const std::size_t letter = std::min(digits.find_first_of("eE"), digits.size());
  double exponent = 0;
  for (const char digit : digits.substr(letter)) exponent = is_digit(digit) ? 10 * exponent + (digit - '0') : exponent;
  if (digits.find('-', letter) != std::string_view::npos) exponent = -exponent;
  const auto point = static_cast<double>(std::min(digits.find('.'), letter));
  return exponent + point - static_cast<double>(digits.find_first_of("123456789")) < 0;
}

template <class T>
std::errc parse(std::string_view digits, T& value) {
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.remove_prefix(1);
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  return end == digits.end() ? error : std::errc::invalid_argument;
}

}  // namespace

bool is_space(char letter) { return letter == ' ' || letter == '\t' || letter == '\v' || letter == '\f'; }

std::string_view trimmed(std::string_view words) {
  while (!words.empty() && is_space(words.front())) words.remove_prefix(1);
  while (!words.empty() && is_space(words.back())) words.remove_suffix(1);
  return words;
}

std::string_view take_word(std::string_view& rest) {
  const auto* begin = std::ranges::find_if_not(rest, is_space);
  const auto* end = std::find_if(begin, rest.end(), is_space);
  rest = {end, rest.end()};
  return {begin, end};
}

std::string lower_case(std::string_view word) {
  std::string lower(word);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

std::string excerpt(std::string_view word) {
  constexpr std::size_t kLongest = 40;
  std::string shown(word.substr(0, kLongest));
  std::ranges::replace_if(shown, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return '"' + shown + (word.size() > kLongest ? "...\"" : "\"") +
         (word.starts_with(shown) ? "" : " (each ? is a byte that is not plain ASCII)");
}

bool Lines::next() {
  while (!rest_.empty()) {
    const auto* end = std::ranges::find_if(rest_, [](char letter) { return letter == '\n' || letter == '\r'; });
    whole_line_ = {rest_.begin(), end};
    // A byte-order mark begins each of several files that were joined.
    if (whole_line_.starts_with("\xef\xbb\xbf")) whole_line_.remove_prefix(3);
    line_ = trimmed(whole_line_);
    rest_ = {end, rest_.end()};
    rest_.remove_prefix(std::min<std::size_t>(rest_.size(), rest_.starts_with("\r\n") ? 2 : 1));
    ++number_;
    if (!line_.empty()) return true;
  }
  return false;
}

template <>
double Lines::number(std::string_view word, const char* what) const {
  require(!word.empty(), what, " is missing");
  double value = 0;
  if (parse(word, value) == std::errc()) return value;
  const std::string digits = with_c_exponent(word);
  const std::errc error = parse(digits, value);
  if (error == std::errc::result_out_of_range && is_tiny(digits)) return 0;
  require(error == std::errc(), what, error == std::errc::result_out_of_range ? " is too large: " : " cannot be ",
          excerpt(word));
  return value;
}

template <>
int64_t Lines::number(std::string_view word, const char* what) const {
  int64_t value = 0;
  const std::errc error = parse(word, value);
  if (error == std::errc()) return value;
  require(error != std::errc::result_out_of_range, what, " is too large: ", excerpt(word));
  const auto real = number<double>(word, what);
  require(real == std::trunc(real) && std::abs(real) < 0x1p53, what, " cannot be ", excerpt(word));
  return static_cast<int64_t>(real);
}

int64_t Lines::number_within(std::string_view word, const char* what, int64_t low, int64_t high) const {
  const auto value = number<int64_t>(word, what);
  require(value >= low && value <= high, what, " is ", value, ", but must be from ", low, " to ", high);
  return value;
}

}  // namespace lacuna::detail
