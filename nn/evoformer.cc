#include "lacuna/nn/evoformer.h"

#include "lacuna/engine/record.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/einsum.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::nn {

using namespace detail;

namespace {

int64_t inner_width(int64_t heads, int64_t head_width) {
  require(heads > 0 && head_width > 0, "GatedAttention: heads and head_width must be positive, not ", heads, " and ",
          head_width);
  return Shape(3, heads, head_width).numel() / 3;
}

void check_input(const Tensor& x, const Tensor& mask) {
  require_float(x, "the input");
  require(x.dim() == 4, "the input must have four dimensions, not shape ", x.shape());
  if (mask.defined())
    require(mask.shape() == leading(x.shape(), 1), "the mask has shape ", mask.shape(), ", but the input has ",
            x.shape());
}

Tensor turned(const Tensor& x) { return x.defined() ? transpose(x, 1, 2) : x; }

/// What the mask hides must reach neither the results nor the weights' gradients, even if it is NaN.
Tensor without_padding(const Tensor& x, const Tensor& mask) {
  check_input(x, mask);
  return mask.defined() ? where(unsqueeze(mask, -1), x, 0) : x;
}

/// Likewise for the pairs with a position that the mask [B, N, L] hides in all of its N rows.
Tensor without_padded_pairs(const Tensor& pair, const Tensor& mask) {
  if (!mask.defined()) return pair;
  const Tensor is_real = any(mask, 1);
  return without_padding(pair, unsqueeze(is_real, 1) & unsqueeze(is_real, 2));
}

void check_pair(const Tensor& pair, const Tensor& mask) {
  check_input(pair, mask);
  require(pair.size(1) == pair.size(2), "the pair representation must be [B, L, L, width], not ", pair.shape());
}

/// A gate starts mostly open.
void open_gate(const Linear& gate) {
  fill(gate.weight, 0);
  fill(gate.bias, 1);
}

Tensor gated(const Tensor& gate, const Tensor& x) {
  return fuse([&] { return sigmoid(gate) * x; });
}

/// The transpose of a matrix, as a copy. So is its gradient, which two products then read where it is.
Tensor turned_over(const Tensor& x) {
  return record("transpose", cloned(transposed(x, 0, 1)), {x}, {},
                [](const RuleContext& c) { return std::vector{turned_over(c.grad)}; });
}

}  // namespace

GatedAttention::GatedAttention(int64_t width, int64_t heads, int64_t head_width)
    : qkv(width, 3 * inner_width(heads, head_width), {.bias = false}),
      gate(width, heads * head_width),
      out_proj(heads * head_width, width),
      heads_(heads) {
  add_module("qkv", qkv);
  add_module("gate", gate);
  add_module("out_proj", out_proj);
  open_gate(gate);
}

Tensor GatedAttention::operator()(const TensorArg& x, const Tensor& pair_bias, const Tensor& mask) const {
  const OpScope scope("GatedAttention", x);
  const Tensor real = without_padding(x, mask);
  return attend(real, pair_bias.defined() ? without_padded_pairs(pair_bias, mask) : pair_bias, mask);
}

Tensor GatedAttention::attend(const Tensor& x, const Tensor& pair_bias, const Tensor& mask) const {
  EvoformerBiases biases;
  if (pair_bias.defined()) biases.pair = unsqueeze(permute(pair_bias, {0, 3, 1, 2}), 1);
  if (mask.defined())
    biases.mask =
        unsqueeze(unsqueeze(where(mask, zeros({}, {compute_dtype(x.dtype()), x.device()}), -kInfinity<double>), 2), 2);
  const std::vector<Tensor> parts = split(
      reshape(qkv(x), concatenated(leading(x.shape(), 1), {3 * heads_, gate.weight.size(0) / heads_})), heads_, 3);
  const Tensor mixed = flatten(evoformer_attention(parts[0], parts[1], parts[2], biases), 3);
  return out_proj(gated(gate(x), mixed));
}

MSARowAttention::MSARowAttention(int64_t width, int64_t pair_width, int64_t heads, int64_t head_width)
    : norm(width),
      pair_norm(pair_width),
      pair_proj(pair_width, heads, {.bias = false}),
      attn(width, heads, head_width) {
  add_module("norm", norm);
  add_module("pair_norm", pair_norm);
  add_module("pair_proj", pair_proj);
  add_module("attn", attn);
}

Tensor MSARowAttention::operator()(const TensorArg& msa, const Tensor& pair, const Tensor& mask) const {
  const OpScope scope("MSARowAttention", msa);
  const Tensor x = norm(without_padding(msa, mask));
  return attn.attend(x, pair_proj(pair_norm(without_padded_pairs(pair, mask))), mask);
}

MSAColumnAttention::MSAColumnAttention(int64_t width, int64_t heads, int64_t head_width)
    : norm(width), attn(width, heads, head_width) {
  add_module("norm", norm);
  add_module("attn", attn);
}

Tensor MSAColumnAttention::operator()(const TensorArg& msa, const Tensor& mask) const {
  const OpScope scope("MSAColumnAttention", msa);
  return turned(attn.attend(norm(turned(without_padding(msa, mask))), {}, turned(mask)));
}

TriangleAttention::TriangleAttention(int64_t width, int64_t heads, int64_t head_width, TriangleNode node)
    : norm(width), pair_proj(width, heads, {.bias = false}), attn(width, heads, head_width), node_(node) {
  add_module("norm", norm);
  add_module("pair_proj", pair_proj);
  add_module("attn", attn);
}

Tensor TriangleAttention::operator()(const TensorArg& pair, const Tensor& mask) const {
  const OpScope scope("TriangleAttention", pair);
  check_pair(pair, mask);
  const auto oriented = [&](const Tensor& x) { return node_ == TriangleNode::ending ? turned(x) : x; };
  const Tensor x = norm(oriented(without_padding(pair, mask)));
  return oriented(attn.attend(x, pair_proj(x), oriented(mask)));
}

TriangleMultiplication::TriangleMultiplication(int64_t width, int64_t hidden_features, TriangleEdges edges)
    : norm(width),
      proj(width, Shape(2, hidden_features).numel()),
      proj_gate(width, 2 * hidden_features),
      out_norm(hidden_features),
      out_proj(hidden_features, width),
      gate(width, width),
      edges_(edges) {
  add_module("norm", norm);
  add_module("proj", proj);
  add_module("proj_gate", proj_gate);
  add_module("out_norm", out_norm);
  add_module("out_proj", out_proj);
  add_module("gate", gate);
  open_gate(proj_gate);
  open_gate(gate);
}

Tensor TriangleMultiplication::operator()(const TensorArg& pair, const Tensor& mask) const {
  const OpScope scope("TriangleMultiplication", pair);
  check_pair(pair, mask);
  const Tensor x = norm(without_padding(pair, mask));
  // Each channel takes a product of matrices, so the projections put the channels first: [2 * hidden, B, L, L].
  const Shape edges = leading(x.shape(), 1);
  const int64_t hidden = proj.weight.size(0) / 2;
  const auto by_channel = [&](const Linear& map) {
    return reshape(linear(to(map.weight, x.dtype()), flatten(x, 0, 2)), concatenated({2 * hidden}, edges));
  };
  const Tensor values = by_channel(proj), gates = by_channel(proj_gate);
  const std::vector<Tensor> sides = fuse([&] {
    const auto biased = [](const Tensor& y, const Linear& map) {
      return widened(y) + reshape(widened(map.bias), {map.bias.numel(), 1, 1, 1});
    };
    const Tensor both = to(sigmoid(biased(gates, proj_gate)) * biased(values, proj), x.dtype());
    return split_with_sizes(mask.defined() ? where(mask, both, 0) : both, {hidden, hidden});
  });
  const Tensor products = edges_ == TriangleEdges::outgoing ? matmul(sides[0], transpose(sides[1], 2, 3))
                                                            : matmul(transpose(sides[0], 2, 3), sides[1]);
  const Tensor update = out_proj(out_norm(reshape(turned_over(flatten(products, 1)), concatenated(edges, hidden))));
  return gated(gate(x), update);
}

OuterProductMean::OuterProductMean(int64_t width, int64_t pair_width, int64_t hidden_features)
    : norm(width),
      proj(width, Shape(2, hidden_features).numel()),
      out_proj(Shape(hidden_features, hidden_features).numel(), pair_width) {
  add_module("norm", norm);
  add_module("proj", proj);
  add_module("out_proj", out_proj);
}

Tensor OuterProductMean::operator()(const TensorArg& msa, const Tensor& mask) const {
  const OpScope scope("OuterProductMean", msa);
  const Tensor x = norm(without_padding(msa, mask));
  const int64_t hidden = proj.weight.size(0) / 2;
  const std::vector<Tensor> sides = split_with_sizes(without_padding(proj(x), mask), {hidden, hidden}, -1);
  const Tensor sums = flatten(einsum("bsic,bsjd->bijcd", sides), 3);
  if (!mask.defined()) return out_proj(sums / static_cast<double>(std::max<int64_t>(msa.size(1), 1)));
  const Tensor valid = to(mask, compute_dtype(msa.dtype()));
  const Tensor counts = clamp(einsum("bsi,bsj->bij", {valid, valid}), 1, kInfinity<double>);
  return out_proj(sums / unsqueeze(to(counts, msa.dtype()), -1));
}

}  // namespace lacuna::nn
