#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lacuna/io/detail/fields.h"
#include "lacuna/io/detail/lines.h"
#include "lacuna/io/edge_list.h"

// What the comments, titles and header above an edge list's first edge say about its lines.

namespace lacuna::detail {

struct EdgeLayout {
  static constexpr std::size_t kNone = SIZE_MAX;
  enum class Direction {
    as_listed,
    undirected,  ///< The file may list the way back, or not.
    multiple,    ///< KONECT's sym with repeated edges, where each line is another edge whichever way it is written.
    bipartite,   ///< KONECT's bip, whose targets are numbered apart from its sources.
  };

  char separator = ' ';
  std::size_t source = 0, target = 1, weight = kNone;
  std::size_t type = kNone;  ///< Where Gephi says whether an edge is directed.
  std::size_t width = 0;     ///< The most fields on a line.
  std::int64_t first_id = 0;
  bool has_header = false;
  /// The header, which comes again where files were joined. Empty if an edge could look the same.
  std::string_view repeated_line;
  std::string other_separators;   ///< Those that may be the true one, if they stand in every line's names.
  bool begins_with_text = false;  ///< The first column may hold anything, even what looks like a comment.
  Direction direction = Direction::as_listed;
  /// Columns and their names. Numbers in one might be the weights.
  std::vector<std::pair<std::size_t, std::string>> unexplained;
};

/// Moves `lines` past the titles and the header.
EdgeLayout read_edge_layout(Lines& lines, const EdgeListOptions& options, bool has_names);

/// Whether these two words head a source and a target, in either order.
bool are_headings(std::string_view first, std::string_view second);

/// Whether a column or an attribute of this name is known not to hold weights.
bool is_incidental(std::string_view name);

}  // namespace lacuna::detail
