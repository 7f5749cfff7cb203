#pragma once

#include "examples/common/language_model.h"
#include "examples/llama/folder.h"
#include "examples/llama/lora.h"

namespace llama {

/// One layer of Llama (Touvron and others, 2023). The names are those of Hugging Face's files.
struct Layer : nn::Module {
  explicit Layer(const Config& c)
      : head_width(c.head_width),
        dropout(c.attention_dropout),
        attention_norm(c.width, {c.eps}),
        mlp_norm(c.width, {c.eps}),
        q(c.width, c.heads * head_width),
        k(c.width, c.kv_heads * head_width),
        v(c.width, c.kv_heads * head_width),
        out(c.heads * head_width, c.width),
        mlp(c.width, c.hidden) {
    add_module("input_layernorm", attention_norm);
    add_module("post_attention_layernorm", mlp_norm);
    add_module("self_attn.q_proj", q);
    add_module("self_attn.k_proj", k);
    add_module("self_attn.v_proj", v);
    add_module("self_attn.o_proj", out);
    add_module("mlp", mlp);
  }

  Tensor operator()(const Tensor& x, const nn::Rotary& rotary, const Pattern& pattern, nn::KVCache* cache) const {
    const Tensor normed = attention_norm(x);
    const auto heads = [&](const AdaptableLinear& projection) {
      return transpose(reshape(projection(normed), {x.size(0), x.size(1), -1, head_width}), 1, 2);
    };
    Tensor keys_and_values = stack({rotary(heads(k)), heads(v)});
    if (cache != nullptr) keys_and_values = cache->append(keys_and_values);
    const Tensor mixed = attention(rotary(heads(q)), keys_and_values[0], keys_and_values[1], pattern,
                                   {.dropout = is_training() ? dropout : 0});
    const Tensor attended = x + out(flatten(transpose(mixed, 1, 2), 2));
    return attended + mlp(mlp_norm(attended));
  }

  std::int64_t head_width;
  double dropout;
  nn::RMSNorm attention_norm, mlp_norm;
  AdaptableLinear q, k, v, out;
  nn::GatedMLP mlp;
};

class Model : public nn::Module {
 public:
  Model(const Config& c, const Pattern& causal_pattern)
      : pattern(causal_pattern),
        frequencies_(c.frequencies),
        tokens_(c.vocabulary, c.width),
        norm_(c.width, {c.eps}),
        head_(c.is_tied ? tokens_.weight : nn::Linear(c.width, c.vocabulary).weight) {
    for (std::int64_t layer = 0; layer < c.layers; ++layer) layers_.emplace_back(c);
    add_module("model.embed_tokens", tokens_);
    add_module("model.layers", layers_);
    add_module("model.norm", norm_);
    add_module("lm_head", head_);
  }

  /// Freezes the model, and gives attention's projections corrections of this rank to learn.
  void adapt(std::int64_t rank) {
    for (const auto& [name, parameter] : parameters()) parameter.requires_grad(false);
    for (std::size_t i = 0; i < layers(); ++i) {
      for (AdaptableLinear* projection : {&layers_[i].q, &layers_[i].k, &layers_[i].v, &layers_[i].out})
        projection->adapt(rank);
    }
  }

  Tensor operator()(const Tensor& tokens, std::vector<nn::KVCache>* caches = nullptr) const {
    const std::int64_t begin = caches == nullptr ? 0 : caches->front().size(), end = begin + tokens.size(1);
    const nn::Rotary rotary(arange(begin, end, 1, tokens.options()), layers_[0].head_width,
                            {.frequencies = frequencies_});
    const Pattern rows = examples::rows_for(pattern, begin, end);
    Tensor x = tokens_(tokens);
    for (std::size_t i = 0; i < layers(); ++i)
      x = layers_[i](x, rotary, rows, caches == nullptr ? nullptr : &(*caches)[i]);
    return to(head_(norm_(x)), DType::f32);
  }

  std::int64_t context() const { return pattern.shape()[0]; }
  std::size_t layers() const { return layers_.size(); }
  Device device() const { return norm_.weight.device(); }

  Pattern pattern;

 private:
  Tensor frequencies_;
  nn::Embedding tokens_;
  nn::ModuleList<Layer> layers_;
  nn::RMSNorm norm_;
  nn::Linear head_;
};

}  // namespace llama
