#include "lacuna/io/detail/edge_layout.h"

#include <algorithm>
#include <span>

namespace lacuna::detail {
namespace {

constexpr const char* kSayColumns = "; say which is which with `columns`";

enum class Role { source, target, weight, time, value, row_number, type, other };

Role role_of(std::string_view heading) {
  std::string name = lower_case(heading);
  // pandas and R leave the heading of their row numbers empty, and pandas renames it on reading.
  if (name.empty() || name.starts_with("unnamed: ")) return Role::row_number;
  std::erase_if(name, [](char letter) { return letter == '_' || letter == ' '; });
  for (const std::string_view suffix : {"id", "node"}) {
    if (name.ends_with(suffix)) name.erase(name.size() - suffix.size());
  }
  if (name == "source" || name == "src" || name == "from") return Role::source;
  if (name == "target" || name == "dst" || name == "to") return Role::target;
  if (name == "weight" || name == "weights") return Role::weight;
  if (name == "value" || name == "w" || name == "sign") return Role::value;
  if (name == "time" || name == "timestamp" || name == "date" || name == "year") return Role::time;
  return name == "type" ? Role::type : Role::other;
}

/// The first of the marks that stands outside quotes, unless blanks follow a number.
char separator_of(std::string_view line, bool has_names) {
  line = line.substr(0, line.ends_with('}') ? line.find('{') : line.npos);
  if (line.find('\t') != line.npos) return '\t';
  std::string_view rest = line;
  const std::string_view first = take_word(rest), second = take_word(rest);
  if (!has_names && first.find_first_of(",;|") == first.npos && looks_numeric(first) && looks_numeric(second) &&
      second[0] != ',')
    return ' ';
  bool in_quotes = false;
  for (const char letter : line) {
    in_quotes = in_quotes != (letter == '"');
    if (!in_quotes && (letter == ',' || letter == ';' || letter == '|')) return letter;
  }
  return ' ';
}

Fields fields_of(std::string_view line, char separator) {
  Fields fields;
  fields.split(line, separator);
  return fields;
}

}  // namespace

void Fields::split(std::string_view line, char separator) {
  // Files that are typed by hand mix tabs and spaces.
  const bool by_blanks = separator == ' ' || (separator == '\t' && line.find('\t') == line.npos);
  words.clear();
  ends_in_quotes = false;
  for (bool is_last = false; !is_last;) {
    if (by_blanks) line = trimmed(line);
    const bool is_quoted = trimmed(line).starts_with('"');
    const auto ends_line = [&](std::size_t at) { return at == line.size() || line.substr(at).starts_with(" # "); };
    std::size_t end = size() == 2 && trimmed(line).starts_with('{') && trimmed(line).ends_with('}') ? line.size() : 0;
    for (; end < line.size(); ++end) {
      if (!ends_in_quotes && (ends_line(end) || (by_blanks ? is_space(line[end]) : line[end] == separator))) break;
      if (is_quoted && line[end] == '"') ends_in_quotes = !ends_in_quotes;
    }
    const std::string_view word = trimmed(line.substr(0, end));
    words.push_back(is_quoted && word.size() >= 2 && word.ends_with('"') ? trimmed(word.substr(1, word.size() - 2))
                                                                         : word);
    is_last = ends_line(end) || (by_blanks && trimmed(line.substr(end)).starts_with("# "));
    if (!is_last) line.remove_prefix(end + 1);
  }
  while (!words.empty() && words.back().empty()) words.pop_back();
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

bool names_ends(const Fields& line) {
  return std::ranges::count(line.words, Role::source, role_of) > 0 &&
         std::ranges::count(line.words, Role::target, role_of) > 0;
}

EdgeLayout::EdgeLayout(Lines& lines, const EdgeListOptions& options, bool has_names) {
  const auto own_separator = [&](const Lines& at) {
    return options.separator.value_or(separator_of(at.whole_line(), has_names));
  };
  // A line that may be an edge is one, right or wrong, so that a broken edge is an error.
  const auto is_edge = [&](Lines at, const Fields& line, bool is_first) {
    if (options.header) return !*options.header || !is_first;
    const bool is_quoted = at.line().starts_with('"'), is_prose = own_separator(at) == ' ' && line.size() > 2;
    while (at.next() && is_comment(at.line())) continue;
    const Fields next = fields_of(at.whole_line(), own_separator(at));
    if (names_ends(line) || (is_first && line[0].empty() && !next[0].empty())) return false;
    if (!has_names) return std::ranges::any_of(std::span(line.words).first(is_prose ? 2 : line.size()), looks_numeric);
    const bool heads_weights = line.size() == 3 && !looks_numeric(line[2]) && looks_numeric(next[2]);
    const bool heads_row_names = is_quoted && next.size() == line.size() + 1;
    return !is_first || !(heads_weights || heads_row_names || (names_ends(next) && next.size() != line.size()));
  };
  HostVector<Lines> above;
  Lines at = lines, comment = lines;
  Fields edge;
  while (edge.size() == 0 && at.next()) {
    if (is_comment(at.line())) {
      read_comment(comment = at, has_names);
      continue;
    }
    const bool is_headed = !above.empty() && names_ends(fields_of(above.back().whole_line(), separator)) &&
                           (separator != ' ' || has_names);
    if (!is_headed) separator = own_separator(at);
    const Fields line = fields_of(at.whole_line(), separator);
    if (line.size() == 0) continue;
    if (is_headed || is_edge(at, line, above.empty()))
      edge = line;
    else
      above.push_back(lines = at);
  }
  require(edge.size() > 0 || above.empty() || (above.size() == 1 && fields_of(lines.line(), separator).size() > 1),
          "no line holds an edge as two whole numbers; number the nodes, or call load_named_edge_list");

  // The last line above the edges is their header if it is cut as they are. Any other such line may be an edge.
  for (const Lines& text : above) {
    Fields line = fields_of(text.whole_line(), separator);
    if (line.size() + 1 == edge.size() && text.line().starts_with('"'))
      line.words.insert(line.words.begin(), "");  // R's row names.
    text.require(line.size() + 1 != edge.size() || line.size() < 2 || edge[0] != "1" || !options.columns.empty(),
                 "it may be a title, or a header that leaves out a first column of row numbers", kSayColumns);
    const bool fits = line.size() == edge.size() || (line.size() > edge.size() && separator != ' ') || edge.size() == 0;
    if (!fits || (separator == ' ' && !has_names && own_separator(text) != ' ')) continue;
    text.require(&text == &above.back(), "it may be an edge or a title; make it a comment",
                 has_names ? "" : ", or call load_named_edge_list");
    header = line, header_line = text.line();
  }
  // SNAP and NumPy write the header as a comment.
  const Fields commented = fields_of(
      trimmed(comment.line().substr(std::min(comment.line().find_first_not_of("#%/"), comment.line().size()))),
      separator);
  if (above.empty() && commented.size() == edge.size() && names_ends(commented) &&
      std::ranges::count(commented.words, Role::target, role_of) == 1)
    header = commented, lines = comment;

  type = std::ranges::find(header.words, Role::type, role_of) - header.words.begin();
  if (const std::vector<std::string>& given = options.columns; !given.empty()) {
    const auto place = [&](const char* name) -> std::size_t { return std::ranges::find(given, name) - given.begin(); };
    source = place("source"), target = place("target"),
    weight = place("weight") < given.size() ? place("weight") : kNone;
  } else {
    read_columns(header_line.empty() ? at : lines, edge, has_names);
  }
  if (type == header.size()) type = kNone;
  first_id = options.first_id.value_or(first_id);
  // Many graphs do begin with 0,1. It takes two more signs of a header to cast doubt on that.
  if (options.header || header.size() > 0 || edge[0] != "0" || edge[1] != "1" || (edge.size() > 2 && edge[2] != "2"))
    return;
  Lines next = at;
  const bool is_unlike = next.next() && next.line().find_first_not_of("0123456789,;| \t") != std::string_view::npos &&
                         !is_comment(next.line()) && !next.line().starts_with('#');
  at.require(has_names + (separator != ' ') + is_unlike < 2,
             "it may be an edge, or the numbers that pandas gives its columns; set `header`");
}

void EdgeLayout::read_comment(const Lines& at, bool has_names) {
  using enum Direction;
  std::string_view rest = at.line();
  const std::string_view mark = take_word(rest), kind = take_word(rest), second = take_word(rest);
  at.require(lower_case(mark) != "%%matrixmarket", "it begins a Matrix Market file; call load_matrix_market");
  if (mark == "#" && kind == "Undirected" && (second == "graph:" || (second == "graph" && rest.starts_with(" ("))))
    direction = undirected;
  if (mark != "%" || !rest.empty() || (kind != "asym" && kind != "sym" && kind != "bip")) return;
  first_id = 1;
  if (kind == "sym") direction = second == "positive" || second.starts_with("multi") ? multiple : undirected;
  if (kind == "bip") direction = bipartite;
  at.require(kind != "bip" || !has_names, "its two sets of nodes share their numbers; call load_edge_list");
}

void EdgeLayout::read_columns(const Lines& at, const Fields& edge, bool has_names) {
  width = header.size() > 0 ? header.size() : edge.size();
  if (names_ends(header)) {
    const auto only = [&](Role role) {
      at.require(std::ranges::count(header.words, role, role_of) <= 1, "two of its headings mean the same",
                 kSayColumns);
      const std::size_t column = std::ranges::find(header.words, role, role_of) - header.words.begin();
      return column < width ? column : kNone;
    };
    source = only(Role::source), target = only(Role::target), weight = only(Role::weight);
    if (weight == kNone) weight = only(Role::value);
    for (std::size_t column = 0; weight == kNone && column < width; ++column) {
      if (role_of(header[column]) == Role::other) unexplained.push_back(column);
    }
    return;
  }
  while (width > source + 2 && role_of((header.size() > 0 ? header : edge)[source]) == Role::row_number) ++source;
  target = source + 1, weight = width > source + 2 ? source + 2 : kNone, type = kNone;
  const bool is_konect = first_id == 1;  // Its fourth column is a time.
  at.require(width <= source + (is_konect ? 4 : 3), "it has ", width,
             " fields; keep two or three, add a header that names the source, the target and any weight, or give "
             "`columns` or `separator`");
  at.require(has_names || header.size() > 0 || width < 3 || !at.line().starts_with('"') ||
                 std::ranges::count(at.line(), '"') != 2,
             "its first field may be the name of the row", kSayColumns);
  for (std::size_t column = source; column < header.size(); ++column) {
    const Role role = role_of(header[column]);
    const bool is_id = column == source && width == source + 3 &&
                       (lower_case(header[column]) == "id" || lower_case(header[column]) == "index");
    at.require(!is_id && (role > Role::time || role == static_cast<Role>(column - source)),
               "it names no source and target, and ", excerpt(header[column]), " is out of place", kSayColumns);
  }
}

}  // namespace lacuna::detail
