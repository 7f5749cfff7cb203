#include "lacuna/inspect/jacobian.h"

#include "lacuna/engine/backward.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

using namespace detail;

namespace {

using Tensors = std::vector<Tensor>;

void require_directions(const Tensor& out, const Tensors& xs, const Tensors& vs) {
  require_float(out, "out");
  require(xs.size() == vs.size(), "there are ", xs.size(), " tensors to move, but ", vs.size(), " directions");
  for (std::size_t i = 0; i < xs.size(); ++i) {
    require(xs[i].requires_grad(), "x does not require a gradient");
    require_alike(xs[i], "x", vs[i], "v");
    require(xs[i].shape() == vs[i].shape(), "x has shape ", xs[i].shape(), ", but v has ", vs[i].shape());
  }
}

}  // namespace

Tensor jacobian(const TensorArg& out, const Tensor& x, JacobianOptions options) {
  const OpScope scope("jacobian", out);
  require_float(out, "out");
  require(x.requires_grad(), "x does not require a gradient");
  const Shape shape = concatenated(out.shape(), x.shape());
  require_memory(x.device(), shape.numel(), 2 * element_size(x.dtype()));
  if (!out.requires_grad() || shape.numel() == 0) return zeros(shape, x.options());

  std::vector<Tensor> rows;
  for (int64_t i = 0; i < out.numel(); ++i) {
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

Tensor jvp(const TensorArg& out, const Tensors& xs, const Tensors& vs, JacobianOptions options) {
  const OpScope scope("jvp", out);
  require_directions(out, xs, vs);
  if (!out.requires_grad()) return zeros_like(out);
  // A walk gives u J, which is linear in its seed u. So the gradient of u J v in u is J v, whatever u is.
  Generator generator;
  const Tensor seed = randn(out.shape(), generator, out.options()).requires_grad(true);
  const Tensors gradients = grad(out, xs, {.seed = seed, .create_graph = true});
  for (const Tensor& gradient : gradients) {
    require(gradient.requires_grad() || norm_of(gradient) == 0,
            "a gradient rule between x and out is not written in recorded ops, so it has no derivative");
  }
  return weighted_gradients(gradients, vs, {seed}, {.retain_graph = true, .create_graph = options.create_graph})[0];
}

Tensor jvp(const TensorArg& out, const Tensor& x, const Tensor& v, JacobianOptions options) {
  return jvp(out, Tensors{x}, Tensors{v}, options);
}

Tensors hvp(const TensorArg& out, const Tensors& xs, const Tensors& vs, JacobianOptions options) {
  const OpScope scope("hvp", out);
  require_directions(out, xs, vs);
  require(out.numel() == 1, "out must have one element, but its shape is ", out.shape());
  const Tensors gradients = out.requires_grad() ? grad(out, xs, {.create_graph = true}) : Tensors(xs.size());
  return weighted_gradients(gradients, vs, xs, {.retain_graph = true, .create_graph = options.create_graph});
}

Tensor hvp(const TensorArg& out, const Tensor& x, const Tensor& v, JacobianOptions options) {
  return hvp(out, Tensors{x}, Tensors{v}, options)[0];
}

}  // namespace lacuna
