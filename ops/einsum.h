#pragma once

#include <string_view>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

/// A sum of products in Einstein's notation, such as "bij,bjk->bik". "..." stands for any further dimensions, and sizes
/// of 1 broadcast. Without "->", the result has the letters that occur once, in alphabetical order. Operands are
/// multiplied from left to right, so list them in an order that keeps the partial results small.
Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands,
              SourceLocation location = SourceLocation::current());

}  // namespace lacuna
