#include "examples/protein_contacts/baselines.h"

#include <cmath>

namespace protein_contacts {
namespace {

using std::int64_t;

/// Of a symmetric positive definite matrix, by blocks and the Schur complement.
Tensor inverse(const Tensor& matrix) {
  const int64_t size = matrix.size(0), half = size / 2;
  if (size == 1) return 1 / matrix;
  const Tensor lower = slice(matrix[{half, size}], 1, 0, half), first = inverse(slice(matrix[{0, half}], 1, 0, half));
  const Tensor solved = matmul(lower, first);
  const Tensor last = inverse(slice(matrix[{half, size}], 1, half, size) - linear(solved, lower));
  const Tensor corner = -matmul(last, solved), turned = transpose(corner, 0, 1);
  return cat({cat({first - matmul(turned, solved), turned}, 1), cat({corner, last}, 1)});
}

/// The norms of the blocks of transpose(a) b, without the gap's row and column. Both are [sequences, L * letters].
Tensor block_norms(const Tensor& a, const Tensor& b) {
  std::vector<Tensor> rows;
  for (const Tensor& letters : split(a, kLetters, 1)) {
    const Tensor blocks = reshape(matmul(transpose(letters, 0, 1), b), {kLetters, -1, kLetters});
    rows.push_back(sqrt(sum(pow(slice(blocks[{0, kGap}], 2, 0, kGap), 2), {0, 2})));
  }
  return stack(rows);
}

}  // namespace

Baselines find_baselines(const Tensor& alignment, const Tensor& weights) {
  const auto total = sum(weights).item<double>();
  const Tensor letters = flatten(to(one_hot(alignment, kLetters), DType::f32), 1), shares = weights / total;
  const Tensor z = (letters - matmul(shares, letters)) * unsqueeze(sqrt(shares), 1), turned = transpose(z, 0, 1);
  // Outside its diagonal, the inverse of z'z + r is a multiple of z' (z z' + r)^-1 z, which is also z'z (z'z + r)^-1.
  const auto ridged_inverse = [&](const Tensor& x) {
    return inverse(linear(x, x) + 4.5 / std::sqrt(total) * eye(x.size(0), x.options()));
  };
  return {block_norms(z, z),
          block_norms(z, z.size(0) < z.size(1) ? matmul(ridged_inverse(z), z) : matmul(z, ridged_inverse(turned)))};
}

}  // namespace protein_contacts
