#pragma once

#include <lacuna/lacuna.h>

#include <cstdint>
#include <string>

// Whole models, as a user would write them. Their weights are float32, and they compute in their input's dtype.
// model_peers.py has the same ones in PyTorch.

namespace lacuna::benchmarks {

using std::int64_t;

inline constexpr int64_t kHeadWidth = 64;

/// Blocks, and a last norm.
template <class Norm>
struct Stack : nn::Module {
  Stack(int64_t layers, int64_t width, const nn::TransformerBlockOptions& options) : norm(width) {
    for (int64_t i = 0; i < layers; ++i) blocks.emplace_back(width, width / kHeadWidth, options);
    add_module("blocks", blocks), add_module("norm", norm);
  }

  /// The rest of the arguments go to each block.
  template <class... Arguments>
  Tensor run(Tensor x, const Arguments&... arguments) const {
    for (const nn::TransformerBlock& block : blocks) x = block(x, arguments...);
    return norm(x);
  }

  Tensor add_table(const std::string& name, int64_t rows) {
    return add_parameter(name, 0.02 * randn({rows, norm.weight.numel()}));
  }

  nn::ModuleList<nn::TransformerBlock> blocks;
  Norm norm;
};

/// GPT-2, or with other options and no causal mask, an encoder. The table of words is also the output layer.
struct WithPlaces : Stack<nn::LayerNorm> {
  WithPlaces(int64_t layers, int64_t width, int64_t vocabulary, int64_t length,
             const nn::TransformerBlockOptions& options)
      : Stack(layers, width, options), words(add_table("words", vocabulary)), places(add_table("places", length)) {}

  Tensor embedded(const Tensor& tokens, DType dtype) const {
    return fuse([&] { return to(embedding(tokens, words) + places, dtype); });
  }

  const Tensor words, places;
};

struct LlamaShape {
  int64_t layers, width, key_heads, hidden, vocabulary;
};

/// With normalised queries and keys.
struct Llama : Stack<nn::RMSNorm> {
  explicit Llama(const LlamaShape& shape)
      : Stack(shape.layers, shape.width,
              {.bias = false,
               .kv_heads = shape.key_heads,
               .hidden_features = shape.hidden,
               .activation = silu,
               .gated = true,
               .norm = nn::NormKind::rms,
               .qk_norm = nn::QKNorm::each_head}),
        words(add_table("words", shape.vocabulary)) {}

  /// The logits that follow the last of the new tokens.
  Tensor decode(const Tensor& tokens, const Pattern& pattern, std::vector<nn::KVCache>& caches) const {
    const nn::Rotary rotary(caches[0].positions(tokens.size(1)), kHeadWidth);
    Tensor x = embedding(tokens, words);
    for (std::size_t i = 0; i < blocks.size(); ++i) x = blocks[i](x, pattern, rotary, &caches[i]);
    return linear(norm(slice(x, 1, -1, x.size(1))), words);
  }

  const Tensor words;
};

/// Llama with one of the learned kinds of sparse attention, or with none.
struct LongContext : Llama {
  LongContext(const LlamaShape& shape, const std::string& method) : Llama(shape) {
    using T = const Tensor&;
    for (nn::TransformerBlock& block : blocks) {
      auto& attend = block.self_attn.custom_attention;
      if (method == "moba") attend = [](T, T q, T k, T v, auto& within) { return nn::MoBA()(q, k, v, within); };
      if (method == "nsa") {
        attend = [&nsa = nsas.emplace_back(shape.width, shape.width / kHeadWidth, kHeadWidth)](
                     T x, T q, T k, T v, auto& within) { return nsa(x, q, k, v, within); };
      }
      if (method != "dsa") continue;
      const auto& indexer =
          indexers.emplace_back(shape.width, nn::DSAIndexerOptions{.keys = 512, .rotary_width = 16, .key_norm = true});
      attend = [this, &indexer](T x, T q, T k, T v, auto& within) {
        const Selection chosen = indexer(x, within);
        indexers_losses.push_back(indexer.loss(x, q, k, chosen));
        return attention(q, k, v, chosen);
      };
    }
    add_module("nsas", nsas), add_module("indexers", indexers);
  }

  nn::ModuleList<nn::NSA> nsas;
  nn::ModuleList<nn::DSAIndexer> indexers;
  std::vector<Tensor> indexers_losses;
};

/// On images that are already cut into patches.
struct VisionTransformer : Stack<nn::LayerNorm> {
  VisionTransformer(int64_t layers, int64_t width, const Shape& patches, int64_t classes)
      : Stack(layers, width, {}),
        patch(patches[2], width),
        head(width, classes),
        places(add_table("places", patches[1])) {
    add_module("patch", patch), add_module("head", head);
  }

  Tensor operator()(const Tensor& patches, const Pattern& pattern) const {
    return head(mean(run(patch(patches) + to(places, patches.dtype()), pattern), 1));
  }

  nn::Linear patch, head;
  const Tensor places;
};

/// A graph convolution, or attention along the edges in 8 heads.
struct GraphLayer : nn::Module {
  GraphLayer(int64_t width, bool attends) : norm(width), map(width, attends ? 3 * width : width) {
    add_module("norm", norm), add_module("map", map);
  }

  Tensor operator()(const Tensor& x, const CsrTensor& graph) const {
    // The convolution's product is cheap enough to repeat, which spares keeping the norm's result.
    const auto mapped = [this](const std::vector<Tensor>& in) { return map(norm(in[0])); };
    const Tensor mixed =
        map.weight.size(0) == x.size(1) ? spmm(graph, checkpoint(mapped, {x})) : attend(mapped({x}), graph.pattern());
    return fuse([&] { return x + relu(mixed); });
  }

  static Tensor attend(const Tensor& mapped, const Pattern& edges) {
    const std::vector<Tensor> qkv = split(reshape(mapped, {mapped.size(0), 24, -1}), 8, 1);
    const auto heads = [&](int which) { return transpose(qkv[which], 0, 1); };
    return flatten(transpose(attention(heads(0), heads(1), heads(2), edges), 0, 1), 1);
  }

  nn::LayerNorm norm;
  nn::Linear map;
};

/// The same with one of the library's layers.
template <class Conv>
struct GatLayer : nn::Module {
  explicit GatLayer(int64_t width)
      : norm(width), conv(width, width / 8, {.heads = 8, .add_self_loops = false, .bias = false}) {
    add_module("norm", norm), add_module("conv", conv);
  }

  Tensor operator()(const Tensor& x, const CsrTensor& graph) const {
    const Tensor mixed = conv(norm(x), graph.pattern());
    return fuse([&] { return x + relu(mixed); });
  }

  nn::LayerNorm norm;
  Conv conv;
};

template <class Layer>
struct GraphNetwork : nn::Module {
  template <class... Arguments>
  explicit GraphNetwork(Arguments... arguments) {
    for (int i = 0; i < 3; ++i) layers.emplace_back(256, arguments...);
    add_module("first", first), add_module("layers", layers), add_module("last", last);
  }

  Tensor operator()(const Tensor& features, const CsrTensor& graph) const {
    Tensor x = first(features);
    for (const Layer& layer : layers) x = layer(x, graph);
    return last(x);
  }

  nn::Linear first{128, 256}, last{256, 40};
  nn::ModuleList<Layer> layers;
};

/// One block of AlphaFold's pair stack.
struct PairBlock : nn::Module {
  PairBlock() {
    add_module("outgoing", outgoing), add_module("incoming", incoming), add_module("starting", starting);
    add_module("ending", ending), add_module("norm", norm), add_module("transition", transition);
  }

  Tensor operator()(const Tensor& pair) const {
    Tensor z = pair + outgoing(pair);
    z = z + incoming(z);
    z = z + starting(z);
    z = z + ending(z);
    return z + transition(norm(z));
  }

  nn::TriangleMultiplication outgoing{128, 128, nn::TriangleEdges::outgoing},
      incoming{128, 128, nn::TriangleEdges::incoming};
  nn::TriangleAttention starting{128, 4, 32, nn::TriangleNode::starting}, ending{128, 4, 32, nn::TriangleNode::ending};
  nn::LayerNorm norm{128};
  nn::GatedMLP transition{128, 512};
};

}  // namespace lacuna::benchmarks
