#include <array>

#include "lacuna/engine/detail/running_rule.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/hopper_products.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/early_casts.h"

namespace lacuna::detail {
namespace {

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

/// The op's inputs are x, a weight and a bias for each layer, and the residual. Its `hidden` has the projections of x
/// side by side.
struct FeedForward {
  /// The weights of the projections as one, from input 1, or their biases, from input 2.
  Tensor joined(const Tensors& in, int first, DType dtype) const {
    if (projections == 1 || !in[first].defined()) return cast_weights({in[first]}, dtype);
    return cast_weights({in[first], in[first + 2]}, dtype);
  }

  Tensor half(const Tensor& hidden, int which) const { return narrowed(hidden, 1, which * width, width); }

  Tensor activated(const Tensor& hidden) const {
    return is_gated ? bend.op(half(hidden, 0)) * half(hidden, 1) : bend.op(hidden);
  }

  /// What backward finds from the gradient of the result. Either of the last two may be left undefined.
  struct Bent {
    Tensor hidden_grad;
    Tensor activated = {};
    Tensor bias_parts = {};  ///< Its rows add up to those of hidden_grad.
  };

  Bent through_bend(const Tensor& grad, const Tensor& last_weight, const Tensor& hidden, const Tensor& kept,
                    bool for_bias, bool may_overwrite) const {
    if (can_overlap_epilogue(grad, last_weight, width)) {
      Bent found{may_overwrite ? hidden : empty_like(hidden), kept};
      if (!kept.defined()) found.activated = empty({grad.size(0), width}, grad.options());
      note_write(found.hidden_grad);
      gpu::select(grad.device().index());
      const Buffer parts = BentProductKernels::cuda.backward(
          {bend.forward, width, grad, last_weight, hidden, only_if(!kept.defined(), found.activated)},
          found.hidden_grad, for_bias && !is_gated);
      if (parts.defined()) found.bias_parts = parts.tensor();
      return found;
    }
    const Tensor bent_grad = product_of(grad, last_weight, grad.dtype());
    if (!is_gated && hidden.numel() < kLargeResult) return {evaluate(bend.backward, {bent_grad, hidden})};
    const Tensors found = fuse([&] {
      if (!is_gated) return Tensors{bend.op(hidden), evaluate(bend.backward, {bent_grad, hidden})};
      const Tensor gate = half(hidden, 0), value = half(hidden, 1), bent = bend.op(gate);
      return Tensors{bent * value, evaluate(bend.backward, {bent_grad * value, gate}), bent_grad * bent};
    });
    return {is_gated ? cat({found[1], found[2]}, 1) : found[1], found[0]};
  }

  /// The rule. After x and the layers it has saved, in x's dtype: `hidden`, the joined weights, the last weight and
  /// perhaps activated(hidden).
  Gradients operator()(const RuleContext& c) const {
    const int last = 1 + 2 * projections;
    Gradients gradients(last + 2);
    if (is_grad_enabled()) {
      gradients = differentiate_definition(c, last + 2, [&](const Tensors& in) {
        Tensors parts = split(linear(in[0], in[1], in[2]), std::max<int64_t>(width, 1), -1);
        if (projections == 2) parts.push_back(linear(in[0], in[3], in[4]));
        return linear(is_gated ? bend.op(parts[0]) * parts.back() : bend.op(parts[0]), in[last], in[last + 1]);
      });
      gradients.push_back(c.grad);
      return gradients;
    }
    const Tensor &x = c.saved[0], &hidden = c.saved[last + 2], grad = packed(as_rows(c.grad));
    const auto needs_either = [&](int first) { return c.needs(first) || (projections == 2 && c.needs(first + 2)); };
    Bent found =
        through_bend(grad, c.saved[last + 4], hidden, c.saved[last + 5], needs_either(2), is_last_use(c, hidden));
    const auto share_out = [&](const Tensor& gradient, int first) {
      const int64_t rows = gradient.size(0) / projections;
      for (int i = 0; i < projections; ++i) {
        const int at = first + 2 * i;
        const Tensor own = narrowed(gradient, 0, i * rows, rows);
        if (c.needs(at))
          gradients[at] = (projections == 1 ? packed(own, c.saved[at].dtype()) : cloned(own, c.saved[at].options()));
      }
    };
    beside([&] {
      if (c.needs(last)) {
        const Tensor bent = found.activated.defined() ? found.activated : activated(hidden);
        gradients[last] = product_of(turned(grad), bent, c.saved[last].dtype());
      }
      if (c.needs(last + 1)) gradients[last + 1] = sum_rows(grad, c.saved[last + 1].dtype());
    });
    found.activated = {};
    const auto for_first_layer = [&] {
      const DType widest = c.saved[1].dtype() == x.dtype() ? c.saved[last - 2].dtype() : c.saved[1].dtype();
      if (needs_either(1)) share_out(product_of(turned(found.hidden_grad), as_rows(x), widest), 1);
      if (!needs_either(2)) return;
      share_out(sum_rows(found.bias_parts.defined() ? found.bias_parts : found.hidden_grad, compute_dtype(x.dtype())),
                2);
    };
    beside(for_first_layer, [&] {
      if (!c.needs(0)) return;
      const Tensor so_far = x.device().is_cuda() ? take_gradient_so_far(c, 0) : Tensor();
      gradients[0] =
          reshaped(product_of(found.hidden_grad, c.saved[last + 3], x.dtype(), {.addend = so_far}), x.shape());
    });
    gradients.push_back(c.grad);
    return gradients;
  }

  Bend bend;
  int projections;
  bool is_gated;
  int64_t width;  ///< Of what the last layer is given.
};

}  // namespace

bool is_known(const Activation& activation) { return find_bend(activation) != nullptr; }

Tensor feed_forward(const Tensor& x, const Tensors& layers, const Activation& activation, const Tensor& residual) {
  if (residual.defined() && !can_add_in_product(residual, x, layers.end()[-2].size(0)))
    return residual + feed_forward(x, layers, activation);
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

  const Tensor rows = as_rows(x), first = op.joined(inputs, 1, x.dtype()),
               last = cast_weights({last_weight}, x.dtype());
  const Tensor bias = op.joined(inputs, 2, kernel_dtype(x));
  Tensor hidden, bent;
  constexpr int64_t kDeepest = 2048;  // Beyond it, the activation is too small a share of the time.
  if (x.size(-1) <= kDeepest && can_overlap_epilogue(rows, first, op.width) && (!bias.defined() || is_in_packs(bias))) {
    hidden = empty({rows.size(0), first.size(0)}, x.options()), bent = empty({rows.size(0), op.width}, x.options());
    gpu::select(x.device().index());
    BentProductKernels::cuda.forward({op.bend.forward, op.width, rows, first, hidden, bent}, bias);
  } else if (op.bend.op == gelu_tanh && !op.is_gated && kernel_dtype(x) == DType::bf16 && bias.defined() &&
             x.numel() > 0) {
    // cuBLASLt's GELU has only as many digits as bf16 needs.
    hidden = empty({rows.size(0), op.width}, x.options()), bent = empty_like(hidden);
    multiply_into(hidden, rows, turned(first), {.bias = bias, .gelu = bent});
  } else {
    hidden = product_of(rows, turned(first), x.dtype(), {bias});
    bent = op.is_gated ? fuse([&] { return op.activated(hidden); }) : op.activated(hidden);
  }
  const Tensor out = product_of(bent, turned(last), x.dtype(), {last_bias, residual});
  // Keeping it spares backward a quarter of what it writes, which is worth a few megabytes.
  const bool keeps_bent = bent.numel() >= kLargeResult && bent.numel() <= 4 * kLargeResult;
  Tensors saved = inputs;
  saved.insert(saved.end(), {hidden, first, last, only_if(keeps_bent, bent)});
  inputs.push_back(residual);
  return record("feed_forward", owning(reshaped(out, concatenated(leading(x.shape(), 1), {last.size(0)}))), inputs,
                saved, op);
}

}  // namespace lacuna::detail
