#pragma once

#include <lacuna/lacuna.h>

#include <optional>
#include <string>

namespace long_context {

using namespace lacuna;
using std::int64_t;

struct ModelShape {
  std::string method;
  int layers, heads, key_heads, width;
  int budget;  // The keys that a sparse method gives each token.
  int block;
};

/// What changes as training goes on.
struct Stage {
  bool warms_up = false;  // An indexer learns from dense attention.
  // No gradient passes through a choice, so nothing but this keeps idle keys from drowning their block's summary.
  double gate_penalty = 0;
};

/// Attention by one of the methods, then an MLP.
class Layer : public nn::Module {
 public:
  explicit Layer(const ModelShape& shape)
      : shape_(shape),
        norm1_(shape.width),
        norm2_(shape.width),
        qkv_(2 * shape.width, shape.width + 2 * shape.key_heads * (shape.width / shape.heads)),
        key_gates_(2 * shape.width, shape.key_heads),
        out_(shape.width, shape.width),
        mlp_(shape.width, 2 * shape.width, shape.width) {
    add_module("norm1", norm1_);
    add_module("norm2", norm2_);
    add_module("qkv", qkv_);
    add_module("key_gates", key_gates_);
    add_module("out", out_);
    add_module("mlp", mlp_);
    const int block = shape.block, blocks = shape.budget / block;
    if (shape.method == "moba") moba_.emplace(nn::MoBAOptions{block, blocks});
    if (shape.method == "nsa")
      add_module("nsa", nsa_.emplace(2 * shape.width, shape.heads, shape.width / shape.heads,
                                     nn::NSAOptions{block, block, block, blocks - 1, block}));
    if (shape.method == "dsa")
      add_module("indexer", indexer_.emplace(2 * shape.width, nn::DSAIndexerOptions{shape.budget, 2}));
  }

  /// It adds the gates' penalty and an indexer's own loss to `extra_loss`, if that is given.
  Tensor operator()(const Tensor& x, Stage stage, Tensor* extra_loss) const {
    const auto [both, q, k, v, gates] = project(x);
    if (extra_loss != nullptr) *extra_loss = *extra_loss + stage.gate_penalty * mean(to(gates, DType::f32));
    Tensor mixed;
    if (nsa_) {
      mixed = (*nsa_)(both, q, k, v);
    } else if (indexer_) {
      const auto chosen = stage.warms_up ? std::nullopt : std::optional((*indexer_)(both));
      mixed = attention(q, k, v, chosen ? *chosen : fixed_keys(x));
      if (extra_loss != nullptr) *extra_loss = *extra_loss + indexer_->loss(both, q, k, chosen);
    } else {
      mixed = attention(q, k, v, moba_ ? moba_->select(q, k) : fixed_keys(x));
    }
    const Tensor attended = x + out_(flatten(transpose(mixed, 1, 2), 2));
    return attended + mlp_(norm2_(attended));
  }

  /// The keys that it reads, but for NSA's window and compressed keys.
  Pattern selected(const Tensor& x) const {
    const auto [both, q, k, v, gates] = project(x);
    const Selection selection = nsa_       ? nsa_->select(q, k)
                                : moba_    ? moba_->select(q, k)
                                : indexer_ ? (*indexer_)(both)
                                           : fixed_keys(x);
    return to_pattern(selection, x.size(1), x.size(1));
  }

 private:
  /// Each token is joined to the one before it, so that one layer can find what followed a key.
  std::array<Tensor, 5> project(const Tensor& x) const {
    const Tensor normal = norm1_(x), both = cat({normal, pad(normal, {0, 0, 1, -1})}, -1);
    const Tensor heads = transpose(reshape(qkv_(both), {x.size(0), x.size(1), -1, shape_.width / shape_.heads}), 1, 2);
    const std::vector<Tensor> qkv = split_with_sizes(heads, {shape_.heads, shape_.key_heads, shape_.key_heads}, 1);
    const Tensor gates = unsqueeze(transpose(sigmoid(key_gates_(both)), 1, 2), 3);
    return {both, qkv[0], qkv[1] * gates, qkv[2], gates};
  }

  Selection fixed_keys(const Tensor& x) const {
    const Tensor ends = arange(1, x.size(1) + 1, 1, {DType::i64, x.device()});
    return Selection::ranges(ends - static_cast<double>(shape_.method == "window" ? shape_.budget : x.size(1)), ends);
  }

  ModelShape shape_;
  nn::LayerNorm norm1_, norm2_;
  nn::Linear qkv_, key_gates_, out_;
  nn::MLP mlp_;
  std::optional<nn::MoBA> moba_;
  std::optional<nn::NSA> nsa_;
  std::optional<nn::DSAIndexer> indexer_;
};

/// Its weights are float32. On a GPU its layers compute in bfloat16.
class Model : public nn::Module {
 public:
  Model(int64_t vocabulary, const ModelShape& shape)
      : tokens_(vocabulary, shape.width), norm_(shape.width), head_(shape.width, vocabulary) {
    add_module("tokens", tokens_);
    add_module("norm", norm_);
    add_module("head", head_);
    add_module("layers", layers_);
    for (int layer = 0; layer < shape.layers; ++layer) layers_.emplace_back(shape);
  }

  /// The scores [batch, asked, vocabulary] at the last so many of the tokens [batch, length].
  Tensor operator()(const Tensor& tokens, int64_t asked, Stage stage = {}, Tensor* extra_loss = nullptr) const {
    Tensor x = embed(tokens);
    for (const Layer& layer : layers_) x = layer(x, stage, extra_loss);
    return head_(norm_(slice(x, 1, -asked, x.size(1))));
  }

  Pattern selected_by_first_layer(const Tensor& tokens) const { return layers_[0].selected(embed(tokens)); }

 private:
  Tensor embed(const Tensor& tokens) const {
    return to(tokens_(tokens), tokens.device().is_cuda() ? DType::bf16 : DType::f32);
  }

  nn::Embedding tokens_;
  nn::ModuleList<Layer> layers_;
  nn::LayerNorm norm_;
  nn::Linear head_;
};

}  // namespace long_context
