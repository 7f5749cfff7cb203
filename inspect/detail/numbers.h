#pragma once

#include <string>
#include <vector>

#include "lacuna/tensor/detail/check.h"

// Numbers and tensors in messages and pictures.

namespace lacuna::detail {

/// With at most so many significant digits, in any locale.
std::string spelled(double number, int digits = 4);

/// The first few elements, on one line.
std::string preview(const Tensor& x, std::int64_t most = 8);

/// Whether it is a number, a vector or a matrix that a picture has room for.
bool is_small(const Tensor& x);

/// The rows of such a tensor, in brackets and with their columns aligned.
std::vector<std::string> grid_of(const Tensor& x);

/// The root mean square of the finite values, which sets the error allowed in those near zero. It is at most 1, so that
/// a few huge values, such as a mask's, cannot excuse errors in the rest.
double usual_size(const std::vector<double>& values);

/// The Euclidean norm; 0 for an undefined tensor.
double norm_of(const Tensor& x);

}  // namespace lacuna::detail
