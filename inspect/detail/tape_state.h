#pragma once

#include <memory>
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

struct TapeState {
  static const TapeListing& listing_of(const Tape& tape) { return *tape.state_->listing; }

  std::shared_ptr<const TapeListing> listing;
  std::unique_ptr<Walk> walk = nullptr;
  std::size_t steps = 0;
};

}  // namespace lacuna::detail
