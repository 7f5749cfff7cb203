#pragma once

#include <cmath>

#include "examples/common/language_model.h"
#include "examples/pretrain/model.h"

namespace pretrain {

/// What Model is measured against: GPT-2 with AdamW, and without biases or dropout, as nanoGPT pre-trains it.
struct Gpt2 : nn::Module {
  explicit Gpt2(const Sizes& s)
      : sizes(s),
        causal(patterns::causal(s.context)),
        words(s.vocabulary, s.width),
        places(s.context, s.width),
        norm(s.width, {.bias = false}),
        head(words.weight) {
    for (int64_t layer = 0; layer < s.layers; ++layer)
      blocks.emplace_back(s.width, s.heads, nn::TransformerBlockOptions{.bias = false, .activation = gelu_tanh});
    add_module("words", words), add_module("places", places), add_module("blocks", blocks);
    add_module("norm", norm), add_module("head", head);
    examples::initialise_as_gpt2(*this, blocks);
  }

  /// Its attention runs on from one document into the next.
  Tensor operator()(const Tensor& tokens, const Tensor& /*begins*/) const {
    const DType dtype = fastest_dtype(tokens.device());
    const Tensor meanings = words(tokens), positions = slice(places.weight, 0, 0, tokens.size(1));
    return norm(
        examples::run_blocks(blocks, fuse([&] { return to(meanings + positions, dtype); }), causal, 0, nullptr));
  }

  nn::AdamW optimizer(double rate) const {
    return nn::AdamW(examples::decay_groups(*this), {.learning_rate = rate, .beta2 = 0.95});
  }

  const Sizes sizes;
  const Pattern causal;
  nn::Embedding words, places;
  nn::ModuleList<nn::TransformerBlock> blocks;
  nn::LayerNorm norm;
  nn::Linear head;
};

}  // namespace pretrain
