#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lacuna::test {

Array::Array(const Tensor& x) : values(x.to_vector<double>()) {
  for (const std::int64_t size : x.shape()) shape.push_back(size);
}

Array::Array(Index sizes, const std::function<double(const Index&)>& element) : shape(std::move(sizes)) {
  const std::int64_t count = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  for (Index index(shape.size()); std::ssize(values) < count;) {
    values.push_back(element(index));
    for (auto dim = std::ssize(shape) - 1; dim >= 0 && ++index[dim] == shape[dim]; --dim) index[dim] = 0;
  }
}

double Array::operator()(const Index& index) const {
  std::int64_t at = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    at = at * shape[dim] + (shape[dim] == 1 ? 0 : index.at(index.size() - shape.size() + dim));
  }
  return values.at(at);
}

std::vector<double> Array::line(Index index, int dim) const {
  std::vector<double> found;
  std::int64_t& position = index.at(dim < 0 ? index.size() + dim : dim);
  for (position = 0; position < size(dim); ++position) found.push_back((*this)(index));
  return found;
}

Index with(Index index, int dim, std::int64_t position) {
  index.at(dim < 0 ? index.size() + dim : dim) = position;
  return index;
}

Index common_shape(const Arrays& arrays) {
  Index shape;
  for (const Array& array : arrays) {
    while (shape.size() < array.shape.size()) shape.insert(shape.begin(), 1);
    std::transform(array.shape.rbegin(), array.shape.rend(), shape.rbegin(), shape.rbegin(),
                   [](std::int64_t own, std::int64_t others) { return own == 1 ? others : own; });
  }
  return shape;
}

double total(const std::vector<double>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

std::vector<double> softmax_of(std::vector<double> scores) {
  double top = -HUGE_VAL;
  for (const double score : scores) top = std::max(top, score);
  for (double& score : scores) score = top == -HUGE_VAL ? 0 : std::exp(score - top);
  const double sum = total(scores);
  for (double& score : scores) score = sum == 0 ? 0 : score / sum;
  return scores;
}

}  // namespace lacuna::test
