#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "lacuna/sparse/tensors.h"

namespace lacuna {

struct EdgeListOptions {
  std::optional<std::int64_t> nodes = {};  ///< Enough for the highest id if absent.
  std::int64_t first_id = 0;               ///< 1 for a file that counts from 1.
  bool undirected = false;                 ///< Each line also stands for the edge the other way.
  TensorOptions values = {};
};

/// Reads lines of "source target" or "source target weight" as a square matrix whose row is the target and whose column
/// is the source, so that attention follows the edges. The weight is 1 if absent, and repeated edges are added up.
/// Commas, semicolons, tabs, bars or spaces separate the fields. A header may name the columns, in any order.
CsrTensor load_edge_list(const std::filesystem::path& path, const EdgeListOptions& options = {});

}  // namespace lacuna
