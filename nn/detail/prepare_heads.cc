#include "lacuna/nn/detail/prepare_heads.h"

#include <bit>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/head_kernels.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/norm.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {
namespace {

using Tensors = std::vector<Tensor>;

Tensor in_packs(const Tensor& x) { return !x.defined() || is_in_packs(x) ? x : cloned(x); }

/// It has saved the projection, the two weights, the cosines and the sines.
struct Rule {
  HeadRows rows(const Tensors& in) const {
    gpu::select(in[0].device().index());
    return {in[0], static_cast<int>(queries), static_cast<int>(keys), {in[1], in[2]}, eps, in[3], in[4]};
  }

  Tensor definition(const Tensors& in, const Tensor& cosines, const Tensor& sines) const {
    Tensors parts = split_with_sizes(in[0], {queries, keys, keys}, -2);
    const auto by_token = [](const Tensor& x) { return x.dim() == 2 ? unsqueeze(x, 1) : transpose(x, -3, -2); };
    for (int i = 0; i < 2; ++i) {
      if (in[1 + i].defined()) parts[i] = rms_norm(parts[i], {.weight = in[1 + i], .eps = eps.at(i)});
      if (!sines.defined()) continue;
      const Tensor x = widened(parts[i]);
      parts[i] = to(x * by_token(cosines) + roll(x, x.size(-1) / 2, -1) * by_token(sines), in[0].dtype());
    }
    return cat(parts, -2);
  }

  Tensors operator()(const RuleContext& c) const {
    if (is_grad_enabled()) {
      RuleContext joined = c;
      joined.grad = cat(c.grads, -2);
      return differentiate_definition(joined, 3,
                                      [&](const Tensors& in) { return definition(in, c.saved[3], c.saved[4]); });
    }
    Tensors gradients{empty(c.saved[0].shape(), c.grad.options()), {}, {}};
    const Tensor of_q = in_packs(c.grads[0]), of_k = in_packs(c.grads[1]), of_v = in_packs(c.grads[2]);
    const std::array<Buffer, 2> parts = HeadKernels::cuda.backward(rows(c.saved), gradients[0], {of_q, of_k, of_v});
    beside([&] {
      for (const int input : {1, 2}) {
        if (c.needs(input)) gradients[input] = sum_rows(parts.at(input - 1).tensor(), c.saved[input].dtype());
      }
    });
    return gradients;
  }

  int64_t queries, keys;
  std::array<double, 2> eps;
};

}  // namespace

bool HeadPreparation::suits(const Tensor& projected) const {
  constexpr int64_t kMostHeads = 1 << 15;
  const int64_t width = projected.size(-1);
  const auto is_usable = [&](const Tensor& x) { return x.device() == projected.device() && is_in_packs(x); };
  if (projected.device().is_cpu() || element_size(projected.dtype()) != 2 || projected.numel() == 0 || width < 16 ||
      width > 256 || !std::has_single_bit<uint64_t>(width) || projected.size(-2) > kMostHeads ||
      !is_usable(projected) || weights[0].defined() != weights[1].defined())
    return false;
  for (const Tensor& weight : weights) {
    if (!weight.defined()) continue;
    const bool has_type = weight.dtype() == DType::f32 || weight.dtype() == projected.dtype();
    if (!has_type || weight.dtype() != weights[0].dtype() || weight.shape() != Shape(width) || !is_usable(weight))
      return false;
  }
  if (!sines.defined()) return true;
  // The positions are those of every sample, or of each.
  const Shape of_all(projected.size(-3), width),
      of_each = concatenated(concatenated(leading(projected.shape(), 3), 1), of_all);
  return (sines.shape() == of_all || sines.shape() == of_each) && !sines.requires_grad() && is_usable(sines) &&
         is_usable(cosines);
}

Tensors HeadPreparation::prepare(const Tensor& projected) const {
  const Rule rule{queries, keys, eps};
  const Tensors saved{projected, weights[0], weights[1], cosines, sines};
  mark_numbers({eps[0], eps[1]});
  const Tensor both =
      empty(concatenated(leading(projected.shape(), 2), {queries + keys, projected.size(-1)}), projected.options());
  HeadKernels::cuda.forward(rule.rows(saved), both);
  const Tensors outs{narrowed(both, -2, 0, queries), narrowed(both, -2, queries, keys),
                     narrowed(projected, -2, queries + keys, keys)};
  return record("prepare_heads", outs, {projected, weights[0], weights[1]}, saved, rule);
}

}  // namespace lacuna::detail
