#pragma once

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/tensor/cpu/map.h"

namespace lacuna::detail::cpu {

/// A BlockFunction that is to be cast back to its type.
using AnyBlockFunction = void (*)();

/// A formula's, for the compute type of a dtype, on the best instruction set.
AnyBlockFunction formula_block(Formula formula, DType dtype);

}  // namespace lacuna::detail::cpu
