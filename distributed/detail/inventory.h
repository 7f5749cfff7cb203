#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lacuna/distributed/detail/communicator.h"

namespace lacuna::detail {

/// What ranks tell each other of a tensor, to find out whether theirs are the same bit for bit.
struct TensorSummary {
  DType dtype;
  Shape shape;
  std::size_t hash;

  bool operator==(const TensorSummary&) const = default;
};

using Inventory = std::map<std::string, TensorSummary>;

/// Collective: of the tensors that `own` gives on each rank, in order. A failure on one rank is an Error on all. A lone
/// rank has none to differ from, and lists nothing.
std::vector<Inventory> inventories(Communicator& ranks, const std::function<TensorMap()>& own);

/// The names that only one has, or under which they have different tensors.
std::set<std::string> differences(const Inventory& a, const Inventory& b);

}  // namespace lacuna::detail
