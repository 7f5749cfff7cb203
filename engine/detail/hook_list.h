#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "lacuna/engine/detail/link.h"
#include "lacuna/engine/hooks.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

struct HookList : Link {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Hook>> hooks;
};

/// A copy, since a hook may remove itself.
std::vector<std::shared_ptr<const Hook>> hooks_of(const GradSlot& slot);

/// The gradient after the slot's hooks, in the order in which they were registered.
Tensor run_hooks(const GradSlot& slot, Tensor gradient);

}  // namespace lacuna::detail
