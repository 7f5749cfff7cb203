#pragma once

#include <lacuna/lacuna.h>

#include <cstdint>
#include <vector>

namespace lacuna::test {

/// A function of a few learnable tensors with assorted shapes and strides, made of random steps that fuse() takes and
/// a few that it does not. All follows from the seed. Its values stay near 1, and its slopes are moderate.
class RandomFunction {
 public:
  RandomFunction(std::uint64_t seed, TensorOptions options);

  std::vector<Tensor> operator()() const;

  std::vector<Tensor> inputs;

 private:
  std::uint64_t seed_;
  Shape shape_;
  Tensor picks_;
};

/// A number to which every element of the tensors matters, each in its own way.
Tensor weighed_sum(const std::vector<Tensor>& tensors);

}  // namespace lacuna::test
