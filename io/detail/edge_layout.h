#pragma once

#include <vector>

#include "lacuna/io/detail/lines.h"
#include "lacuna/io/edge_list.h"

// How the lines of an edge list are cut, and what the lines above its first edge say about them.

namespace lacuna::detail {

struct Fields {
  /// A space as the separator stands for any blanks. NetworkX's dictionary is one field.
  void split(std::string_view line, char separator);

  /// Empty ones at the end do not count.
  std::size_t size() const { return words.size(); }
  /// Without its quotes; empty if there is none.
  std::string_view operator[](std::size_t column) const { return column < size() ? words[column] : ""; }

  HostVector<std::string_view> words;
  bool ends_in_quotes = false;
};

bool is_comment(std::string_view line);
/// Also true of what tools write for a missing number.
bool looks_numeric(std::string_view field);

struct EdgeLayout {
  static constexpr std::size_t kNone = SIZE_MAX;
  enum class Direction {
    as_listed,
    undirected,  ///< The file may list the way back, or not.
    multiple,    ///< KONECT's sym with repeated edges, where each line is another edge whichever way it is written.
    bipartite,   ///< KONECT's bip, whose targets are numbered apart from its sources.
  };

  /// Moves `lines` past the titles and the header.
  EdgeLayout(Lines& lines, const EdgeListOptions& options, bool has_names);

  char separator = ' ';
  std::string_view header_line;  ///< Empty if there is none.
  Fields header;                 ///< It may also come from a comment.
  std::size_t source = 0, target = 1, weight = kNone;
  std::size_t type = kNone;              ///< Where Gephi says whether an edge is directed.
  std::size_t width = kNone;             ///< The most fields on a line.
  std::vector<std::size_t> unexplained;  ///< Numbers in these columns might be the weights.
  int64_t first_id = 0;
  Direction direction = Direction::as_listed;

 private:
  void read_comment(const Lines& at, bool has_names);
  void read_columns(const Lines& at, const Fields& edge, bool has_names);
};

/// Whether the line has headings for both a source and a target.
bool names_ends(const Fields& line);

}  // namespace lacuna::detail
