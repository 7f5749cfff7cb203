#pragma once

#include "examples/common/language_model.h"
#include "examples/llama/lora.h"

namespace llama {

/// Llama (Touvron and others, 2023), with attention on any causal pattern, whose size is the context.
class Model : public nn::Module {
 public:
  Model(const Config& c, const Pattern& causal_pattern)
      : pattern(causal_pattern),
        config_(c),
        tokens_(c.vocabulary, c.width),
        norm_(c.width, {c.eps}),
        head_(c.is_tied ? tokens_.weight : nn::Linear(c.width, c.vocabulary).weight) {
    const nn::TransformerBlockOptions options{.bias = false,
                                              .kv_heads = c.kv_heads,
                                              .hidden_features = c.hidden,
                                              .activation = silu,
                                              .eps = c.eps,
                                              .gated = true,
                                              .norm = nn::NormKind::rms,
                                              .head_width = c.head_width,
                                              .attention_dropout = c.attention_dropout};
    for (std::int64_t layer = 0; layer < c.layers; ++layer) blocks_.emplace_back(c.width, c.heads, options);
    add_module("model.embed_tokens", tokens_);
    add_module("model.layers", blocks_);
    add_module("model.norm", norm_);
    add_module("lm_head", head_);
    add_module("lora.model.layers", corrections_);
  }

  /// Freezes the model, and gives attention's projections corrections of this rank to learn.
  void adapt(std::int64_t rank) {
    for (const auto& [name, parameter] : parameters()) parameter.requires_grad(false);
    for (std::size_t i = 0; i < layers(); ++i) corrections_.emplace_back(config_, rank, blocks_[i].self_attn);
  }

  /// With caches of fixed capacity, one for each layer, the tokens continue those that the caches have seen.
  Tensor operator()(const Tensor& tokens, std::vector<nn::KVCache>* caches = nullptr) const {
    const std::int64_t count = tokens.size(1);
    const nn::Rotary rotary(caches == nullptr ? arange(count, tokens.options()) : caches->front().positions(count),
                            config_.head_width, {.frequencies = config_.frequencies});
    const Pattern pairs = caches == nullptr ? examples::rows_for(pattern, 0, count) : pattern;
    Tensor x = tokens_(tokens);
    for (std::size_t i = 0; i < layers(); ++i)
      x = blocks_[i](x, pairs, rotary, caches == nullptr ? nullptr : &(*caches)[i]);
    return to(head_(norm_(x)), DType::f32);
  }

  std::int64_t context() const { return pattern.shape()[0]; }
  std::size_t layers() const { return blocks_.size(); }
  Device device() const { return norm_.weight.device(); }

  Pattern pattern;

 private:
  Config config_;
  nn::Embedding tokens_;
  nn::ModuleList<nn::TransformerBlock> blocks_;
  nn::RMSNorm norm_;
  nn::Linear head_;
  nn::ModuleList<Corrections> corrections_;
};

}  // namespace llama
