#include "lacuna/nn/detail/muon.h"

#include <algorithm>
#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// A GPU always fuses, so that a plain step rounds as a captured one does.
template <class Function>
Tensor fused(const Tensor& x, const Function& f) {
  return fuse_if(x.device().is_cuda() || pays_to_fuse(x), f);
}

/// Newton and Schulz's iteration, which brings the singular values of each matrix near 1.
Tensor orthogonalised(Tensor x, const nn::MuonOptions& options) {
  const DType dtype = x.dtype(), wide = compute_dtype(dtype);
  const Tensor squares = fused(x, [&] { return sum(widened(x) * widened(x), {1, 2}, {.keepdim = true}); });
  x = fused(x, [&] { return to(widened(x) / clamp(sqrt(squares), options.eps, kInfinity<double>), dtype); });

  // The polynomial is taken of the smaller Gram matrix, so that only products pass over x.
  const bool is_tall = x.size(1) > x.size(2);
  const Tensor identity = eye(std::min(x.size(1), x.size(2)), {wide, x.device()});
  const std::array<double, 3>& terms = options.ns_coefficients;
  for (int step = 0; step < options.ns_steps; ++step) {
    const Tensor turned = transposed(x, 1, 2);
    const Tensor gram = is_tall ? product_of(turned, x, dtype) : product_of(x, turned, dtype);
    const Tensor square = product_of(gram, gram, dtype);
    const Tensor polynomial = fused(
        gram, [&] { return to(terms[0] * identity + terms[1] * widened(gram) + terms[2] * widened(square), dtype); });
    x = is_tall ? product_of(x, polynomial, dtype) : product_of(polynomial, x, dtype);
  }
  return x;
}

}  // namespace

Tensor muon_directions(const std::vector<Tensor>& grads, const std::vector<Tensor>& momenta, const Tensor& factor,
                       const nn::MuonOptions& options) {
  const DType wide = momenta[0].dtype();
  const DType dtype = wide == DType::f32 && momenta[0].device().is_cuda() ? DType::bf16 : wide;
  // Nesterov's variant takes the gradient into the average a second time.
  const double kept = options.nesterov ? options.momentum * options.momentum : options.momentum;
  const Tensor share = factor.defined() ? to(factor * (1 - kept), wide) : full({}, 1 - kept, momenta[0].options());
  std::vector<Tensor> averages;
  averages.reserve(grads.size());
  for (std::size_t i = 0; i < grads.size(); ++i)
    averages.push_back(fused(grads[i], [&] { return to(kept * momenta[i] + share * grads[i], dtype); }));
  return orthogonalised(stack(averages), options);
}

double muon_rate_scale(const Shape& matrix, const nn::MuonOptions& options) {
  const auto rows = static_cast<double>(matrix[0]), columns = static_cast<double>(matrix[1]);
  return options.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
}

}  // namespace lacuna::detail
