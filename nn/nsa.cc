#include "lacuna/nn/nsa.h"

#include <cmath>

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/top_blocks.h"

namespace lacuna::nn {

using namespace detail;

namespace {

Tensor averaging_weight(int64_t head_width, const NSAOptions& options) {
  const OpScope scope("NSA");
  require(options.stride > 0 && options.length > 0 && options.block_size > 0 && options.length % options.stride == 0 &&
              options.block_size % options.stride == 0,
          "length ", options.length, " and block_size ", options.block_size, " must be positive multiples of stride ",
          options.stride);
  require(options.blocks >= 3 && options.window > 0, "blocks must be at least 3 and window at least 1, but they are ",
          options.blocks, " and ", options.window);
  return cat(std::vector(options.length, eye(head_width)), 1) / options.length;
}

Spans spans_of(const NSAOptions& options) { return {options.length, options.stride}; }

}  // namespace

NSA::NSA(int64_t width, int64_t heads, int64_t head_width, NSAOptions options)
    : compress_keys(averaging_weight(head_width, options)),
      compress_values(averaging_weight(head_width, options)),
      gates(width, 3 * heads),
      options_(options) {
  add_module("compress_keys", compress_keys);
  add_module("compress_values", compress_values);
  add_module("gates", gates);
}

Tensor NSA::compress(const Linear& map, const Tensor& tokens, int64_t first) const {
  const int64_t count = spans_of(options_).count_in(tokens.size(-2)) - first, stride = options_.stride;
  const Shape in_strides = concatenated(leading(tokens.shape(), 2), {count, stride * tokens.size(-1)});
  std::vector<Tensor> shifted;
  for (int64_t begin = first * stride; begin < first * stride + options_.length; begin += stride)
    shifted.push_back(reshape(slice(tokens, -2, begin, begin + count * stride), in_strides));
  return map(cat(shifted, -1));
}

Selection NSA::choose(const Tensor& q, const Tensor& compressed_keys, int64_t keys) const {
  const int64_t offset = keys - q.size(-2), per_block = options_.block_size / options_.stride;
  const int64_t group = q.size(-3) / compressed_keys.size(-3);
  const Shape key_heads = leading(compressed_keys.shape(), 2);
  const TensorOptions whole(DType::i64, q.device());
  const auto score = [&](int64_t begin, int64_t end, int64_t blocks) {
    const int64_t rows = end - begin, seen = spans_of(options_).count_in(offset + end);
    const Tensor some =
        reshape(slice(q, -2, begin, end) / std::sqrt(q.size(-1)), concatenated(key_heads, {group * rows, q.size(-1)}));
    const Tensor products = matmul(some, transpose(slice(compressed_keys, -2, 0, seen), -2, -1));
    const Tensor is_finished = arange(seen, whole) * options_.stride + options_.length - 1 <=
                               unsqueeze(arange(offset + begin, offset + end, 1, whole), -1);
    const Tensor weights =
        widened(sum(softmax(where(is_finished, reshape(products, concatenated(key_heads, {group, rows, seen})),
                                  -kInfinity<double>)),
                    -3));
    // Each stride of tokens gets the weights of the compressed keys that cover it.
    Tensor covered = pad(weights, {0, blocks * per_block - seen});
    for (int64_t shift = 1; seen > 0 && shift < options_.length / options_.stride; ++shift)
      covered = covered + pad(weights, {shift, blocks * per_block - seen - shift});
    return sum(reshape(covered, concatenated(key_heads, {rows, blocks, per_block})), -1);
  };
  return top_blocks(q, score, keys, options_.blocks,
                    {.block_size = options_.block_size, .causal = true, .first = 1, .last = 2});
}

Selection NSA::select(const TensorArg& q, const Tensor& k) const {
  const OpScope scope("NSA", q);
  require_last_tokens(q, k);
  return choose(q, compress(compress_keys, k, 0), k.size(-2));
}

Tensor NSA::operator()(const TensorArg& x, const Tensor& q, const Tensor& k, const Tensor& v, KVCache* cache) const {
  const OpScope scope("NSA", x);
  require_last_tokens(q, k);
  require_alike(q, "q", x, "x");
  require_alike(q, "q", v, "v");
  require(v.shape() == k.shape() && k.size(-1) == compress_keys.weight.size(0) &&
              3 * q.size(-3) == gates.weight.size(0) &&
              x.shape() == concatenated(leading(q.shape(), 3), {q.size(-2), gates.weight.size(1)}),
          "x ", x.shape(), ", q ", q.shape(), ", k ", k.shape(), " and v ", v.shape(), " do not suit a width of ",
          gates.weight.size(1), " and ", gates.weight.size(0) / 3, " heads of ", compress_keys.weight.size(0));
  const int64_t keys = k.size(-2);
  const CacheUpdate update(cache);
  const Tensor both = update.summaries(
      {k, v}, {compress_keys.weight, compress_values.weight}, spans_of(options_),
      [&](int64_t first) { return stack({compress(compress_keys, k, first), compress(compress_values, v, first)}); });
  const Tensor coarse_keys = lacuna::select(both, 0, 0), coarse_values = lacuna::select(both, 0, 1);

  const Tensor ends = arange(keys - q.size(-2) + 1, keys + 1, 1, {DType::i64, q.device()});
  const Tensor finished = to(to(ends - options_.length + options_.stride, DType::f64) / options_.stride, DType::i64);
  const Tensor coarse = attention(q, coarse_keys, coarse_values, Selection::ranges(zeros_like(ends), finished));
  const Tensor selected = attention(q, k, v, choose(q, coarse_keys, keys));
  const Tensor near = attention(q, k, v, Selection::ranges(ends - options_.window, ends));

  const Shape by_head = concatenated(leading(x.shape(), 1), {q.size(-3), 3});
  const std::vector<Tensor> gate = split(transpose(reshape(sigmoid(gates(x)), by_head), -3, -2), 1, -1);
  return gate[0] * coarse + gate[1] * selected + gate[2] * near;
}

}  // namespace lacuna::nn
