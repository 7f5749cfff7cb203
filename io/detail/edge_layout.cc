#include "lacuna/io/detail/edge_layout.h"

#include <algorithm>
#include <optional>

namespace lacuna::detail {
namespace {

constexpr std::size_t kNone = EdgeLayout::kNone;
constexpr const char* kSayColumns = "; say which is which with `columns`";

enum class Role { source, target, weight, value, index, type, incidental, unknown };

Role role_of(std::string_view heading) {
  std::string name = lower_case(heading);
  // pandas and R leave the heading of their row numbers empty, and pandas renames it on reading.
  if (name.empty() || name.starts_with("unnamed: ")) return Role::index;
  std::erase_if(name, [](char letter) { return letter == '_' || letter == ' ' || letter == '-' || letter == '.'; });
  for (const std::string_view suffix : {"id", "node"}) {
    if (name.ends_with(suffix) && name != suffix) name.erase(name.size() - suffix.size());
  }
  const auto is = [&](std::initializer_list<std::string_view> names) { return std::ranges::count(names, name) > 0; };
  if (is({"source", "src", "from"})) return Role::source;
  if (is({"target", "dst", "dest", "destination", "to"})) return Role::target;
  if (is({"weight", "weights", "edgeweight"})) return Role::weight;
  if (is({"value", "w"})) return Role::value;
  if (is({"type"})) return Role::type;
  return is({"id", "index", "edge", "key", "label", "name", "kind", "color", "colour", "time", "timestamp", "timeset",
             "interval", "date", "year"})
             ? Role::incidental
             : Role::unknown;
}

std::size_t column_of(const Fields& header, Role role) {
  const auto found = std::ranges::find(header.words, role, role_of);
  return found == header.words.end() ? kNone : found - header.words.begin();
}

/// kNone unless the line names both the source and the target.
std::size_t later_end(const Fields& header) {
  return std::max(column_of(header, Role::source), column_of(header, Role::target));
}

bool has_any(std::string_view words, const char* letters) { return words.find_first_of(letters) != words.npos; }

/// pandas numbers the columns of an array: "0,1", or ",0,1" above its row numbers.
bool counts_columns(const Fields& line, std::size_t first) {
  for (std::size_t column = first; column < line.size(); ++column) {
    if (line[column] != text(column - first)) return false;
  }
  return line.size() >= first + 2;
}

/// R's write.table gives its quoted row names no heading.
bool has_row_names(const Fields& header, const Fields& edge) {
  return header.begins_quoted && edge.begins_quoted && header.size() >= 2 && edge.size() == header.size() + 1;
}

class Survey {
 public:
  Survey(const EdgeListOptions& options, bool has_names) : options_(options), has_names_(has_names) {}

  EdgeLayout run(Lines& lines) {
    for (Lines at = lines; !first_ && at.next();) {
      if (is_comment(at.line())) {
        read_comment(at);
      } else if (const Fields line = fields_of(at); line.size() > 0) {
        const Fields next = fields_after(at);
        if (is_edge(at, line, next)) {
          first_ = at;
          break;
        }
        texts_.push_back(lines = at);
        // "Edges from A to B" is a title if the edges have too few fields for it.
        if (later_end(line) != kNone && (line.separator != ' ' || next.size() == 0 || next.size() > later_end(line)))
          header_ = at;
      }
    }
    require(first_ || header_ || texts_.size() <= 1,
            "no line holds an edge as two whole numbers; number the nodes, or call load_named_edge_list");
    if (first_) edge_ = fields_of(*first_);
    if (first_ && !header_) find_header(*first_);
    if (first_ && !header_ && comment_ && is_commented_header(*comment_)) header_ = lines = *comment_;
    read_columns();
    return layout_;
  }

 private:
  Fields fields_of(const Lines& at) const {
    std::string_view line = at.whole_line();
    if (is_comment(at.line())) line = at.line().substr(std::min(at.line().find_first_not_of("#%/"), at.line().size()));
    char separator = has_names_ && has_any(trimmed(line), "\t") ? '\t' : separator_of(trimmed(line));
    if (header_ && !is_comment(header_->line())) {
      const char above = separator_of(header_->line());
      if ((above != ' ' || (has_names_ && separator != '\t')) && line.find(above) != line.npos) separator = above;
    }
    Fields fields;
    fields.split(line, options_.separator.value_or(separator), has_names_ || header_ ? kNone : 1);
    return fields;
  }

  Fields fields_after(Lines at) const {
    while (at.next()) {
      if (is_comment(at.line())) continue;
      if (Fields line = fields_of(at); line.size() > 0) return line;
    }
    return {};
  }

  void read_comment(const Lines& at) {
    using enum EdgeLayout::Direction;
    comment_ = at;
    std::string_view rest = at.line();
    const std::string_view mark = take_word(rest), kind = take_word(rest), second = take_word(rest);
    at.require(lower_case(mark) != "%%matrixmarket", "it begins a Matrix Market file; call load_matrix_market");
    if (mark == "%" && rest.empty() && (kind == "asym" || kind == "sym" || kind == "bip")) {
      is_konect_ = true;
      layout_.first_id = 1;
      if (kind == "sym")
        layout_.direction = second == "positive" || second.starts_with("multi") ? multiple : undirected;
      if (kind == "bip") layout_.direction = bipartite;
      at.require(kind != "bip" || !has_names_, "its two sets of nodes share their numbers; call load_edge_list");
    }
    if (mark == "#" && kind == "Undirected" && (second == "graph:" || (second == "graph" && rest.starts_with(" ("))))
      layout_.direction = undirected;
  }

  /// A line that may be an edge is one, right or wrong, so that a broken edge is an error.
  bool is_edge(const Lines& at, const Fields& line, const Fields& next) const {
    if (options_.header) return !*options_.header || !texts_.empty();
    if (later_end(line) != kNone && !(has_names_ && header_)) return false;
    if (at.line().find_first_not_of("-=+|:, \t") == std::string_view::npos) return false;  // A rule under a header.
    if (header_) return true;
    if (line[0].empty() && !next[0].empty() && counts_columns(line, 1)) return false;
    // Many graphs do begin with 0,1. It takes two more signs of a header to cast doubt on that.
    const auto is_unlike = [](std::string_view word) { return !looks_numeric(word) || has_any(word, "."); };
    at.require(!counts_columns(line, 0) ||
                   has_names_ + (line.separator != ' ') + std::ranges::any_of(next.words, is_unlike) < 2,
               "it may be an edge, or the numbers that pandas gives its columns; set `header`");
    if (has_names_) {
      const bool is_title = line.size() < 2 || (line.separator == ' ' && next.separator != ' ');
      const bool heads_weights = line.size() == 3 && !looks_numeric(line[2]) && looks_numeric(next[2]);
      return !is_title && !heads_weights && !line[0].empty() && !has_row_names(line, next);
    }
    Fields bare;
    bare.split(at.line(), line.separator);
    if (looks_numeric(bare[0])) return true;
    if (line.separator != ' ') return std::ranges::any_of(bare.words, looks_numeric);
    return looks_numeric(bare[1]) && bare.size() <= 3 && next.separator == ' ';
  }

  /// The last line of text that is cut as the edges are. One before it is more likely an edge than a title.
  void find_header(const Lines& first) {
    std::optional<Lines> found;
    for (auto at = texts_.rbegin(); at != texts_.rend(); ++at) {
      const Fields line = fields_of(*at);
      const bool is_alike = line.separator == edge_.separator && line.size() >= 2;
      const bool fits = is_alike && (line.size() == edge_.size() || line.size() == edge_.size() + edge_.empty_at_end ||
                                     has_row_names(line, edge_));
      const bool is_prose = std::ranges::any_of(line.words, [](std::string_view word) { return has_any(word, " "); });
      if (fits && !found) {
        found = *at;
        continue;
      }
      at->require(options_.header || !(has_names_ || (fits && !is_prose)),
                  "it may be an edge or a title; make it a comment",
                  has_names_ ? "" : ", or call load_named_edge_list");
      const bool counts_rows = is_alike && line.size() + 1 == edge_.size() && edge_[0] == "1" &&
                               fields_after(first)[0] == "2" && !has_any(edge_[2], ".,");
      at->require(found || !counts_rows || !options_.columns.empty(),
                  "it may be a title, or a header that leaves out a first column of row numbers", kSayColumns);
    }
    header_ = found;
  }

  /// As SNAP and NumPy write it. Every word must be known, since prose may hold "from" and "to".
  bool is_commented_header(const Lines& at) const {
    const Fields line = fields_of(at);
    return texts_.empty() && line.size() == edge_.size() && later_end(line) != kNone &&
           column_of(line, Role::unknown) == kNone && std::ranges::count(line.words, Role::target, role_of) == 1;
  }

  void read_columns() {
    Fields header = header_ ? fields_of(*header_) : Fields();
    if (has_row_names(header, edge_)) header.words.insert(header.words.begin(), "");
    layout_.has_header = header_ && !is_comment(header_->line());
    layout_.separator = (first_ ? edge_ : header).separator;
    if (layout_.has_header && !(std::ranges::all_of(header.words, looks_numeric) && looks_numeric(edge_[0])))
      layout_.repeated_line = header_->line();
    for (const char other : std::string_view(has_names_ && !options_.separator ? " ,;|" : "")) {
      if (layout_.separator != other && layout_.separator != '\t' &&
          (!layout_.has_header || header_->line().find(other) != std::string_view::npos))
        layout_.other_separators += other;
    }
    layout_.first_id = options_.first_id.value_or(layout_.first_id);
    layout_.type = column_of(header, Role::type);
    layout_.width = header.size();
    if (const std::vector<std::string>& given = options_.columns; !given.empty()) {
      const auto place = [&](const char* name) -> std::size_t {
        return std::ranges::count(given, name) == 0 ? kNone : std::ranges::find(given, name) - given.begin();
      };
      layout_.source = place("source"), layout_.target = place("target"), layout_.weight = place("weight");
      layout_.width = kNone;
    } else if (header_ && later_end(header) != kNone) {
      read_named_columns(*header_, header);
    } else if (header_) {
      read_columns_in_order(*header_, header);
    } else if (first_) {
      read_bare_columns(*first_);
    }
    layout_.begins_with_text =
        layout_.has_header && (has_names_ || (layout_.source != 0 && layout_.target != 0)) && !looks_numeric(edge_[0]);
  }

  void read_named_columns(const Lines& at, const Fields& header) {
    // A column of text, such as "source" beside "source_id", gives way to one of numbers.
    const auto only = [&](Role role) {
      std::size_t found = kNone;
      for (std::size_t column = 0; column < header.size(); ++column) {
        if (role_of(header[column]) != role || !(has_names_ || looks_numeric(edge_[column]))) continue;
        at.require(found == kNone, excerpt(header[found]), " and ", excerpt(header[column]), " mean the same",
                   kSayColumns);
        found = column;
      }
      return found == kNone ? column_of(header, role) : found;
    };
    layout_.source = only(Role::source), layout_.target = only(Role::target), layout_.weight = only(Role::weight);
    if (layout_.weight == kNone) layout_.weight = only(Role::value);
    for (std::size_t column = 0; layout_.weight == kNone && column < header.size(); ++column) {
      if (role_of(header[column]) == Role::unknown) layout_.unexplained.emplace_back(column, header[column]);
    }
  }

  void read_columns_in_order(const Lines& at, const Fields& header) {
    std::size_t first = 0;
    while (header.size() > first + 2 && role_of(header[first]) == Role::index) ++first;
    const std::size_t count = header.size() - first;
    at.require(count <= 3, "it names no source and target, and ", excerpt(header[first + 3]), " is a fourth column",
               kSayColumns);
    for (std::size_t place = 0; place < count; ++place) {
      const Role role = role_of(header[first + place]);
      const bool is_doubtful =
          role <= Role::weight ? role != static_cast<Role>(place) : count == 3 && is_incidental(header[first + place]);
      at.require(!is_doubtful, "it names no source and target, and by its place ", excerpt(header[first + place]),
                 " would be the ",
                 place == 0   ? "source"
                 : place == 1 ? "target"
                              : "weight",
                 kSayColumns);
    }
    layout_.source = first, layout_.target = first + 1, layout_.weight = count == 3 ? first + 2 : kNone;
    layout_.type = kNone;
    layout_.width = std::max<std::size_t>(layout_.width, 2);
  }

  void read_bare_columns(const Lines& at) {
    edge_.split(at.line(), edge_.separator, has_names_ ? kNone : 1);
    layout_.width = edge_.size();
    // KONECT's fourth column is a time.
    at.require(edge_.size() <= (is_konect_ ? 4 : 3), "it has ", edge_.size(),
               " fields; keep two or three, add a header that names the source, the target and any weight, or give "
               "`columns` or `separator`");
    at.require(has_names_ || edge_.size() < 3 || std::ranges::count(at.line(), '"') != 2 || !edge_.begins_quoted,
               "its first field may be the name of the row", kSayColumns);
    if (edge_.size() >= 3) layout_.weight = 2;
  }

  const EdgeListOptions& options_;
  const bool has_names_;
  bool is_konect_ = false;
  HostVector<Lines> texts_;  // The lines before the first edge, but for comments.
  std::optional<Lines> header_, comment_, first_;
  Fields edge_;  // Those of the first.
  EdgeLayout layout_;
};

}  // namespace

EdgeLayout read_edge_layout(Lines& lines, const EdgeListOptions& options, bool has_names) {
  return Survey(options, has_names).run(lines);
}

bool are_headings(std::string_view first, std::string_view second) {
  const Role role = role_of(first);
  return role <= Role::target && role_of(second) == (role == Role::source ? Role::target : Role::source);
}

bool is_incidental(std::string_view name) {
  const Role role = role_of(name);
  return role == Role::index || role == Role::type || role == Role::incidental;
}

}  // namespace lacuna::detail
