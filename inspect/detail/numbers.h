#pragma once

#include <span>
#include <string>
#include <vector>

#include "lacuna/engine/backward.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

// How the checks and the pictures measure tensors, and write them down.

namespace lacuna::detail {

/// With at most so many significant digits, in any locale.
std::string spelled(double number, int digits = 4);

/// Whether it is a number, a vector or a matrix that a picture has room for.
bool is_small(const Tensor& x);

/// The rows of such a tensor, in brackets and with their columns aligned.
std::vector<std::string> grid_of(const Tensor& x);

/// The root mean square of the finite values, which sets the error allowed in those near zero. It is at most 1, so that
/// a few huge values, such as a mask's, cannot excuse errors in the rest.
double usual_size(const std::vector<double>& values);

/// The size of the largest finite value; 0 if there is none.
double largest_finite(std::span<const double> values);

/// The Euclidean norm; 0 for an undefined tensor.
double norm_of(const Tensor& x);

/// The gradients of the sum of the outputs times their seeds, in those inputs that require one. Each output's rule is
/// given its seed just as that is laid out.
std::vector<Tensor> weighted_gradients(const std::vector<Tensor>& outs, const std::vector<Tensor>& seeds,
                                       std::vector<Tensor> inputs, const GradOptions& options = {});

/// Where the positions run, unless the user says. Floats are [..., positions, width], and token ids [..., positions].
inline int usual_input_dim(const Tensor& x) { return is_floating_point(x.dtype()) && x.dim() >= 2 ? -2 : -1; }

/// The output has a width too, unless it is just one number for each position of x.
inline int usual_output_dim(const Tensor& out, const Tensor& x, int input_dim) {
  const int dims_after = (input_dim < 0 ? 0 : x.dim()) - input_dim - 1;
  return out.dim() < 2 || out.shape() == leading(x.shape(), dims_after) ? -1 : -2;
}

}  // namespace lacuna::detail
