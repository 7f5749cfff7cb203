#pragma once

#include <lacuna/lacuna.h>

#include <cmath>

namespace graph_attention {

using namespace lacuna;

inline constexpr double kDropout = 0.6;

/// Scores [nodes, classes] from the nodes' features and the edges along which they may attend.
class NodeClassifier : public nn::Module {
 public:
  virtual Tensor operator()(const CsrTensor& features, const Pattern& edges) const = 0;

 protected:
  double dropout_rate() const { return is_training() ? kDropout : 0; }

  static Tensor glorot(std::int64_t rows, std::int64_t columns) {
    return (2 * rand({rows, columns}) - 1) * std::sqrt(6 / static_cast<double>(rows + columns));
  }
};

/// The graph attention network of Velickovic and others (2018): 8 heads of width 8, then one head for the classes.
class Gat : public NodeClassifier {
 public:
  Gat(std::int64_t features, std::int64_t classes)
      : first_(add_layer("first", features, 8, 8)), second_(add_layer("second", 64, 1, classes)) {}

  Tensor operator()(const CsrTensor& features, const Pattern& edges) const override {
    const Tensor hidden = elu(attend(first_, matmul(dropout(features, dropout_rate()), first_.weight), edges));
    return attend(second_, matmul(dropout(hidden, dropout_rate()), second_.weight), edges);
  }

 private:
  struct Layer {
    Tensor weight;                // [in, heads * width]
    Tensor as_target, as_source;  // [heads, width]
    Tensor bias;
  };

  Layer add_layer(const std::string& name, std::int64_t in, std::int64_t heads, std::int64_t width) {
    return {add_parameter(name + "_weight", glorot(in, heads * width)),
            add_parameter(name + "_as_target", glorot(heads, width)),
            add_parameter(name + "_as_source", glorot(heads, width)),
            add_parameter(name + "_bias", zeros({heads * width}))};
  }

  /// An edge's score is a term for its target plus a term for its source, so those are its query and its key.
  Tensor attend(const Layer& layer, const Tensor& projected, const Pattern& edges) const {
    const std::int64_t nodes = projected.size(0), heads = layer.as_target.size(0);
    const Tensor values = transpose(reshape(projected, {nodes, heads, -1}), 0, 1);
    const auto term = [&](const Tensor& direction) {
      return sum(values * unsqueeze(direction, 1), -1, {.keepdim = true});
    };
    const auto product = [](const Tensor& target, const Tensor& source, const AttentionPair& /*at*/) {
      return sum(leaky_relu(target + source, 0.2), -1);
    };
    const Tensor mixed = attention(term(layer.as_target), term(layer.as_source), dropout(values, dropout_rate()), edges,
                                   {.dropout = dropout_rate(), .product = product});
    return flatten(transpose(mixed, 0, 1), 1) + layer.bias;
  }

  const Layer first_, second_;
};

/// Two layers of ordinary dot-product attention, whose pattern is the graph.
class GraphTransformer : public NodeClassifier {
 public:
  GraphTransformer(std::int64_t features, std::int64_t classes)
      : embedding_(add_parameter("embedding", glorot(features, kWidth))), head_(kWidth, classes) {
    for (int layer = 0; layer < 2; ++layer)
      layers_.emplace_back(kWidth, 4, nn::MultiheadAttentionOptions{.dropout = kDropout / 2});
    add_module("layers", layers_);
    add_module("head", head_);
  }

  Tensor operator()(const CsrTensor& features, const Pattern& edges) const override {
    Tensor x = matmul(dropout(features, dropout_rate()), embedding_);
    for (const nn::MultiheadAttention& layer : layers_) x = x + elu(layer(dropout(x, dropout_rate()), edges));
    return head_(dropout(x, dropout_rate()));
  }

 private:
  static constexpr std::int64_t kWidth = 64;

  const Tensor embedding_;
  nn::ModuleList<nn::MultiheadAttention> layers_;
  nn::Linear head_;
};

}  // namespace graph_attention
