#pragma once

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// The checks of Module::load: the values must be floats with just the parameters' names and shapes.
void require_loadable(const TensorMap& parameters, const TensorMap& values);

}  // namespace lacuna::detail
