// TransformerBlock as the layers of real models, against their formulas in plain loops.

#include <cmath>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace lacuna::test {
namespace {

using nn::NormKind;
using nn::NormPlace;
using nn::QKNorm;
using Row = std::vector<double>;
using Rows = std::vector<Row>;

LACUNA_DEVICE_SUITE(Transformer);

constexpr int64_t kWidth = 8, kHeads = 4, kTokens = 5, kFirstPosition = 3;

struct Layer {
  const char* name;
  nn::TransformerBlockOptions options;
  double (*activation)(double);
  int64_t turned = 0;  ///< Channels of each head.
  bool interleaved = false;
};

double plain_silu(double x) { return x / (1 + std::exp(-x)); }
double plain_gelu(double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }

std::vector<Layer> layers() {
  const nn::TransformerBlockOptions llama{
      .bias = false, .kv_heads = 2, .hidden_features = 6, .activation = silu, .gated = true, .norm = NormKind::rms};
  auto qwen2 = llama, qwen3 = llama, gemma = llama, olmo = llama;
  qwen2.qkv_bias = true;
  qwen3.qk_norm = QKNorm::each_head, qwen3.head_width = 6, qwen3.eps = 0.1;
  gemma.norm_place = NormPlace::around_branch, gemma.kv_heads = 1, gemma.head_width = 4, gemma.activation = gelu;
  olmo.norm_place = NormPlace::after_branch, olmo.qk_norm = QKNorm::all_heads;
  return {{"GPT-2", {}, plain_gelu},
          {"BERT", {.norm_place = NormPlace::after_sum}, plain_gelu},
          {"Llama", llama, plain_silu, 2},
          {"Qwen 2", qwen2, plain_silu, 2},
          {"Qwen 3", qwen3, plain_silu, 6},
          {"Gemma 2", gemma, plain_gelu, 4},
          {"OLMo 2", olmo, plain_silu, 2},
          {"partly turned", {.qk_norm = QKNorm::each_head, .head_width = 5, .out_bias = false}, plain_gelu, 4, true}};
}

class Reference {
 public:
  Reference(const Layer& layer, const nn::Module& block) : layer_(layer), o_(layer.options), all_(block.parameters()) {}

  Rows operator()(Rows x) const {
    x = with_branch(x, "norm1.", [&](const Rows& input) { return attend(input); });
    return with_branch(x, "norm2.", [&](Rows input) {
      for (Row& row : input) row = feed_forward(row);
      return input;
    });
  }

 private:
  Row values(const std::string& name) const { return Array(all_.at(name)).values; }

  Row affine(const Row& x, const std::string& name, bool has_bias) const {
    EXPECT_EQ(all_.contains(name + "bias"), has_bias) << name;
    const Row weight = values(name + "weight");
    Row out = has_bias ? values(name + "bias") : Row(weight.size() / x.size());
    for (std::size_t i = 0; i < weight.size(); ++i) out[i / x.size()] += weight[i] * x[i % x.size()];
    return out;
  }

  /// Each stretch of the weight's length is normalised on its own.
  Row normed(Row x, const std::string& name, bool is_centred) const {
    const Row weight = values(name + "weight"),
              bias = is_centred && o_.bias ? values(name + "bias") : Row(weight.size());
    const auto size = static_cast<double>(weight.size());
    for (auto begin = x.begin(); begin != x.end(); begin += std::ssize(weight)) {
      const std::span part(begin, weight.size());
      const double centre = is_centred ? total({part.begin(), part.end()}) / size : 0;
      double variance = 0;
      for (const double value : part) variance += (value - centre) * (value - centre) / size;
      for (std::size_t i = 0; i < part.size(); ++i)
        part[i] = (part[i] - centre) / std::sqrt(variance + o_.eps) * weight[i] + bias[i];
    }
    return x;
  }

  Rows with_branch(Rows x, const std::string& norm, const std::function<Rows(const Rows&)>& f) const {
    const auto norm_if = [&](NormPlace place, Rows rows, const std::string& name) {
      for (Row& row : rows) row = place == o_.norm_place ? normed(row, name, o_.norm == NormKind::layer) : row;
      return rows;
    };
    using enum NormPlace;
    Rows branch = f(norm_if(before_branch, norm_if(around_branch, x, norm), norm));
    branch = norm_if(after_branch, norm_if(around_branch, branch, "post_" + norm), norm);
    for (int64_t i = 0; i < kTokens * kWidth; ++i) x[i / kWidth][i % kWidth] += branch[i / kWidth][i % kWidth];
    return norm_if(after_sum, x, norm);
  }

  Row feed_forward(const Row& x) const {
    const Row first = affine(x, "mlp.fc1.", o_.bias);
    Row hidden(first.size() / (o_.gated ? 2 : 1));
    for (std::size_t i = 0; i < hidden.size(); ++i)
      hidden[i] = layer_.activation(first[i]) * (o_.gated ? first[hidden.size() + i] : 1);
    return affine(hidden, "mlp.fc2.", o_.bias);
  }

  Row prepared(Row x, const std::string& norm, int64_t width, int64_t token) const {
    if (o_.qk_norm != QKNorm::none) {
      EXPECT_EQ(all_.at(norm + "weight").numel(), o_.qk_norm == QKNorm::each_head ? width : std::ssize(x));
      x = normed(x, norm, false);
    }
    const int64_t pairs = layer_.turned / 2;
    for (int64_t head = 0; head < std::ssize(x); head += width) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double angle = static_cast<double>(kFirstPosition + token) /
                             std::pow(10000, static_cast<double>(i) / static_cast<double>(pairs));
        double &a = x[head + (layer_.interleaved ? 2 * i : i)],
               &b = x[head + (layer_.interleaved ? 2 * i + 1 : i + pairs)];
        std::tie(a, b) =
            std::pair(a * std::cos(angle) - b * std::sin(angle), a * std::sin(angle) + b * std::cos(angle));
      }
    }
    return x;
  }

  Rows attend(const Rows& x) const {
    const int64_t width = o_.head_width == 0 ? kWidth / kHeads : o_.head_width,
                  kv_heads = o_.kv_heads == 0 ? kHeads : o_.kv_heads;
    Rows keys, contents, out;
    for (int64_t token = 0; token < kTokens; ++token) {
      const Row all = affine(x[token], "self_attn.in_proj_", o_.qkv_bias.value_or(o_.bias));
      const auto k = all.begin() + kHeads * width, v = k + kv_heads * width;
      const Row query = prepared({all.begin(), k}, "self_attn.q_norm.", width, token);
      keys.push_back(prepared({k, v}, "self_attn.k_norm.", width, token));
      contents.emplace_back(v, all.end());
      Row mixed(query.size());
      for (int64_t head = 0; head < kHeads; ++head) {
        const int64_t own = head * width, shared = head / (kHeads / kv_heads) * width;
        Row scores(keys.size());
        for (int64_t i = 0; i < std::ssize(keys) * width; ++i)
          scores[i / width] += query[own + i % width] * keys[i / width][shared + i % width] / std::sqrt(width);
        const Row weights = softmax_of(scores);
        for (int64_t i = 0; i < std::ssize(keys) * width; ++i)
          mixed[own + i % width] += weights[i / width] * contents[i / width][shared + i % width];
      }
      out.push_back(affine(mixed, "self_attn.out_proj.", o_.out_bias.value_or(o_.bias)));
    }
    return out;
  }

  const Layer& layer_;
  const nn::TransformerBlockOptions& o_;
  TensorMap all_;
};

struct Block : nn::TransformerBlock {
  Block(const Layer& given, TensorOptions options) : TransformerBlock(kWidth, kHeads, given.options), layer(given) {
    for (const auto& [name, parameter] : parameters()) nn::init::normal_(parameter, 0, 0.5);
    to(options.device), to(options.dtype);
  }

  Tensor on(const Tensor& x, const Tensor& positions, const Pattern& pattern, nn::KVCache* cache = nullptr) const {
    if (layer.turned == 0) return (*this)(x, pattern, cache);
    const nn::Rotary rotary(positions + kFirstPosition, layer.turned, {.interleaved = layer.interleaved});
    return (*this)(x, pattern, rotary, cache);
  }
  Tensor on(const Tensor& x) const {
    return on(x, arange(x.size(-2), {DType::i64, x.device()}), patterns::causal(x.size(-2)));
  }

  const Layer& layer;
};

TEST_P(Transformer, FollowsTheFormulasOfRealModels) {
  for (const Layer& layer : layers()) {
    for (const DType dtype : {DType::f64, DType::f32}) {
      const Block block(layer, {dtype, device()});
      const Tensor x = randn({kTokens, kWidth}, {dtype, device()});
      Rows rows;
      for (int64_t token = 0; token < kTokens; ++token) rows.push_back(Array(x[token]).values);
      Row expected;
      for (const Row& row : Reference(layer, block)(rows)) expected.insert(expected.end(), row.begin(), row.end());
      EXPECT_CLOSE(block.on(x), expected) << layer.name;
    }
  }
}

TEST_P(Transformer, GradientsMatchDifferences) {
  for (const Layer& layer : layers()) {
    const Block block(layer, {DType::f64, device()});
    const Tensor x = randn({3, kWidth}, {DType::f64, device()}).requires_grad(true);
    EXPECT_TRUE(gradcheck([&](const Tensors& in) { return block.on(in[0]); }, {x})) << layer.name;
  }
}

TEST_P(Transformer, ALargeBatchIsFusedAndGivesWhatItsSamplesDo) {
  const int64_t copies = (device().is_cpu() ? 1 << 16 : 1 << 22) / (kTokens * kWidth) + 1;
  for (const Layer& layer : layers()) {
    SCOPED_TRACE(layer.name);
    const Block block(layer, {DType::f64, device()});
    const Tensor x = randn({1, kTokens, kWidth}, {DType::f64, device()}).requires_grad(true), seed = randn_like(x);
    const auto results = [&](int64_t batch) {
      block.zero_grad(), x.zero_grad();
      const Tensor out = mean(block.on(expand(x, {batch, -1, -1})), 0);
      const Tape tape(out);
      EXPECT_EQ(std::ranges::count(tape, "fuse", &TapeEntry::name) > 0, batch > 1 && layer.turned > 0);
      backward(sum(out * seed));
      Tensors found{flatten(out), flatten(x.grad())};
      for (const auto& [name, parameter] : block.parameters()) found.push_back(flatten(parameter.grad()));
      return cat(found);
    };
    EXPECT_CLOSE(results(copies), results(1));
  }
}

TEST_P(Transformer, DecodesWithEitherCacheAsItRunsWhole) {
  const NoGrad no_grad;
  constexpr int64_t kLength = 28, kPrompt = 18;
  const Pattern pattern = patterns::causal(kLength) & (patterns::window(kLength, 5) | patterns::global(kLength, {0}));
  for (const Layer& layer : layers()) {
    SCOPED_TRACE(layer.name);
    const Block block(layer, {DType::f64, device()});
    const Tensor x = randn({2, kLength, kWidth}, {DType::f64, device()}),
                 positions = arange(kLength, {DType::i64, device()});
    const Tensor whole = block.on(x, positions, pattern);
    nn::KVCache growing, fixed(kLength, device());
    CapturedStep step(device(), [&](const Tensor& fresh) {
      return block.on(fresh, fixed.positions(fresh.size(1)), pattern, &fixed);
    });
    for (int64_t begin = 0, end = kPrompt; end <= kLength; begin = end++) {
      const Tensor fresh = slice(x, 1, begin, end), expected = slice(whole, 1, begin, end);
      EXPECT_CLOSE(
          block.on(fresh, slice(positions, 0, begin, end), slice(slice(pattern, 0, begin, end), 1, 0, end), &growing),
          expected);
      EXPECT_CLOSE(step(fresh), expected) << end;
    }
  }
}

TEST_P(Transformer, AdaptersActAsChangesToTheWeights) {
  const nn::MultiheadAttentionOptions options{.kv_heads = 1, .head_width = 4, .qk_norm = QKNorm::each_head};
  nn::MultiheadAttention adapted(6, 2, options), changed(6, 2, options);
  adapted.to(device()), changed.to(device());
  const Tensor in = randn({16, 6}, device()), out = randn({6, 8}, device()), x = randn({2, 3, 6}, device());
  adapted.in_proj_adapter = [&](const Tensor& input) { return linear(input, in); };
  adapted.out_proj_adapter = [&](const Tensor& input) { return linear(input, out); };
  TensorMap weights = adapted.state_dict();
  weights["in_proj_weight"] = weights["in_proj_weight"] + in;
  weights["out_proj.weight"] = weights["out_proj.weight"] + out;
  changed.load(weights);
  const Pattern causal = patterns::causal(3);
  EXPECT_CLOSE(adapted(x, causal), changed(x, causal));
  EXPECT_CLOSE(adapted(x, x, causal), changed(x, causal));
  adapted.out_proj_adapter = [](const Tensor& input) { return sum(input); };
  EXPECT_REFUSED(adapted(x, causal), "the adapter returned shape []", "[2, 3, 6]");
}

TEST_P(Transformer, AGatedMLPIsTheSameWithItsProjectionsInOneMatrix) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    nn::MLP packed(8, 16, 8, {.activation = silu, .gated = true});
    nn::GatedMLP apart(8, 16, {.bias = true});
    const Tensors weights = split(packed.fc1.weight, 16), biases = split(packed.fc1.bias, 16);
    apart.load({{"gate_proj.weight", weights[0]},
                {"gate_proj.bias", biases[0]},
                {"up_proj.weight", weights[1]},
                {"up_proj.bias", biases[1]},
                {"down_proj.weight", packed.fc2.weight},
                {"down_proj.bias", packed.fc2.bias}});
    packed.to(device()), apart.to(device());
    const Tensor x = randn({3, 8}, {dtype, device()}).requires_grad(true);
    const auto results = [&](const Tensor& out, const Tensors& parameters) {
      const Tensor slope = grad(sum(out), {x}, {.create_graph = true})[0];
      Tensors found{flatten(out), flatten(slope)};
      for (const Tensor& loss : {sum(out), sum(slope)}) {
        for (const Tensor& gradient : grad(loss, parameters, {.retain_graph = true}))
          found.push_back(to(flatten(gradient), dtype));
      }
      return cat(found);
    };
    EXPECT_CLOSE(results(packed(x), {packed.fc1.weight, packed.fc1.bias, packed.fc2.weight}),
                 results(apart(x), {apart.gate_proj.weight, apart.up_proj.weight, apart.gate_proj.bias,
                                    apart.up_proj.bias, apart.down_proj.weight}));
  }
}

TEST(TransformerOptions, AreChecked) {
  EXPECT_REFUSED(nn::TransformerBlock(8, 2, {.head_width = -1}), "width of -1");
  EXPECT_REFUSED(nn::TransformerBlock(8, 2, {.hidden_features = -1}), "hidden_features");
  EXPECT_REFUSED(nn::TransformerBlock(8, 2, {.attention_dropout = 2}), "dropout");
  EXPECT_EQ(nn::TransformerBlock(8, 3, {.head_width = 4}).self_attn.out_proj.weight.shape(), Shape(8, 12));
}

TEST_P(Transformer, TakesEveryKindOfStructure) {
  nn::TransformerBlock block(16, 2);
  block.to(device());
  const Tensor x = randn({2, 24, 16}, device()).requires_grad(true), seed = randn_like(x);
  const Selection chosen = Selection::blocks(randint(0, 3, {24, 2}, {DType::i64, device()}), {.block_size = 8});
  const Pattern listed = to_pattern(chosen, 24, 24);
  for (const auto& [structure, same] : std::vector<std::pair<AttentionStructure, Pattern>>{
           {chosen, listed}, {BlockPattern(listed, 4), listed}, {EveryPair(), patterns::full(24, 24)}}) {
    const Tensor out = block(x, structure), expected = block(x, same);
    EXPECT_CLOSE(out, expected);
    EXPECT_CLOSE(grad(out, {x}, {.seed = seed})[0], grad(expected, {x}, {.seed = seed})[0]);
    EXPECT_CLOSE(block.self_attn(x, 2 * x, structure), block.self_attn(x, 2 * x, same));
    EXPECT_CLOSE(to_dense(attention_weights(x, x, structure)), to_dense(attention_weights(x, x, same)));
  }
  const NoGrad no_grad;
  nn::KVCache fixed(32, device());
  EXPECT_REFUSED(block(x, chosen, &fixed), "pattern of the whole text");
}

}  // namespace
}  // namespace lacuna::test
