#pragma once

#include "lacuna/engine/record.h"
#include "lacuna/tensor/create.h"

namespace lacuna::detail {

/// A scalar whose backward pass gives each tensor its own seed, just as that is laid out. Its value means nothing.
inline Tensor seeded(TensorList outs, TensorList seeds) {
  return record("seeds", zeros({}), outs, seeds, [](const RuleContext& c) { return c.saved; });
}

}  // namespace lacuna::detail
