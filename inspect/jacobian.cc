#include "lacuna/inspect/jacobian.h"

#include "lacuna/engine/backward.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

Tensor jacobian(const TensorArg& out, const Tensor& x, JacobianOptions options) {
  const OpScope scope("jacobian", out);
  require_float(out, "out");
  require(x.requires_grad(), "x does not require a gradient");
  const Shape shape = concatenated(out.shape(), x.shape());
  require_memory(x.device(), shape.numel(), 2 * element_size(x.dtype()));
  if (!out.requires_grad() || shape.numel() == 0) return zeros(shape, x.options());

  std::vector<Tensor> rows;
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    const Tensor seed = zeros_like(out);
    fill(view(seed, {}, {}, i), 1);
    rows.push_back(grad(out, {x}, {.seed = seed, .retain_graph = true, .create_graph = options.create_graph})[0]);
  }
  return reshape(stack(rows), shape);
}

Tensor hessian(const TensorArg& out, const Tensor& x, JacobianOptions options) {
  const OpScope scope("hessian", out);
  require_float(out, "out");
  require(out.numel() == 1, "out must have one element, but its shape is ", out.shape());
  return jacobian(jacobian(reshape(out, {}), x, {.create_graph = true}), x, options);
}

}  // namespace lacuna
