#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lacuna/lacuna.h"

// The plain float64 arrays in which references are written. No op of the library takes part.

namespace lacuna::test {

using Index = std::vector<std::int64_t>;

struct Array {
  Array(Index sizes, std::vector<double> elements) : shape(std::move(sizes)), values(std::move(elements)) {}
  explicit Array(const Tensor& x);
  /// Calls `element` at every index.
  Array(Index sizes, const std::function<double(const Index&)>& element);

  /// Broadcasts: extra leading positions are dropped, and a dimension of size 1 takes any.
  double operator()(const Index& index) const;
  std::int64_t size(int dim) const { return shape.at(dim < 0 ? shape.size() + dim : dim); }
  /// The elements along one dimension through an index.
  std::vector<double> line(Index index, int dim) const;

  Index shape;
  std::vector<double> values;
};

using Arrays = std::vector<Array>;

/// The index with one position replaced.
Index with(Index index, int dim, std::int64_t position);
/// The shape that all the arrays broadcast to.
Index common_shape(const Arrays& arrays);

double total(const std::vector<double>& values);
/// All zeros if every score is -inf.
std::vector<double> softmax_of(std::vector<double> scores);

}  // namespace lacuna::test
