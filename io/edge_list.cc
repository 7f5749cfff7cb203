#include "lacuna/io/edge_list.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "lacuna/io/detail/edge_layout.h"
#include "lacuna/io/detail/entry_list.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr std::size_t kNone = EdgeLayout::kNone;

/// Such as 1,234 or 1.000, where the mark may group thousands or begin a fraction.
bool may_group_thousands(std::string_view field, char mark) {
  field.remove_prefix(std::min(field.find_first_not_of("+-"), field.size()));
  const std::size_t at = field.find_first_not_of("0123456789");
  return at >= 1 && at <= 3 && field[0] != '0' && field[at] == mark && field.size() == at + 4;
}

class EdgeReader {
 public:
  EdgeReader(const std::filesystem::path& path, const EdgeListOptions& options, bool has_names)
      : text_(read_text(path)),
        lines_(text_),
        options_(options),
        has_names_(has_names),
        layout_(lines_, options, has_names) {}

  NamedGraph read() {
    std::optional<Lines> doubtful;
    // Any of these that cuts every line into an edge too may be the true separator.
    std::string rivals = has_names_ && !options_.separator && layout_.separator != '\t' ? " ,;|" : "";
    if (const std::string_view header = layout_.header_line; !header.empty())
      std::erase_if(rivals, [&](char other) { return header.find(other) == header.npos; });
    while (lines_.next()) {
      // Files may be joined. But a header of numbers may also be an edge.
      if (lines_.line() == layout_.header_line && (has_names_ || !looks_numeric(layout_.header[0]))) continue;
      fields_.split(lines_.whole_line(), layout_.separator);
      if (fields_.size() == 0 || (is_comment(lines_.line()) && !is_marked_edge())) continue;
      if (has_names_ && edges_.empty() && may_be_header()) doubtful = lines_;
      read_edge();
      std::erase_if(rivals, [&](char other) { return other == layout_.separator || !may_separate(other); });
    }
    require(!edges_.empty() || options_.nodes || (has_names_ && !layout_.header_line.empty()),
            "no line holds an edge; give `nodes` for a graph with no edges");
    if (!edges_.empty() && !rivals.empty())
      fail("'", layout_.separator, "' or '", rivals[0], "' may separate the names; set `separator`");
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
    lines_.require(!has_names_ || !layout_.header_line.empty(),
                   "it may be a comment or an edge; add a header, or a blank after its first mark");
    const bool has_ends =
        has_names_ || (looks_numeric(fields_[layout_.source]) && looks_numeric(fields_[layout_.target]));
    return !layout_.header_line.empty() && !layout_.header[0].empty() && has_ends;
  }

  bool may_be_header() const {
    return !options_.header && layout_.header.size() == 0 && layout_.weight == kNone &&
           !looks_numeric(fields_[layout_.source]) && !looks_numeric(fields_[layout_.target]);
  }

  /// Whether this letter stands in the line's names, and would also cut the line into an edge.
  bool may_separate(char letter) const {
    const auto holds_it = [&](std::size_t column) { return fields_[column].find(letter) != std::string_view::npos; };
    Fields other;
    if (holds_it(layout_.source) || holds_it(layout_.target)) other.split(lines_.line(), letter);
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

  /// From NetworkX's {'weight': 2.5} or {'weight': np.float64(2.5)}.
  std::string_view weight_in(std::string_view attributes) const {
    constexpr std::string_view kKey = "'weight': ";
    const std::size_t at = attributes.find(kKey);
    const bool is_clear = at == attributes.npos ? attributes.find_first_of("0123456789") == attributes.npos
                                                : at == attributes.rfind(kKey) && attributes.rfind('{') == 0;
    lines_.require(
        is_clear,
        "it is not clear which of its attributes is the weight; write only that, or leave them out with `columns`");
    if (at == attributes.npos) return "1";
    attributes.remove_prefix(at + kKey.size());
    if (attributes.starts_with("np.")) attributes.remove_prefix(attributes.find('(') + 1);
    return attributes.substr(0, attributes.find_first_of(",)}"));
  }

  double weight() const {
    if (layout_.weight == kNone) return 1;
    const std::string_view field = fields_[layout_.weight];
    std::string digits(field.starts_with('{') ? weight_in(field) : field);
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
                   layout_.header_line.empty() ? "the first edge" : "the header", " has ", layout_.width);
    for (const std::size_t column : layout_.unexplained) {
      if (looks_numeric(fields_[column]))
        lines_.require(false, "the numbers in ", excerpt(layout_.header[column]),
                       " may be weights; name them weight, or take them or leave them out with `columns`");
    }
    lines_.require(!has_names_ || layout_.separator != '\t' || lines_.line().find('\t') != std::string_view::npos,
                   "it has no tab between its names");
    const std::string type = lower_case(fields_[layout_.type]);
    const std::size_t known = numbers_.size();
    const std::int32_t source = node(layout_.source, "the source"), target = node(layout_.target, "the target");
    lines_.require(
        numbers_.size() < known + 2 || !options_.columns.empty() || options_.header == false || !names_ends(fields_),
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
