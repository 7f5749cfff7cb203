#pragma once

#include <span>
#include <vector>

#include "lacuna/engine/detail/walk.h"
#include "lacuna/inspect/tape.h"

namespace lacuna::detail {

struct TapeListing {
  Tensor out;  ///< It owns the nodes.
  std::vector<TapeEntry> entries;
  std::vector<TapeTensor> tensors;
  std::vector<Node*> nodes;
  std::vector<std::span<Node* const>> nodes_of;  ///< For each entry: one, or those of a checkpoint or a fuse().
  std::vector<GradSlot*> slots;                  ///< For each tensor; null for a constant.
};

}  // namespace lacuna::detail
