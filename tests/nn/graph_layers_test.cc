// The graph layers, against their definitions edge by edge in float64.

#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kNodes = 30, kIn = 5, kHeads = 3, kOut = 6, kEdgeDim = 4;

LACUNA_DEVICE_SUITE(GraphLayers);

struct Graph {
  explicit Graph(Device device, int64_t in = kIn)
      : x(randn({kNodes, in}, {DType::f64, device}).requires_grad(true)),
        features(randn({edges.nnz(), kEdgeDim}, x.options()).requires_grad(true)) {}

  /// Rows of [N, heads * out] or [E, heads * out], as [E, heads, out].
  static Tensor in_heads(const Tensor& rows) { return reshape(rows, {-1, kHeads, kOut}); }
  Tensor at_targets(const Tensor& rows) const { return in_heads(index_select(rows, 0, to(used.rows(), x.device()))); }
  Tensor at_sources(const Tensor& rows) const {
    return in_heads(index_select(rows, 0, to(used.columns(), x.device())));
  }

  /// Each node's mean of its messages [E, heads, out], weighted by the softmax of the scores [E, heads].
  Tensor mixed(const Tensor& scores, const Tensor& messages) const {
    const Tensor targets = to(used.rows(), x.device()), terms = unsqueeze(exp(scores), -1);
    const Tensor totals = index_add(zeros({kNodes, kHeads, 1}, x.options()), 0, targets, terms);
    return index_add(zeros({kNodes, kHeads, kOut}, x.options()), 0, targets,
                     terms / index_select(totals, 0, targets) * messages);
  }

  void prepare(nn::Module& layer) const {
    layer.to(DType::f64), layer.to(x.device());
    for (const auto& [name, weight] : layer.parameters()) nn::init::normal_(weight, 0, 0.5);
  }

  void expect_same(const nn::Module& layer, const Tensor& found, const Tensor& expected) const {
    EXPECT_CLOSE(found, expected);
    Tensors inputs{x, features};
    for (const auto& [name, weight] : layer.parameters()) inputs.push_back(weight);
    const Tensor seed = randn_like(found);
    const Tensors own = grad(found, inputs, {.seed = seed}), wanted = grad(expected, inputs, {.seed = seed});
    for (std::size_t i = 0; i < own.size(); ++i)
      EXPECT_TRUE(allclose(own[i], wanted[i], {.rtol = 1e-9, .atol = 1e-9})) << i;
  }

  /// Some nodes have no edges.
  const Pattern edges = patterns::random(kNodes, kNodes, 0.08);
  Pattern used = edges;
  const Tensor x, features;
};

TEST_P(GraphLayers, GatIsItsDefinition) {
  for (const bool has_features : {false, true}) {
    Graph g(device(), has_features ? 60 : kIn);
    if (!has_features) g.used = g.edges | patterns::window(kNodes, 0);
    nn::GATConv layer(g.x.size(1), kOut,
                      {.heads = kHeads, .add_self_loops = !has_features, .edge_dim = has_features ? kEdgeDim : 0});
    g.prepare(layer);
    const Tensor h = layer.lin(g.x);
    Tensor terms = g.at_sources(h) * layer.att_src + g.at_targets(h) * layer.att_dst;
    if (layer.lin_edge) terms = terms + Graph::in_heads((*layer.lin_edge)(g.features)) * layer.att_edge;
    g.expect_same(layer, layer(g.x, g.edges, has_features ? g.features : Tensor()),
                  flatten(g.mixed(leaky_relu(sum(terms, -1), 0.2), g.at_sources(h)), 1) + layer.bias);
  }
}

TEST_P(GraphLayers, Gatv2IsItsDefinition) {
  const Graph g(device());
  nn::GATv2Conv layer(kIn, kOut, {.heads = kHeads, .concat = false, .negative_slope = 0.3, .add_self_loops = false});
  g.prepare(layer);
  const Tensor sources = g.at_sources(layer.lin_l(g.x));
  const Tensor scores = sum(layer.att * leaky_relu(sources + g.at_targets(layer.lin_r(g.x)), 0.3), -1);
  g.expect_same(layer, layer(g.x, g.edges), mean(g.mixed(scores, sources), 1) + layer.bias);
}

TEST_P(GraphLayers, TransformerIsItsDefinition) {
  for (const bool has_features : {false, true}) {
    const Graph g(device());
    nn::TransformerConv layer(kIn, kOut,
                              {.heads = kHeads, .edge_dim = has_features ? kEdgeDim : 0, .root_weight = has_features});
    g.prepare(layer);
    const Tensor added = layer.lin_edge ? Graph::in_heads((*layer.lin_edge)(g.features)) : zeros({}, g.x.options());
    const Tensor scores =
        sum(g.at_targets(layer.lin_query(g.x)) * (g.at_sources(layer.lin_key(g.x)) + added), -1) / std::sqrt(kOut);
    const Tensor heads = flatten(g.mixed(scores, g.at_sources(layer.lin_value(g.x)) + added), 1);
    g.expect_same(layer, layer(g.x, g.edges, has_features ? g.features : Tensor()),
                  layer.lin_skip ? heads + (*layer.lin_skip)(g.x) : heads);
  }
}

TEST_P(GraphLayers, TakeSixteenBitsBesideFloat32Weights) {
  const Pattern edges = patterns::random(kNodes, kNodes, 0.2);
  const Tensor x = to(randn({kNodes, 16}, device()), DType::bf16);
  const auto check = [&](auto&& layer) {
    layer.to(device());
    const Tensor out = layer(x, edges);
    EXPECT_CLOSE(out, layer(to(x, DType::f32), edges).template to_vector<double>(), 0.05);
    backward(sum(out));
    for (const auto& [name, weight] : layer.parameters()) EXPECT_EQ(weight.grad().dtype(), DType::f32) << name;
  };
  check(nn::GATConv(16, 32, {.heads = 2})), check(nn::GATv2Conv(16, 32, {.heads = 2})),
      check(nn::TransformerConv(16, 32, {.heads = 2}));
}

TEST(GraphLayerChecks, RefuseWhatDoesNotFit) {
  const Pattern edges = patterns::window(4, 1);
  EXPECT_REFUSED(nn::GATConv(3, 2)(ones({5, 3}), edges), "GATConv", "[N, N]");
  EXPECT_REFUSED(nn::GATConv(3, 2)(ones({4, 3}), edges, ones({10, 2})), "edge_dim is 0");
  EXPECT_REFUSED(nn::GATConv(3, 2, {.edge_dim = 2}), "add_self_loops");
  EXPECT_REFUSED(nn::GATv2Conv(3, 2, {.heads = 0}), "heads");
  EXPECT_REFUSED(nn::TransformerConv(3, 2, {.edge_dim = 2})(ones({4, 3}), edges, ones({9, 2})), "[10, 2]");
}

}  // namespace
}  // namespace lacuna::test
