#include "lacuna/ops/detail/feed_forward.h"

#include <array>

#include "lacuna/engine/detail/fused.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/gate_kernels.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;
using Tensors = std::vector<Tensor>;

struct Bend {
  Tensor (*op)(const TensorArg&);
  Formula forward, backward;
};

const Bend* find_bend(const Activation& activation) {
  static constexpr std::array kBends{Bend{gelu, Formula::gelu, Formula::gelu_backward},
                                     Bend{gelu_tanh, Formula::gelu_tanh, Formula::gelu_tanh_backward},
                                     Bend{silu, Formula::silu, Formula::silu_backward}};
  const auto* function = activation.target<Tensor (*)(const TensorArg&)>();
  for (const Bend& bend : kBends) {
    if (function != nullptr && *function == bend.op) return &bend;
  }
  return nullptr;
}

Tensor as_rows(const Tensor& x) { return reshaped(x, {leading(x.shape(), 1).numel(), x.size(-1)}); }
Tensor turned(const Tensor& x) { return transposed(x, 0, 1); }

/// The op's inputs are x, and then a weight and a bias for each layer. Its `hidden` has the projections of x side by
/// side.
struct FeedForward {
  /// The weights of the projections as one, from input 1, or their biases, from input 2.
  Tensor joined(const Tensors& in, int first, DType dtype) const {
    if (projections == 1 || !in[first].defined()) return packed(in[first], dtype);
    return fuse([&] { return cat({to(alias(in[first]), dtype), to(alias(in[first + 2]), dtype)}); });
  }

  Tensor half(const Tensor& hidden, int which) const { return narrowed(hidden, 1, which * width, width); }

  Tensor activated(const Tensor& hidden) const {
    return is_gated ? bend.op(half(hidden, 0)) * half(hidden, 1) : bend.op(hidden);
  }

  /// From the gradient of activated(hidden), which it may overwrite: that of `hidden`, activated(hidden) again, and the
  /// gradient of the joined biases if it is wanted. One pass makes the first two.
  Tensors through_bend(const Tensor& hidden, const Tensor& grad, bool for_bias) const {
    const auto with_bias = [&](Tensors results) {
      if (for_bias) results.push_back(sum(widened(results[0]), 0));
      return results;
    };
    if (!is_gated) return fuse([&] { return with_bias({evaluate(bend.backward, {grad, hidden}), bend.op(hidden)}); });
    Tensors results;
    if (hidden.device().is_cuda() && hidden.numel() > 0) {
      results = {empty_like(hidden), grad};
      gpu::select(hidden.device().index());
      GateKernels::cuda.backward(bend.forward, results[0], grad, hidden);
    } else {
      const Tensor gate = half(hidden, 0), value = half(hidden, 1);
      const Tensors parts = fuse([&] {
        const Tensor bent = bend.op(gate);
        return Tensors{evaluate(bend.backward, {grad * value, gate}), grad * bent, bent * value};
      });
      results = {cat({parts[0], parts[1]}, 1), parts[2]};
    }
    return fuse([&] { return with_bias(results); });
  }

  /// The rule. After the inputs it has saved `hidden`, the joined weights and the last weight, all in x's dtype.
  Gradients operator()(const RuleContext& c) const {
    const int last = 1 + 2 * projections;
    if (is_grad_enabled()) {
      return differentiate_definition(c, last + 2, [&](const Tensors& in) {
        Tensors parts = split(linear(in[0], in[1], in[2]), std::max<int64_t>(width, 1), -1);
        if (projections == 2) parts.push_back(linear(in[0], in[3], in[4]));
        return linear(is_gated ? bend.op(parts[0]) * parts.back() : bend.op(parts[0]), in[last], in[last + 1]);
      });
    }
    const Tensor &x = c.saved[0], &hidden = c.saved[last + 2], grad = as_rows(c.grad);
    const auto needs_either = [&](int first) { return c.needs(first) || (projections == 2 && c.needs(first + 2)); };
    const Tensors found = through_bend(hidden, product_of(grad, c.saved[last + 4], x.dtype()), needs_either(2));
    Gradients gradients(last + 2);
    const auto share_out = [&](const Tensor& gradient, int first) {
      const int64_t rows = gradient.size(0) / projections;
      for (int i = 0; i < projections; ++i) {
        if (const int at = first + 2 * i; c.needs(at))
          gradients[at] = packed(narrowed(gradient, 0, i * rows, rows), c.saved[at].dtype());
      }
    };
    if (c.needs(0)) gradients[0] = reshaped(product_of(found[0], c.saved[last + 3], x.dtype()), x.shape());
    const DType widest = c.saved[1].dtype() == x.dtype() ? c.saved[last - 2].dtype() : c.saved[1].dtype();
    if (needs_either(1)) share_out(product_of(turned(found[0]), as_rows(x), widest), 1);
    if (needs_either(2)) share_out(found[2], 2);
    if (c.needs(last)) gradients[last] = product_of(turned(grad), found[1], c.saved[last].dtype());
    if (c.needs(last + 1)) gradients[last + 1] = sum_rows(grad, c.saved[last + 1].dtype());
    return gradients;
  }

  Bend bend;
  int projections;
  bool is_gated;
  int64_t width;  ///< Of what the last layer is given.
};

}  // namespace

bool is_known(const Activation& activation) { return find_bend(activation) != nullptr; }

Tensor feed_forward(const Tensor& x, const Tensors& layers, const Activation& activation) {
  const OpScope scope("feed_forward");
  const Tensor &last_weight = layers.end()[-2], &last_bias = layers.back();
  const int projections = static_cast<int>(layers.size() / 2 - 1);
  const bool is_packed = projections == 1 && layers[0].size(0) > 0 && layers[0].size(0) == 2 * last_weight.size(1);
  const FeedForward op{*find_bend(activation), projections, projections == 2 || is_packed,
                       layers[0].size(0) / (is_packed ? 2 : 1)};
  for (std::size_t i = 0; i + 2 < layers.size(); i += 2) require_linear(x, layers[i], layers[i + 1]);
  require_linear(empty({0, op.width}, x.options()), last_weight, last_bias);
  Tensors inputs{x};
  inputs.insert(inputs.end(), layers.begin(), layers.end());

  const Tensor rows = as_rows(x), first = op.joined(inputs, 1, x.dtype()), last = packed(last_weight, x.dtype());
  const Tensor bias = op.joined(inputs, 2, kernel_dtype(x));
  Tensor hidden, bent;
  // cuBLASLt's GELU has only as many digits as bf16 needs. Its epilogues for gradients are slower than a second kernel.
  if (op.bend.op == gelu_tanh && !op.is_gated && kernel_dtype(x) == DType::bf16 && bias.defined() && x.numel() > 0) {
    hidden = empty({rows.size(0), op.width}, x.options()), bent = empty_like(hidden);
    multiply_into(hidden, rows, turned(first), {.bias = bias, .gelu = bent});
  } else {
    hidden = product_of(rows, turned(first), x.dtype(), bias);
    bent = op.is_gated ? fuse([&] { return op.activated(hidden); }) : op.activated(hidden);
  }
  const Tensor out = product_of(bent, turned(last), x.dtype(), last_bias);
  Tensors saved = inputs;
  saved.insert(saved.end(), {hidden, first, last});
  return record("feed_forward", owning(reshaped(out, concatenated(leading(x.shape(), 1), {last.size(0)}))), inputs,
                saved, op);
}

}  // namespace lacuna::detail
