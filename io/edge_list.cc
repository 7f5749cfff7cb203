#include "lacuna/io/edge_list.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "lacuna/io/detail/edge_layout.h"
#include "lacuna/io/detail/entry_list.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/text.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

constexpr std::size_t kNone = EdgeLayout::kNone;

/// Such as 1,234 or 1.000, where the mark may group thousands or begin a fraction.
bool may_group_thousands(std::string_view field, char mark) {
  field.remove_prefix(std::min(field.find_first_not_of("+-"), field.size()));
  const std::size_t at = field.find_first_not_of("0123456789");
  return at >= 1 && at <= 3 && field[0] != '0' && field[at] == mark && field.size() == at + 4;
}

/// Cuts Python's text off `rest`, up to a mark that is outside any quotes and brackets.
std::string_view take_until(std::string_view& rest, char mark) {
  std::size_t end = 0;
  char quote = 0;
  for (int64_t depth = 0; end < rest.size() && (quote != 0 || depth > 0 || rest[end] != mark); ++end) {
    const char letter = rest[end];
    if (quote != 0) {
      if (letter == '\\') ++end;
      if (letter == quote) quote = 0;
    } else if (letter == '\'' || letter == '"') {
      quote = letter;
    } else {
      depth += std::ranges::count("([{", letter) - std::ranges::count(")]}", letter);
    }
  }
  const std::string_view taken = trimmed(rest.substr(0, end));
  rest.remove_prefix(std::min(end + 1, rest.size()));
  return taken;
}

/// Without its quotes, or the np.float64( ) round it.
std::string_view plain_value(std::string_view value) {
  if (value.starts_with("np.") && value.ends_with(')')) value.remove_prefix(std::min(value.find('('), value.size()));
  const bool is_wrapped = value.size() >= 2 && std::string_view("'\"(").find(value[0]) != std::string_view::npos;
  return is_wrapped ? value.substr(1, value.size() - 2) : value;
}

class EdgeReader {
 public:
  EdgeReader(const std::filesystem::path& path, const EdgeListOptions& options, bool has_names)
      : text_(read_text(path)),
        lines_(text_),
        options_(options),
        has_names_(has_names),
        layout_(read_edge_layout(lines_, options, has_names)) {}

  NamedGraph read() {
    // A # begins a comment only once every field that matters has begun.
    const std::size_t plain =
        has_names_ ? kNone : std::max({layout_.source + 1, layout_.target + 1, layout_.weight + 1, layout_.type + 1});
    std::optional<Lines> doubtful;
    while (lines_.next()) {
      if (lines_.line() == layout_.repeated_line) continue;
      fields_.split(layout_.has_header ? lines_.whole_line() : lines_.line(), layout_.separator, plain);
      if (fields_.size() == 0 || (is_comment(lines_.line()) && !is_marked_edge())) continue;
      if (has_names_ && edges_.empty() && may_be_header()) doubtful = lines_;
      read_edge();
      std::erase_if(layout_.other_separators, [&](char other) { return !may_separate(other); });
    }
    require(!edges_.empty() || options_.nodes || (has_names_ && layout_.has_header),
            "no line holds an edge; give `nodes` for a graph with no edges");
    if (!edges_.empty() && !layout_.other_separators.empty())
      fail("'", layout_.separator, "' or '", layout_.other_separators[0], "' may separate the names; set `separator`");
    const auto touches_first = [&](const Edge& edge) {
      const bool repeats_it = edge.source == edges_[0].source && edge.target == edges_[0].target;
      return !repeats_it && std::min(edge.source, edge.target) <= edges_[0].target;
    };
    if (doubtful) {
      doubtful->require(std::ranges::any_of(edges_, touches_first),
                        "it may be a header or an edge, since its names are in no other edge; set `header`");
    }
    std::vector<std::string> names(numbers_.size());
    for (const auto& [name, number] : numbers_) {
      for (std::size_t at = 0; at < name.size(); at += name.substr(at).starts_with("\"\"") ? 2 : 1)
        names[number] += name[at];
    }
    if (layout_.direction < EdgeLayout::Direction::multiple) settle_ways_back(names);
    return {matrix(), std::move(names)};
  }

 private:
  struct Edge {
    std::int32_t source, target;
    double weight;
    bool is_undirected;
  };

  /// Whether what begins as a comment does is an edge with a first field such as #ff0000.
  bool is_marked_edge() const {
    std::string_view rest = lines_.line();
    const bool is_whole = fields_.size() > std::max(layout_.source, layout_.target) && fields_.size() <= layout_.width;
    if (!is_whole || take_word(rest).find_first_not_of("#%/") == std::string_view::npos) return false;
    if (!has_names_)
      return layout_.begins_with_text && looks_numeric(fields_[layout_.source]) &&
             looks_numeric(fields_[layout_.target]);
    lines_.require(layout_.has_header, "it may be a comment or an edge; add a header, or a blank after its first mark");
    return layout_.begins_with_text;
  }

  bool may_be_header() const {
    return !options_.header && !layout_.has_header && layout_.weight == kNone && fields_.attributes.empty() &&
           !looks_numeric(fields_[layout_.source]) && !looks_numeric(fields_[layout_.target]);
  }

  /// Whether this letter stands in the line's names, and would also cut the line into an edge.
  bool may_separate(char letter) const {
    const auto holds_it = [&](std::size_t column) { return fields_[column].find(letter) != std::string_view::npos; };
    Fields other;
    if (holds_it(layout_.source) || holds_it(layout_.target)) other.split(lines_.line(), letter, kNone);
    return other.size() == 2 || (other.size() > 2 && (looks_numeric(other[2]) || !options_.columns.empty()));
  }

  std::int32_t node(std::size_t column, const char* what) {
    const std::string_view word = fields_[column];
    if (has_names_) {
      lines_.require(!word.empty(), what, " is missing");
      lines_.require(numbers_.size() < INT32_MAX, "there are too many nodes");
      return numbers_.try_emplace(word, static_cast<std::int32_t>(numbers_.size())).first->second;
    }
    lines_.require(!may_group_thousands(word, '.'), what, " is ambiguous: write the id without a point");
    if (!word.empty() && !looks_numeric(word) && (word[0] < '0' || word[0] > '9'))
      lines_.require(false, what, " cannot be ", excerpt(word),
                     "; make a title a comment, or if nodes have names, call load_named_edge_list");
    const int64_t first = layout_.first_id, last = first + options_.nodes.value_or(INT32_MAX) - 1;
    return static_cast<std::int32_t>(lines_.number_within(word, what, first, last) - first);
  }

  void require_no_number(std::string_view value, std::string_view name) const {
    if (!looks_numeric(value)) return;
    lines_.require(false, "the numbers in ", excerpt(name),
                   " may be weights; name them weight, or take them or leave them out with `columns`");
  }

  std::string_view weight_in_attributes() const {
    std::string_view rest = fields_.attributes.substr(1, fields_.attributes.size() - 2), other, number;
    while (!rest.empty()) {
      const std::string_view name = plain_value(take_until(rest, ':')), value = plain_value(take_until(rest, ','));
      if (name == "weight") return value;
      if (looks_numeric(value) && !is_incidental(name)) other = name, number = value;
    }
    require_no_number(number, other);
    return "1";
  }

  double weight() const {
    const bool has_attributes = !fields_.attributes.empty() && (options_.columns.empty() || layout_.weight == 2);
    if (layout_.weight == kNone && !has_attributes) return 1;
    std::string digits(has_attributes ? weight_in_attributes() : fields_[layout_.weight]);
    lines_.require(
        !may_group_thousands(digits, ','),
        "the weight's comma may group thousands or begin a fraction; write it with a point, or with neither");
    if (digits.find('.') == std::string::npos && std::ranges::count(digits, ',') == 1)
      std::ranges::replace(digits, ',', '.');
    return lines_.number<double>(digits, "the weight");
  }

  void read_edge() {
    lines_.require(!fields_.ends_in_quotes, "a quote is not closed");
    lines_.require(fields_.size() <= layout_.width, "it has ", fields_.size(), " fields, but ",
                   layout_.has_header ? "the header" : "the first edge", " has ", layout_.width);
    std::erase_if(layout_.unexplained, [&](const auto& column) {
      require_no_number(fields_[column.first], column.second);
      return !fields_[column.first].empty();
    });
    lines_.require(!has_names_ || fields_.separator == layout_.separator, "it has no tab between its names");
    const std::string type = lower_case(fields_[layout_.type]);
    const std::size_t known = numbers_.size();
    const std::int32_t source = node(layout_.source, "the source"), target = node(layout_.target, "the target");
    lines_.require(numbers_.size() < known + 2 || !options_.columns.empty() || options_.header == false ||
                       !are_headings(fields_[layout_.source], fields_[layout_.target]),
                   "it may be an edge, or the header of another file; delete it, or give `columns`");
    edges_.push_back({source, target, weight(),
                      options_.undirected || layout_.direction != EdgeLayout::Direction::as_listed ||
                          type == "undirected" || type == "mutual"});
  }

  /// Undirected edges that the file lists both ways need no way back, but the two ways must agree.
  void settle_ways_back(const std::vector<std::string>& names) {
    const auto ends = [](const Edge& edge) { return std::pair<int, int>(std::minmax(edge.source, edge.target)); };
    const auto name = [&](int node) { return has_names_ ? excerpt(names[node]) : text(node + layout_.first_id); };
    const auto undirected = std::ranges::partition(edges_, std::logical_not(), &Edge::is_undirected);
    std::ranges::sort(undirected, {}, ends);
    for (auto first = undirected.begin(), last = first; first != undirected.end(); first = last) {
      double forth = 0, back = 0;
      bool lists_way_back = false;
      for (; last != undirected.end() && ends(*last) == ends(*first); ++last) {
        lists_way_back = lists_way_back || last->source != first->source;
        (last->source == first->source ? forth : back) += last->weight;
      }
      if (!lists_way_back) continue;
      if (forth != back) {
        fail("the edges from ", name(first->source), " to ", name(first->target), " weigh ", forth,
             ", and those back weigh ", back, "; to add the two, load it as directed and add its transpose");
      }
      std::for_each(first, last, [](Edge& edge) { edge.is_undirected = false; });
    }
  }

  CsrTensor matrix() {
    const bool has_two_sets = layout_.direction == EdgeLayout::Direction::bipartite && !edges_.empty();
    const int64_t shift = has_two_sets ? std::ranges::max(edges_, {}, &Edge::source).source + 1 : 0;
    EntryList<double> entries;
    int64_t nodes = 0;
    for (const Edge& edge : edges_) {
      const int64_t source = edge.source, target = edge.target + shift;
      entries.add(target, source, edge.weight);
      if (source != target && edge.is_undirected) entries.add(source, target, edge.weight);
      nodes = std::max({nodes, source + 1, target + 1});
    }
    edges_ = HostVector<Edge>();
    require(nodes <= options_.nodes.value_or(nodes), "`nodes` must count both sets of nodes, which are ", nodes);
    nodes = options_.nodes.value_or(nodes);
    return entries.matrix({nodes, nodes}, options_.values);
  }

  const HostVector<char> text_;
  Lines lines_;
  const EdgeListOptions& options_;
  const bool has_names_;
  EdgeLayout layout_;
  Fields fields_;
  HostVector<Edge> edges_;
  std::unordered_map<std::string_view, std::int32_t, std::hash<std::string_view>, std::equal_to<>,
                     ChargedAllocator<std::pair<const std::string_view, std::int32_t>>>
      numbers_;
};

NamedGraph load(const std::filesystem::path& path, const EdgeListOptions& options, bool has_names) {
  for (const int64_t number : {options.nodes.value_or(0), options.first_id.value_or(0)}) {
    require(number >= 0 && number <= INT32_MAX, "nodes and first_id must be from 0 to ", INT32_MAX, ", not ", number);
  }
  const auto count = [&](const char* name) { return std::ranges::count(options.columns, name); };
  require(options.columns.empty() || (count("source") == 1 && count("target") == 1 && count("weight") <= 1 &&
                                      2 + count("weight") + count("") == std::ssize(options.columns)),
          R"(columns must hold "source" and "target", and besides them only one "weight" and any number of "")");
  return blaming(path, [&] { return EdgeReader(path, options, has_names).read(); });
}

}  // namespace

CsrTensor load_edge_list(const std::filesystem::path& path, const EdgeListOptions& options) {
  const OpScope scope("load_edge_list");
  return load(path, options, false).edges;
}

NamedGraph load_named_edge_list(const std::filesystem::path& path, const EdgeListOptions& options) {
  const OpScope scope("load_named_edge_list");
  require(!options.nodes && options.first_id.value_or(0) == 0, "nodes and first_id do not apply to nodes with names");
  return load(path, options, true);
}

}  // namespace lacuna
