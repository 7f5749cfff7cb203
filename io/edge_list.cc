#include "lacuna/io/edge_list.h"

#include <algorithm>

#include "lacuna/io/detail/entry_list.h"
#include "lacuna/io/detail/lines.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

using Fields = HostVector<std::string_view>;

constexpr std::string_view kDigits = "0123456789";

/// A spreadsheet's error in the first cell also begins with #, and must not be passed over.
bool is_comment(std::string_view line) {
  for (const char* error : {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}) {
    if (line.starts_with(error)) return false;
  }
  return line.starts_with('#') || line.starts_with('%') || line.starts_with("//");
}

bool looks_numeric(std::string_view field) {
  return field.find_first_of(kDigits) != std::string_view::npos &&
         field.find_first_not_of("0123456789+-.,eE") == std::string_view::npos;
}

/// Such as 1,234 or 1.000, where the mark may group thousands or begin a fraction.
bool may_group_thousands(std::string_view field, char mark) {
  field.remove_prefix(std::min(field.find_first_not_of("+-"), field.size()));
  const std::size_t at = field.find_first_not_of(kDigits);
  return at >= 1 && at <= 3 && field[0] != '0' && field[at] == mark && field.size() == at + 4;
}

/// The one that follows the first field, which is a number or a name. A space stands for any blanks.
char separator_of(std::string_view line) {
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

/// Without their quotes, a comment after them, or empty ones at the end.
void split(std::string_view line, char separator, Fields& fields) {
  fields.clear();
  bool in_quotes = false;
  for (std::size_t begin = 0, at = 0; at <= line.size(); ++at) {
    const bool is_end = at == line.size() || (!in_quotes && line[at] == '#' && at > 0 && is_space(line[at - 1]));
    if (!is_end) in_quotes = in_quotes != (line[at] == '"');
    if (!is_end && (in_quotes || (separator == ' ' ? !is_space(line[at]) : line[at] != separator))) continue;
    std::string_view field = trimmed(line.substr(begin, at - begin));
    if (field.size() >= 2 && field.starts_with('"') && field.ends_with('"'))
      field = trimmed(field.substr(1, field.size() - 2));
    if (separator != ' ' || at > begin) fields.push_back(field);
    if (is_end) break;
    begin = at + 1;
  }
  while (!fields.empty() && fields.back().empty()) fields.pop_back();
}

class EdgeReader {
 public:
  EdgeReader(const InputFile& file, const EdgeListOptions& options) : file_(file), lines_(file), options_(options) {}

  CsrTensor read() {
    while (const std::optional<std::string_view> line = lines_.next()) {
      if (is_comment(*line)) continue;
      if (field_count_ == 0) separator_ = separator_of(*line);
      split(*line, separator_ == '\t' && line->find('\t') == std::string_view::npos ? ' ' : separator_, fields_);
      if (fields_.empty()) continue;
      if (field_count_ == 0 && is_heading()) {
        read_heading();
      } else {
        if (field_count_ == 0) settle_columns();
        read_edge();
      }
    }
    file_.require(
        field_count_ > 0 || (headings_ <= 1 && options_.nodes.has_value()),
        "no line holds an edge as two whole numbers; number the nodes, or give `nodes` for a graph with no edges");
    const int64_t nodes = options_.nodes.value_or(highest_ + 1);
    return entries_.matrix(file_, {nodes, nodes}, options_.values);
  }

 private:
  static constexpr std::size_t kNone = SIZE_MAX;

  /// A header, or a title above one. A line with a number where an edge would begin is an edge, right or wrong.
  bool is_heading() const {
    const auto has_number = [&](std::size_t column) {
      return column < fields_.size() && looks_numeric(fields_[column]);
    };
    if (is_named_) return !has_number(source_) && !has_number(target_) && fields_.size() <= std::max(source_, target_);
    return !has_number(0) && (!has_number(1) || (separator_ == ' ' && fields_.size() > 3));
  }

  void read_heading() {
    ++headings_;
    const auto column_named = [&](std::initializer_list<std::string_view> names) {
      const auto found = std::ranges::find_if(fields_, [&](std::string_view field) {
        std::string name = lower_case(field);
        std::erase_if(name, [](char letter) { return letter == '_' || letter == ' ' || letter == '-'; });
        for (const std::string_view suffix : {"id", "node"})
          name.resize(name.size() - (name.ends_with(suffix) ? suffix.size() : 0));
        return std::ranges::find(names, name) != names.end();
      });
      return found == fields_.end() ? kNone : static_cast<std::size_t>(found - fields_.begin());
    };
    const std::size_t source = column_named({"source", "src", "from"}),
                      target = column_named({"target", "dst", "dest", "destination", "to"});
    if (source == kNone || target == kNone) return;
    is_named_ = true;
    source_ = source;
    target_ = target;
    weight_ = column_named({"weight", "value", "w"});
    heading_size_ = fields_.size();
  }

  void settle_columns() {
    field_count_ = fields_.size();
    if (is_named_) return;
    lines_.require(field_count_ <= 3, "it has ", field_count_,
                   " fields; keep two or three, or add a header that names the source, the target and any weight");
    if (field_count_ == 3) weight_ = 2;
  }

  std::string_view field(std::size_t column) const {
    return column < fields_.size() ? fields_[column] : std::string_view();
  }

  int64_t node(std::size_t column, const char* what) {
    lines_.require(!may_group_thousands(field(column), '.'), what, " is ambiguous: write the id without a point");
    const int64_t last = options_.first_id + options_.nodes.value_or(INT32_MAX) - 1;
    const int64_t id = lines_.number_within(field(column), what, options_.first_id, last) - options_.first_id;
    highest_ = std::max(highest_, id);
    return id;
  }

  double weight() const {
    if (weight_ == kNone) return 1;
    std::string digits(field(weight_));
    lines_.require(
        !may_group_thousands(digits, ','),
        "the weight's comma may group thousands or begin a fraction; write it with a point, or with neither");
    if (digits.find('.') == std::string::npos) std::ranges::replace(digits, ',', '.');
    return lines_.number<double>(digits, "the weight");
  }

  void read_edge() {
    const std::size_t most = is_named_ ? heading_size_ : field_count_;
    lines_.require(fields_.size() <= most, "it has ", fields_.size(), " fields, but ",
                   is_named_ ? "the header" : "the first edge", " has ", most);
    const int64_t source = node(source_, "the source"), target = node(target_, "the target");
    const double value = weight();
    entries_.add(target, source, value);
    if (options_.undirected && source != target) entries_.add(source, target, value);
  }

  const InputFile& file_;
  Lines lines_;
  const EdgeListOptions& options_;
  char separator_ = ' ';
  Fields fields_;
  bool is_named_ = false;
  std::size_t source_ = 0, target_ = 1, weight_ = kNone;
  std::size_t heading_size_ = 0, field_count_ = 0;  // The second is 0 until the first edge.
  int64_t headings_ = 0, highest_ = -1;
  EntryList<double> entries_;
};

}  // namespace

CsrTensor load_edge_list(const std::filesystem::path& path, const EdgeListOptions& options) {
  const OpScope scope("load_edge_list");
  for (const int64_t number : {options.nodes.value_or(0), options.first_id}) {
    require(number >= 0 && number <= INT32_MAX, "nodes and first_id must be from 0 to ", INT32_MAX, ", not ", number);
  }
  const InputFile file(path);
  return EdgeReader(file, options).read();
}

}  // namespace lacuna
