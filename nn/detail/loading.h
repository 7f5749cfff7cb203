#pragma once

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// The checks of Module::load: the values must have just these names and shapes, and dtypes that suit them.
void require_loadable(const TensorMap& targets, const TensorMap& values);

}  // namespace lacuna::detail
