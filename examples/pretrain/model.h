#pragma once

#include <lacuna/lacuna.h>

namespace pretrain {

using namespace lacuna;
using std::int64_t;

struct Sizes {
  int64_t vocabulary, layers, width, heads;
  int64_t context, window;  // The tokens that it reads at once, and those that most layers attend to.
};

/// Llama's block with normalised queries and keys. Every fourth layer sees a token's whole document, and the others a
/// window of it. The weights are float32, and it computes in bf16 where that is faster.
struct Model : nn::Module {
  explicit Model(const Sizes& s)
      : sizes(s), words(s.vocabulary, s.width), norm(s.width), head(s.width, s.vocabulary, {.bias = false}) {
    const nn::TransformerBlockOptions options{.bias = false,
                                              .hidden_features = 3 * s.width,
                                              .activation = silu,
                                              .gated = true,
                                              .norm = nn::NormKind::rms,
                                              .qk_norm = nn::QKNorm::each_head};
    for (int64_t layer = 0; layer < s.layers; ++layer) {
      const nn::TransformerBlock& block = blocks.emplace_back(s.width, s.heads, options);
      // Each block starts as the identity, and the first guess is uniform.
      nn::init::constant_(block.self_attn.out_proj.weight, 0), nn::init::constant_(block.mlp.fc2.weight, 0);
    }
    nn::init::constant_(head.weight, 0);
    add_module("words", words), add_module("blocks", blocks), add_module("norm", norm), add_module("head", head);
  }

  /// The head's input, for tokens [batch, length] and the places where their documents begin.
  Tensor operator()(const Tensor& tokens, const Tensor& begins) const {
    const Tensor places = arange(tokens.size(1), begins.options()), ends = places + 1, first = unsqueeze(begins, 1);
    const Selection document = Selection::ranges(first, ends);
    const Selection window = Selection::ranges(maximum(first, ends - sizes.window), ends);
    const nn::Rotary rotary(places, sizes.width / sizes.heads);
    Tensor x = to(words(tokens), fastest_dtype(tokens.device()));
    for (std::size_t i = 0; i < blocks.size(); ++i) x = blocks[i](x, i % 4 == 3 ? document : window, rotary);
    return norm(x);
  }

  /// Muon for the blocks' matrices and AdamW for the rest. The words start at unit size, so they take longer steps.
  nn::MuonAdamW optimizer(double rate) const {
    TensorMap matrices, rest;
    for (const auto& [name, x] : parameters()) {
      if (name != "words.weight") (name.starts_with("blocks") && x.dim() == 2 ? matrices : rest)[name] = x;
    }
    const nn::ParameterGroup table{.parameters = words.parameters(), .learning_rate_scale = 25};
    return {matrices,
            {table, nn::ParameterGroup{rest}},
            {.muon = {.learning_rate = rate}, .adamw = {.learning_rate = rate / 5, .beta2 = 0.95, .weight_decay = 0}}};
  }

  const Sizes sizes;
  nn::Embedding words;
  nn::ModuleList<nn::TransformerBlock> blocks;
  nn::RMSNorm norm;
  nn::Linear head;
};

}  // namespace pretrain
