#pragma once

#include "examples/common/language_model.h"

namespace gpt2 {

using namespace lacuna;

struct Config {
  std::int64_t vocabulary, positions, layers, heads, width, hidden;
  double eps, embedding_dropout, dropout;
  bool has_exact_gelu;
};

/// GPT-2 with attention on any causal pattern, whose size is the context.
class Model : public nn::Module {
 public:
  Model(const Config& config, const Pattern& pattern)
      : pattern_(pattern),
        tokens_(config.vocabulary, config.width),
        positions_(config.positions, config.width),
        dropout_(config.embedding_dropout),
        norm_(config.width, {.eps = config.eps}),
        head_(tokens_.weight) {
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      blocks_.emplace_back(config.width, config.heads,
                           nn::TransformerBlockOptions{.dropout = config.dropout,
                                                       .hidden_features = config.hidden,
                                                       .activation = config.has_exact_gelu ? gelu : gelu_tanh,
                                                       .eps = config.eps});
    }
    add_module("wte", tokens_);
    add_module("wpe", positions_);
    add_module("drop", dropout_);
    add_module("h", blocks_);
    add_module("ln_f", norm_);
    add_module("lm_head", head_);
  }

  Tensor operator()(const Tensor& tokens, std::vector<nn::KVCache>* caches = nullptr) const {
    const std::int64_t begin = caches == nullptr ? 0 : caches->front().size();
    const Tensor x = dropout_(tokens_(tokens) + slice(positions_.weight, 0, begin, begin + tokens.size(1)));
    return head_(norm_(examples::run_blocks(blocks_, x, pattern_, begin, caches)));
  }

  std::int64_t context() const { return pattern_.shape()[0]; }
  std::size_t layers() const { return blocks_.size(); }
  Device device() const { return positions_.weight.device(); }

 private:
  Pattern pattern_;
  nn::Embedding tokens_, positions_;
  nn::Dropout dropout_;
  nn::ModuleList<nn::TransformerBlock> blocks_;
  nn::LayerNorm norm_;
  nn::Linear head_;
};

}  // namespace gpt2
