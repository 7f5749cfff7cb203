#pragma once

#include <lacuna/lacuna.h>

#include <cstdint>
#include <vector>

#include "examples/common/language_model.h"

namespace char_lm {

using namespace lacuna;

struct GptShape {
  std::int64_t layers;
  std::int64_t heads;
  std::int64_t width;
  std::int64_t context;  // The most tokens that it reads at once.
  std::int64_t window;   // A token attends to this many: itself, and those just before it.
  double dropout;
};

/// A GPT whose attention is a sliding window. Its weights are float32, and its blocks compute in `compute`.
class Gpt : public nn::Module {
 public:
  Gpt(std::int64_t vocabulary, const GptShape& shape, DType compute)
      : pattern_(patterns::causal(shape.context) & patterns::window(shape.context, shape.window - 1)),
        compute_(compute),
        characters_(vocabulary, shape.width),
        positions_(shape.context, shape.width),
        dropout_(shape.dropout),
        norm_(shape.width, {.bias = false}),
        head_(characters_.weight) {  // Tied: one table both reads characters in and scores them.
    for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
      blocks_.emplace_back(shape.width, shape.heads,
                           nn::TransformerBlockOptions{.bias = false, .dropout = shape.dropout});
    }
    add_module("characters", characters_);
    add_module("positions", positions_);
    add_module("dropout", dropout_);
    add_module("blocks", blocks_);
    add_module("norm", norm_);
    add_module("head", head_);
    examples::initialise_as_gpt2(*this, blocks_);
  }

  /// For tokens [batch, length], the scores [batch, length, vocabulary] of the character that follows each.
  /// With caches, one for each layer, the tokens continue those that the caches have seen.
  Tensor operator()(const Tensor& tokens, std::vector<nn::KVCache>* caches = nullptr) const {
    const std::int64_t begin = caches == nullptr ? 0 : caches->front().size();
    return score(examples::run_blocks(blocks_, embed(tokens, begin), pattern_, begin, caches));
  }

  /// What comes before the blocks, for tokens from position `begin` on, and what comes after them.
  Tensor embed(const Tensor& tokens, std::int64_t begin) const {
    const Tensor x = characters_(tokens) + slice(positions_.weight, 0, begin, begin + tokens.size(1));
    return dropout_(to(x, compute_));
  }
  Tensor score(const Tensor& x) const { return to(head_(norm_(x)), DType::f32); }

  const Pattern& pattern() const { return pattern_; }
  const nn::ModuleList<nn::TransformerBlock>& blocks() const { return blocks_; }
  const nn::Dropout& dropout() const { return dropout_; }

  std::int64_t context() const { return positions_.weight.size(0); }
  std::size_t layers() const { return blocks_.size(); }
  Device device() const { return positions_.weight.device(); }

 private:
  Pattern pattern_;
  DType compute_;
  nn::Embedding characters_;
  nn::Embedding positions_;
  nn::Dropout dropout_;
  nn::ModuleList<nn::TransformerBlock> blocks_;
  nn::LayerNorm norm_;
  nn::Linear head_;
};

}  // namespace char_lm
