// Exercise 5, after lessons 7 and 8 and exercise 4: write sparse attention as one op, in plain loops.
//
// The score of query i and key j is dot(q[i], k[j]) / sqrt(width), for the pattern's entries alone. A query that has no
// entry gives zeros. The tape may keep a few numbers for each row, but nothing for each entry. So save each row's
// log-sum-exp, from which the rule can find any weight again as exp(score - lse[i]).
//
// Lesson 7 has the gradients. Its weighted mean for a row equals dot(out_grad[i], out[i]), which spares you a pass.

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

Gradients gradients(const RuleContext& c, const Pattern& pattern) { to_do("the rule", c, pattern); }

}  // namespace

Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern) {
  const Matrix queries(q), keys(k), values(v);
  const Matrix out(zeros({q.size(0), v.size(1)}, DType::f64)), lse(zeros({q.size(0), 1}, DType::f64));
  const Entries entries(pattern);
  for (int64_t i = 0; i < q.size(0); ++i) to_do("row i of out and of lse", queries, keys, values, entries, dot);
  return record("sparse_attention", out.tensor, {q, k, v}, {q, k, v, out.tensor, lse.tensor},
                [pattern](const RuleContext& c) { return gradients(c, pattern); });
}

}  // namespace exercises
