#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/sparse/tensors.h"

namespace lacuna {

struct EdgeListOptions {
  std::optional<std::int64_t> nodes = {};     ///< Enough for the highest id if absent.
  std::optional<std::int64_t> first_id = {};  ///< The id of row 0. If absent it is 0, or 1 in a file of KONECT's.
  bool undirected = false;                    ///< Adds the way back, wherever the file does not list it.
  TensorOptions values = {};
  /// What the first columns hold, whatever a header says: "source", "target", "weight", or "" for one to leave out.
  std::vector<std::string> columns = {};
  /// Whether the first line that is no comment is a header, or a line of counts; found out if absent.
  std::optional<bool> header = {};
  std::optional<char> separator = {};  ///< Between the fields, where ' ' stands for any blanks; found out if absent.
};

/// Reads lines of "source target" or "source target weight" as a square matrix whose row is the target and whose column
/// is the source, so that attention follows the edges. The weight is 1 if absent, and repeated edges are added up.
/// Commas, semicolons, tabs, bars or spaces separate the fields. A header may name the columns, in any order.
///
/// - pandas, R: the first column of row numbers is left out. Without that column, a header of 0,1 is an Error before
///   names or fractions. Before whole ids it is an edge like any other, so set `header`.
/// - NetworkX: the weight comes from {'weight': 2.5}, and other numbers without a weight are an Error. The file does
///   not say whether the graph is directed, so set `undirected`.
/// - Gephi: an edge whose Type is Undirected goes both ways.
/// - SNAP: after "# Undirected graph:", the edges are undirected.
/// - KONECT: "% sym" and "% bip" edges go both ways, and the targets of "% bip" are numbered after its sources. Ids
///   count from 1, and the fourth column, a time, is left out. In a "% sym positive" file every line counts, whichever
///   way it is written.
CsrTensor load_edge_list(const std::filesystem::path& path, const EdgeListOptions& options = {});

struct NamedGraph {
  CsrTensor edges;
  std::vector<std::string> names;  ///< Of each row and column.
};

/// The same for nodes with names, or with ids that lie far apart. They are numbered in the order in which they first
/// appear, so `nodes` and `first_id` do not apply.
NamedGraph load_named_edge_list(const std::filesystem::path& path, const EdgeListOptions& options = {});

}  // namespace lacuna
