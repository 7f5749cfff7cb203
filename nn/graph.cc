#include "lacuna/nn/graph.h"

#include <cmath>

#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/dropout.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/softmax.h"

namespace lacuna::nn {

using namespace detail;

namespace {

/// Checks what all the layers have, and returns the width of all the heads.
template <class Options>
int64_t joined_width(const char* layer, int64_t out, const Options& options) {
  const OpScope scope(layer);
  require(options.heads > 0 && out > 0, "heads and out_channels must be positive, but they are ", options.heads,
          " and ", out);
  require(options.edge_dim >= 0, "edge_dim must not be negative, but is ", options.edge_dim);
  require_probability(options.dropout, "dropout");
  return Shape(options.heads, out).numel();
}

Tensor glorot(const Shape& shape) {
  return uniform_within(shape, std::sqrt(6 / static_cast<double>(shape[-2] + shape[-1])));
}

Tensor zero_bias(int64_t out, const GATConvOptions& options) {
  return options.bias ? zeros({options.concat ? options.heads * out : out}) : Tensor();
}

void check_graph(const Tensor& x, const Pattern& edges, const Tensor& edge_attr, int64_t edge_dim) {
  require(x.dim() == 2 && edges.shape() == Shape(x.size(0), x.size(0)),
          "x must be [N, in] and the pattern [N, N], but they are ", x.shape(), " and ", edges.shape());
  require(edge_attr.defined() == (edge_dim > 0), "edge_dim is ", edge_dim, ", but the edges' features are ",
          edge_attr.defined() ? "given" : "missing");
  if (edge_dim == 0) return;
  require_alike(x, "x", edge_attr, "edge_attr");
  require(edge_attr.shape() == Shape(edges.nnz(), edge_dim), "edge_attr must be ", Shape(edges.nnz(), edge_dim),
          ", not ", edge_attr.shape());
}

/// [N, heads * width] as [N, heads, width], and as [heads, N, width].
Tensor in_heads(const Tensor& x, int64_t heads) { return reshape(x, {x.size(0), heads, x.size(1) / heads}); }
Tensor heads_first(const Tensor& x, int64_t heads) { return transpose(in_heads(x, heads), 0, 1); }

Tensor joined(const Tensor& heads, bool concat, const Tensor& added) {
  const Tensor out = concat ? flatten(transpose(heads, 0, 1), 1) : mean(heads, 0);
  return added.defined() ? out + weight_for(out, added) : out;
}

/// [N, nnz]: a column for each edge, in the row of its target.
const Pattern& edges_by_target(const Pattern& edges) {
  return edges.impl().plan(Device::cpu(), 0, [&] {
    return Pattern::from_csr(edges.row_offsets(), arange(edges.nnz(), {DType::i64, edges.device()}),
                             {edges.shape()[0], edges.nnz()});
  });
}

}  // namespace

GATConv::GATConv(int64_t in_channels, int64_t out_channels, const GATConvOptions& options)
    : lin(glorot({joined_width("GATConv", out_channels, options), in_channels})),
      att_src(add_parameter("att_src", glorot({1, options.heads, out_channels}))),
      att_dst(add_parameter("att_dst", glorot(att_src.shape()))),
      att_edge(add_parameter("att_edge", options.edge_dim > 0 ? glorot(att_src.shape()) : Tensor())),
      bias(add_parameter("bias", zero_bias(out_channels, options))),
      options_(options) {
  const OpScope scope("GATConv");
  require(options.edge_dim == 0 || !options.add_self_loops, "new loops would have no features, so with edge_dim set ",
          "add_self_loops to false, and put any loops in the pattern");
  add_module("lin", lin);
  if (options.edge_dim > 0) add_module("lin_edge", lin_edge.emplace(glorot({lin.weight.size(0), options.edge_dim})));
}

Tensor GATConv::operator()(const TensorArg& x, const Pattern& edges, const Tensor& edge_attr) const {
  const OpScope scope("GATConv", x);
  check_graph(x, edges, edge_attr, options_.edge_dim);
  // The dot product of (target's term, 1) and (1, source's term) is their sum. One projection gives both and the
  // values, at the width that a GPU's kernels read. A very wide x is made narrow first.
  const int64_t heads = options_.heads, width = lin.weight.size(0), pair = x.device().is_cuda() ? 8 : 2;
  const bool is_wide = x.size(1) * 2 * heads * pair > width * (width + 2 * heads * pair);
  const Tensor map = is_wide ? eye(width, lin.weight.options()) : lin.weight;
  const auto term = [&](const Tensor& att, int64_t place) {
    return flatten(
        pad(matmul(transpose(att, 0, 1), reshape(map, {heads, -1, map.size(1)})), {0, 0, place, pair - 1 - place}), 0,
        1);
  };
  const Tensor places = arange(2 * heads * pair + width, {DType::i64, x.device()});
  const Tensor ones = fuse_over(x, [&] {
    const auto first_key = static_cast<double>(heads * pair);
    return to(eq(places % static_cast<double>(pair), to(places < first_key, DType::i64)) & (places < 2 * first_key),
              map.dtype());
  });
  const std::vector<Tensor> parts =
      split_with_sizes(linear(is_wide ? lin(x) : Tensor(x), cat({term(att_dst, 0), term(att_src, 1), map}), ones),
                       {heads * pair, heads * pair, width}, 1);
  AttentionOptions options{.scale = 1, .dropout = is_training() ? options_.dropout : 0};
  options.score = [this](const Tensor& s, const AttentionPair& /*at*/) {
    return leaky_relu(s, options_.negative_slope);
  };
  if (lin_edge) {
    const Tensor by_head =
        sum(reshape(lin_edge->weight, {options_.heads, -1, options_.edge_dim}) * permute(att_edge, {1, 2, 0}), 1);
    options.entry_bias = matmul(weight_for(x, by_head), transpose(edge_attr, 0, 1));
  }
  const Tensor mixed =
      attention(heads_first(parts[0], heads), heads_first(parts[1], heads), heads_first(parts[2], heads),
                options_.add_self_loops ? patterns::with_self_loops(edges) : edges, options);
  return joined(mixed, options_.concat, bias);
}

GATv2Conv::GATv2Conv(int64_t in_channels, int64_t out_channels, const GATConvOptions& options)
    : lin_l(in_channels, joined_width("GATv2Conv", out_channels, options), {options.bias}),
      lin_r(in_channels, lin_l.weight.size(0), {options.bias}),
      att(add_parameter("att", glorot({1, options.heads, out_channels}))),
      bias(add_parameter("bias", zero_bias(out_channels, options))),
      options_(options) {
  const OpScope scope("GATv2Conv");
  require(options.edge_dim == 0, "it takes no edges' features, but GATConv and TransformerConv do");
  add_module("lin_l", lin_l), add_module("lin_r", lin_r);
  for (const Linear* map : {&lin_l, &lin_r}) copy(map->weight, glorot(map->weight.shape()));
}

Tensor GATv2Conv::operator()(const TensorArg& x, const Pattern& edges) const {
  const OpScope scope("GATv2Conv", x);
  check_graph(x, edges, {}, 0);
  const Tensor sources = heads_first(lin_l(x), options_.heads), directions = widened(att[0]);
  AttentionOptions options{.scale = 1, .dropout = is_training() ? options_.dropout : 0};
  options.product = [&](const Tensor& q, const Tensor& k, const AttentionPair& at) {
    return sum(take(directions, {at.head}) * leaky_relu(q + k, options_.negative_slope), -1);
  };
  const Tensor heads = attention(heads_first(lin_r(x), options_.heads), sources, sources,
                                 options_.add_self_loops ? patterns::with_self_loops(edges) : edges, options);
  return joined(heads, options_.concat, bias);
}

TransformerConv::TransformerConv(int64_t in_channels, int64_t out_channels, const TransformerConvOptions& options)
    : lin_key(in_channels, joined_width("TransformerConv", out_channels, options), {options.bias}),
      lin_query(in_channels, lin_key.weight.size(0), {options.bias}),
      lin_value(in_channels, lin_key.weight.size(0), {options.bias}),
      options_(options) {
  add_module("lin_key", lin_key), add_module("lin_query", lin_query), add_module("lin_value", lin_value);
  const int64_t width = lin_key.weight.size(0);
  if (options.edge_dim > 0) add_module("lin_edge", lin_edge.emplace(options.edge_dim, width, LinearOptions{false}));
  if (options.root_weight)
    add_module("lin_skip",
               lin_skip.emplace(in_channels, options.concat ? width : out_channels, LinearOptions{options.bias}));
}

Tensor TransformerConv::operator()(const TensorArg& x, const Pattern& edges, const Tensor& edge_attr) const {
  const OpScope scope("TransformerConv", x);
  check_graph(x, edges, edge_attr, options_.edge_dim);
  const int64_t heads = options_.heads;
  const Tensor q = heads_first(lin_query(x), heads), k = heads_first(lin_key(x), heads),
               v = heads_first(lin_value(x), heads);
  const Tensor skipped = lin_skip ? (*lin_skip)(x) : Tensor();
  const double rate = is_training() ? options_.dropout : 0;
  if (!lin_edge) return joined(attention(q, k, v, edges, {.dropout = rate}), options_.concat, skipped);

  // lin_edge is linear, so it can be applied to each query, and to each node's weighted sum of features.
  const Tensor map = reshape(weight_for(x, lin_edge->weight), {heads, -1, options_.edge_dim});
  const Pattern& own_edges = edges_by_target(edges);
  const Tensor products = sddmm(q, k, edges).values() + sddmm(matmul(q, map), edge_attr, own_edges).values();
  const CsrTensor scores(edges, products / std::sqrt(static_cast<double>(q.size(-1))));
  const Tensor weights = dropout(softmax(scores).values(), rate);
  const Tensor of_edges = matmul(spmm(CsrTensor(own_edges, weights), edge_attr), transpose(map, 1, 2));
  return joined(spmm(CsrTensor(edges, weights), v) + of_edges, options_.concat, skipped);
}

}  // namespace lacuna::nn
