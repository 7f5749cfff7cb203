#pragma once

#include <string>

#include "lacuna/tensor/detail/check.h"

// Numbers and tensors in messages and pictures.

namespace lacuna::detail {

/// With at most so many significant digits, in any locale.
std::string spelled(double number, int digits = 4);

/// The first few elements, on one line.
std::string preview(const Tensor& x, std::int64_t most = 8);

/// The Euclidean norm; 0 for an undefined tensor.
double norm_of(const Tensor& x);

}  // namespace lacuna::detail
