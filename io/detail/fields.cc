#include "lacuna/io/detail/fields.h"

#include <algorithm>

#include "lacuna/io/detail/lines.h"

namespace lacuna::detail {

void Fields::split(std::string_view line, char at, std::size_t plain) {
  // Files that are typed by hand mix tabs and spaces.
  separator = at == '\t' && trimmed(line).find('\t') == std::string_view::npos ? ' ' : at;
  words.clear();
  attributes = {};
  begins_quoted = trimmed(line).starts_with('"');
  ends_in_quotes = false;
  const auto separates = [&](char letter) { return separator == ' ' ? is_space(letter) : letter == separator; };
  for (bool is_last = false; !is_last;) {
    if (separator == ' ') line = trimmed(line);
    if (size() == 2 && trimmed(line).starts_with('{') && trimmed(line).ends_with('}')) {
      attributes = trimmed(line);
      break;
    }
    const bool is_quoted = trimmed(line).starts_with('"'), may_end = size() + 1 >= plain;
    std::size_t end = 0;
    for (; end < line.size() && (ends_in_quotes || !separates(line[end])); ++end) {
      if (is_quoted && line[end] == '"') ends_in_quotes = !ends_in_quotes;
      if (may_end && !ends_in_quotes && line[end] == '#' && end > 0 && is_space(line[end - 1])) break;
    }
    std::string_view word = trimmed(line.substr(0, end));
    if (is_quoted && word.size() >= 2 && word.ends_with('"')) word = trimmed(word.substr(1, word.size() - 2));
    words.push_back(word);
    is_last = end == line.size() || line[end] == '#' ||
              (may_end && is_space(line[end]) && trimmed(line.substr(end)).starts_with('#'));
    if (!is_last) line.remove_prefix(end + 1);
  }
  for (empty_at_end = 0; !words.empty() && words.back().empty(); ++empty_at_end) words.pop_back();
}

char separator_of(std::string_view line) {
  if (line.ends_with('}')) line = line.substr(0, line.find('{'));
  bool in_quotes = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    in_quotes = in_quotes != (line[at] == '"');
    if (in_quotes) continue;
    if (std::string_view(",;|\t").find(line[at]) != std::string_view::npos) return line[at];
    const bool is_last_blank = at + 1 < line.size() && line[at] == ' ' &&
                               std::string_view(",;|\t ").find(line[at + 1]) == std::string_view::npos;
    if (is_last_blank && looks_numeric(trimmed(line.substr(0, at)))) return ' ';
    if (is_last_blank) at = std::min(line.find_first_of(",;|\t\"", at), line.size()) - 1;
  }
  return ' ';
}

bool is_comment(std::string_view line) {
  // A spreadsheet's error in the first cell also begins with #, and must not be passed over.
  for (const char* error : {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}) {
    if (line.starts_with(error)) return false;
  }
  return line.starts_with('#') || line.starts_with('%') || line.starts_with("//");
}

bool looks_numeric(std::string_view field) {
  if (field == "NA" || field == "NaN" || field == "nan" || field == "#N/A") return true;
  return field.find_first_of("0123456789") != std::string_view::npos &&
         field.find_first_not_of("0123456789+-.,eE") == std::string_view::npos && field.find_first_of("eE") != 0;
}

}  // namespace lacuna::detail
