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
  std::optional<bool> header = {};     ///< Whether the first line that is no comment is a header; found out if absent.
  std::optional<char> separator = {};  ///< Between the fields, where ' ' stands for any blanks; found out if absent.
};

/// Reads lines of "source target" or "source target weight" as a square matrix whose row is the target and whose column
/// is the source, so that attention follows the edges. The weight is 1 if absent, and repeated edges are added up.
/// Commas, semicolons, tabs, bars or spaces separate the fields. A header may name the columns, in any order.
CsrTensor load_edge_list(const std::filesystem::path& path, const EdgeListOptions& options = {});

struct NamedGraph {
  CsrTensor edges;
  std::vector<std::string> names;  ///< Of each row and column.
};

/// The same for nodes with names, or with ids that lie far apart. They are numbered in the order in which they first
/// appear, so `nodes` and `first_id` do not apply.
NamedGraph load_named_edge_list(const std::filesystem::path& path, const EdgeListOptions& options = {});

}  // namespace lacuna
