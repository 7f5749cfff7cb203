#include "lacuna/nn/transformer.h"

#include <cmath>

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/prepare_heads.h"
#include "lacuna/nn/detail/weights.h"
#include "lacuna/nn/init.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::nn {

using namespace detail;

namespace {

int64_t or_else(int64_t option, int64_t usual) { return option == 0 ? usual : option; }

/// The width of q, k and v together.
int64_t projected_width(int64_t width, int64_t heads, const MultiheadAttentionOptions& options) {
  const OpScope scope("MultiheadAttention");
  require(width > 0 && width <= INT32_MAX && heads > 0 && (options.head_width != 0 || width % heads == 0), "width ",
          width, " does not divide into ", heads, " heads");
  require(options.head_width >= 0 && options.head_width <= INT32_MAX / heads, heads, " heads cannot have a width of ",
          options.head_width);
  const int64_t kv_heads = or_else(options.kv_heads, heads);
  require(kv_heads > 0 && heads % kv_heads == 0, "kv_heads is ", kv_heads, ", which does not divide the ", heads,
          " heads");
  require_probability(options.dropout, "dropout");
  return (heads + 2 * kv_heads) * or_else(options.head_width, width / heads);
}

/// Glorot's uniform.
Tensor initial_projection(int64_t rows, int64_t columns) {
  return uniform_within({rows, columns}, std::sqrt(6 / static_cast<double>(rows + columns)));
}

void require_tokens(const Tensor& x, const char* name, int64_t width) {
  require_float(x, name);
  require(x.dim() >= 2 && x.size(-1) == width, name, " must be [..., tokens, ", width, "], not ", x.shape());
}

/// Between [..., tokens, heads, width] and attention's [..., heads, tokens, width].
Tensor swapped(const Tensor& x) { return transpose(x, -3, -2); }

/// `projected` is the part of a projection of x that begins at that column.
Tensor adapted(const Tensor& projected, const std::function<Tensor(const Tensor&)>& adapter, const Tensor& x,
               int64_t whole_width, int64_t begin = 0) {
  if (adapter == nullptr) return projected;
  const Tensor correction = adapter(x);
  Shape whole = x.shape();
  whole[-1] = whole_width;
  require(correction.shape() == whole, "the adapter returned shape ", correction.shape(), ", not ", whole);
  return projected +
         (projected.shape() == whole ? correction : slice(correction, -1, begin, begin + projected.size(-1)));
}

bool is_fixed(const KVCache* cache) { return cache != nullptr && cache->capacity() > 0; }

bool sets_nothing(const AttentionOptions& o) {
  return !o.scale && !o.bias.defined() && !o.entry_bias.defined() && o.kernel == AttentionKernel::automatic &&
         !o.mask.defined() && o.softcap == 0 && !o.alibi_slopes.defined() && !o.relative_bias.defined() &&
         !o.sinks.defined() && !o.query_offset && !o.score && !o.product;
}

int64_t hidden_features(int64_t width, const TransformerBlockOptions& options) {
  require(width <= INT32_MAX && options.hidden_features >= 0 && options.hidden_features <= INT32_MAX,
          "TransformerBlock: hidden_features cannot be ", options.hidden_features);
  return or_else(options.hidden_features, 4 * width);
}

}  // namespace

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, MultiheadAttentionOptions options)
    : in_proj_weight(
          add_parameter("in_proj_weight", initial_projection(projected_width(width, heads, options), width))),
      in_proj_bias(add_parameter("in_proj_bias", options.bias ? zeros({in_proj_weight.size(0)}) : Tensor())),
      out_proj(heads * or_else(options.head_width, width / heads), width,
               {.bias = options.out_bias.value_or(options.bias)}),
      heads_(heads),
      kv_heads_(or_else(options.kv_heads, heads)),
      head_width_(out_proj.weight.size(1) / heads),
      dropout_(options.dropout) {
  add_module("out_proj", out_proj);
  if (out_proj.bias.defined()) init::constant_(out_proj.bias, 0);
  if (options.qk_norm == QKNorm::none) return;
  const bool spans_heads = options.qk_norm == QKNorm::all_heads;
  add_module("q_norm", q_norm.emplace((spans_heads ? heads_ : 1) * head_width_, RMSNormOptions{options.eps}));
  add_module("k_norm", k_norm.emplace((spans_heads ? kv_heads_ : 1) * head_width_, RMSNormOptions{options.eps}));
}

Tensor MultiheadAttention::split_heads(const Tensor& x) const {
  Shape shape = x.shape();
  shape[-1] /= head_width_;
  shape.push_back(head_width_);
  return reshape(x, shape);
}

/// Queries or keys [..., tokens, heads, width], as attention takes them.
Tensor MultiheadAttention::prepared(const Tensor& heads, const std::optional<RMSNorm>& norm,
                                    const Rotary* rotary) const {
  Tensor x = heads;
  if (norm) x = norm->weight.numel() == head_width_ ? (*norm)(x) : split_heads((*norm)(flatten(x, -2)));
  return rotary != nullptr ? (*rotary)(swapped(x)) : swapped(x);
}

/// The queries, keys and values of one projection, as attention takes them.
std::vector<Tensor> MultiheadAttention::prepared_parts(const Tensor& heads, const Rotary* rotary) const {
  HeadPreparation one_kernel{heads_, kv_heads_};
  if (q_norm) one_kernel.weights[0] = q_norm->weight, one_kernel.eps[0] = q_norm->eps_;
  if (k_norm) one_kernel.weights[1] = k_norm->weight, one_kernel.eps[1] = k_norm->eps_;
  if (rotary != nullptr) one_kernel.cosines = rotary->f32_.cosines, one_kernel.sines = rotary->f32_.sines;
  const bool is_plain = rotary == nullptr && !q_norm;
  if (!is_plain && (rotary == nullptr || !rotary->is_first_.defined()) && one_kernel.suits(heads)) {
    const std::vector<Tensor> parts = one_kernel.prepare(heads);
    return {swapped(parts[0]), swapped(parts[1]), swapped(parts[2])};
  }
  // Norms take long to trace, and on the CPU their own kernels are faster. A fused one rounds otherwise, so a capture
  // does not count here: it must give the results of a plain call.
  constexpr int64_t kLeastToFuse = 1 << 22;
  const bool fuses = !is_plain && heads.device().is_cuda() && heads.numel() >= kLeastToFuse;
  // One backward kernel joins the three gradients. It would be slower if it also had to compute them.
  const std::vector<Tensor> parts =
      fuse_if(fuses, [&] { return split_with_sizes(heads, {heads_, kv_heads_, kv_heads_}, -2); });
  return fuse_if(fuses, [&] {
    return std::vector{prepared(parts[0], q_norm, rotary), prepared(parts[1], k_norm, rotary), swapped(parts[2])};
  });
}

AttentionOptions MultiheadAttention::with_dropout(AttentionOptions options) const {
  require(options.dropout == 0, "give the dropout to the module's constructor, so that eval() can turn it off");
  options.dropout = is_training() ? dropout_ : 0;
  return options;
}

Tensor MultiheadAttention::attend(const Tensor& x, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const AttentionStructure& structure, const AttentionOptions& options) const {
  if (!custom_attention) return attention(q, k, v, structure, options);
  require(sets_nothing(options) && dropout_ == 0,
          "custom_attention would not see the call's options or the dropout of ",
          "the attention weights; leave them out, and put padding into the structure");
  Tensor mixed = custom_attention(x, q, k, v, structure);
  require_alike(q, "q", mixed, "the result of custom_attention");
  require(mixed.shape() == q.shape(), "custom_attention returned shape ", mixed.shape(), ", not ", q.shape());
  return mixed;
}

Tensor MultiheadAttention::project_out(const Tensor& mixed, const Tensor& residual) const {
  const Tensor joined = flatten(swapped(mixed), -2);
  return adapted(linear_plus(residual, joined, out_proj.weight, out_proj.bias), out_proj_adapter, joined,
                 out_proj.weight.size(0));
}

Tensor MultiheadAttention::attend_to_itself(const TensorArg& x, const AttentionStructure& structure,
                                            const Rotary* rotary, const AttentionOptions& given, KVCache* cache,
                                            const Tensor& residual) const {
  const OpScope scope("MultiheadAttention", x);
  require_tokens(x, "x", in_proj_weight.size(1));
  AttentionOptions options = with_dropout(given);
  const Tensor heads =
      split_heads(adapted(linear(x, in_proj_weight, in_proj_bias), in_proj_adapter, x, in_proj_weight.size(0)));
  const bool is_plain = rotary == nullptr && !q_norm;
  const std::vector<Tensor> parts = prepared_parts(heads, rotary);
  const Tensor &q = parts[0], &k = parts[1], &v = parts[2];
  if (cache == nullptr) return project_out(attend(x, q, k, v, structure, options), residual);

  require(!custom_attention || !is_fixed(cache),
          "custom_attention needs a cache that grows, not one of fixed capacity");
  const CacheUpdate update(cache);
  const std::vector<Tensor> weights{in_proj_weight, in_proj_bias, k_norm ? k_norm->weight : Tensor()};
  if (is_fixed(cache)) return project_out(update.attend(q, k, v, structure, options, weights), residual);
  const Tensor fresh = is_plain ? swapped(slice(heads, -2, heads_, heads.size(-2))) : cat({k, v}, -3);
  const std::vector<Tensor> kv = split(update.tokens(fresh, weights), kv_heads_, -3);
  if (options.score || options.product) options.query_offset = given.query_offset.value_or(kv[0].size(-2) - q.size(-2));
  return project_out(attend(x, q, kv[0], kv[1], structure, options), residual);
}

Tensor MultiheadAttention::operator()(const TensorArg& x, const Tensor& context, const AttentionStructure& structure,
                                      const AttentionOptions& options) const {
  const OpScope scope("MultiheadAttention", x);
  require_tokens(x, "x", in_proj_weight.size(1));
  require_tokens(context, "context", in_proj_weight.size(1));
  const std::vector<int64_t> sizes{heads_ * head_width_, 2 * kv_heads_ * head_width_};
  const std::vector<Tensor> weights = split_with_sizes(in_proj_weight, sizes);
  const std::vector<Tensor> biases =
      in_proj_bias.defined() ? split_with_sizes(in_proj_bias, sizes) : std::vector<Tensor>(2);
  const auto heads_of = [&](const Tensor& tokens, int part) {
    return split_heads(adapted(linear(tokens, weights[part], biases[part]), in_proj_adapter, tokens,
                               in_proj_weight.size(0), part * sizes[0]));
  };
  const std::vector<Tensor> kv = split(heads_of(context, 1), kv_heads_, -2);
  const Tensor q = prepared(heads_of(x, 0), q_norm, nullptr), k = prepared(kv[0], k_norm, nullptr);
  return project_out(attend(x, q, k, swapped(kv[1]), structure, with_dropout(options)));
}

TransformerBlock::TransformerBlock(int64_t width, int64_t heads, const TransformerBlockOptions& options)
    : norm1(width, options.norm, options.eps, options.bias && options.norm == NormKind::layer),
      self_attn(width, heads,
                {.bias = options.qkv_bias.value_or(options.bias),
                 .dropout = options.attention_dropout.value_or(options.dropout),
                 .kv_heads = options.kv_heads,
                 .head_width = options.head_width,
                 .out_bias = options.out_bias.value_or(options.bias),
                 .qk_norm = options.qk_norm,
                 .eps = options.eps}),
      norm2(width, options.norm, options.eps, norm1.bias.defined()),
      mlp(width, hidden_features(width, options), width, {options.bias, options.activation, options.gated}),
      dropout_(options.dropout),
      drops_(options.dropout > 0),
      place_(options.norm_place) {
  add_module("norm1", norm1);
  add_module("self_attn", self_attn);
  add_module("norm2", norm2);
  add_module("mlp", mlp);
  add_module("dropout", dropout_);
  if (place_ != NormPlace::around_branch) return;
  add_module("post_norm1", post_norm1.emplace(width, options.norm, options.eps, norm1.bias.defined()));
  add_module("post_norm2", post_norm2.emplace(width, options.norm, options.eps, norm1.bias.defined()));
}

Tensor TransformerBlock::through(const std::function<Tensor(const Tensor&, const Tensor&)>& branch, const Tensor& x,
                                 const Norm& norm, const std::optional<Norm>& post_norm) const {
  const bool norms_first = place_ == NormPlace::before_branch || place_ == NormPlace::around_branch;
  // The branch's last product adds x, unless something comes between the two.
  const bool adds = place_ != NormPlace::after_branch && !post_norm && !(drops_ && dropout_.is_training());
  Tensor out = branch(norms_first ? norm(x) : x, adds ? x : Tensor());
  if (place_ == NormPlace::after_branch) out = norm(out);
  if (post_norm) out = (*post_norm)(out);
  if (!adds) out = x + dropout_(out);
  return place_ == NormPlace::after_sum ? norm(out) : out;
}

Tensor TransformerBlock::run(const TensorArg& x, const AttentionStructure& structure, const Rotary* rotary,
                             const AttentionOptions& options, KVCache* cache) const {
  const OpScope scope("TransformerBlock", x);
  require_tokens(x, "x", norm1.weight.numel());
  const CacheUpdate undone_if_the_mlp_throws(cache);
  const auto attend = [&](const Tensor& input, const Tensor& residual) {
    return self_attn.attend_to_itself(input, structure, rotary, options, cache, residual);
  };
  const auto transform = [&](const Tensor& input, const Tensor& residual) { return mlp.added_to(residual, input); };
  return through(transform, through(attend, x, norm1, post_norm1), norm2, post_norm2);
}

}  // namespace lacuna::nn
