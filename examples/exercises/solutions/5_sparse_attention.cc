#include <algorithm>
#include <cmath>

#include "examples/exercises/exercises.h"

namespace exercises {
namespace {

using std::int64_t;
using Gradients = std::vector<Tensor>;

/// Reads and writes a float64 matrix as at(row, column), whatever its layout in memory.
class Matrix {
 public:
  explicit Matrix(const Tensor& x) : tensor(contiguous(detach(x))), width(x.size(1)), numbers_(tensor.data<double>()) {}

  double& operator()(int64_t row, int64_t column) const { return numbers_[row * width + column]; }

  const Tensor tensor;
  const int64_t width;

 private:
  double* numbers_;
};

/// Of row i of a and row j of b.
double dot(const Matrix& a, int64_t i, const Matrix& b, int64_t j) {
  double total = 0;
  for (int64_t column = 0; column < a.width; ++column) total += a(i, column) * b(j, column);
  return total;
}

/// Query i attends to the keys columns[e], for e from offsets[i] up to offsets[i + 1].
struct Entries {
  explicit Entries(const Pattern& pattern)
      : offsets(pattern.row_offsets().to_vector<int64_t>()), columns(pattern.columns().to_vector<int64_t>()) {}

  std::vector<int64_t> offsets, columns;
};

Gradients gradients(const RuleContext& c, const Pattern& pattern) {
  const Matrix q(c.saved[0]), k(c.saved[1]), v(c.saved[2]), out(c.saved[3]), lse(c.saved[4]), out_grad(c.grad);
  const Matrix q_grad(zeros_like(q.tensor)), k_grad(zeros_like(k.tensor)), v_grad(zeros_like(v.tensor));
  const Entries entries(pattern);
  const double scale = 1 / std::sqrt(q.width);
  for (int64_t i = 0; i < q.tensor.size(0); ++i) {
    const double row_mean = dot(out_grad, i, out, i);
    for (int64_t entry = entries.offsets[i]; entry < entries.offsets[i + 1]; ++entry) {
      const int64_t j = entries.columns[entry];
      const double weight = std::exp(scale * dot(q, i, k, j) - lse(i, 0));
      const double product_grad = scale * weight * (dot(out_grad, i, v, j) - row_mean);
      for (int64_t column = 0; column < v.width; ++column) v_grad(j, column) += weight * out_grad(i, column);
      for (int64_t column = 0; column < q.width; ++column) {
        q_grad(i, column) += product_grad * k(j, column);
        k_grad(j, column) += product_grad * q(i, column);
      }
    }
  }
  return {q_grad.tensor, k_grad.tensor, v_grad.tensor};
}

}  // namespace

Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern) {
  const Matrix queries(q), keys(k), values(v);
  const Matrix out(zeros({q.size(0), v.size(1)}, DType::f64)), lse(zeros({q.size(0), 1}, DType::f64));
  const Entries entries(pattern);
  for (int64_t i = 0; i < q.size(0); ++i) {
    double largest = -std::numeric_limits<double>::infinity(), total = 0;
    for (int64_t entry = entries.offsets[i]; entry < entries.offsets[i + 1]; ++entry) {
      const int64_t j = entries.columns[entry];
      const double score = dot(queries, i, keys, j) / std::sqrt(queries.width), next = std::max(largest, score);
      const double of_earlier = std::exp(largest - next), weight = std::exp(score - next);
      for (int64_t column = 0; column < out.width; ++column)
        out(i, column) = of_earlier * out(i, column) + weight * values(j, column);
      total = of_earlier * total + weight;
      largest = next;
    }
    if (total == 0) continue;
    for (int64_t column = 0; column < out.width; ++column) out(i, column) /= total;
    lse(i, 0) = largest + std::log(total);
  }
  return record("sparse_attention", out.tensor, {q, k, v}, {q, k, v, out.tensor, lse.tensor},
                [pattern](const RuleContext& c) { return gradients(c, pattern); });
}

}  // namespace exercises
