#include "lacuna/sparse/quadtree.h"

#include <algorithm>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/image.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/quadtree/kernels.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// Applies an op on images to x [B, rows, columns, H, D].
template <class Op>
Tensor as_image(const Tensor& x, const Op& op) {
  const Tensor result = permute(op(permute(flatten(x, 3), {0, 3, 1, 2}), 2), {0, 2, 3, 1});
  return reshape(result, concatenated(leading(result.shape(), 1), {x.size(3), x.size(4)}));
}

/// x [B, rows, columns, ...] with each cell as 2 x 2 cells, and the mean of each 2 x 2.
Tensor doubled(const Tensor& x) { return as_image(x, upsample_nearest2d); }
Tensor halved(const Tensor& x) { return as_image(x, avg_pool2d); }

/// What a level's node saves; the first five are its inputs.
enum Saved { kQuery, kKey, kValue, kParentWeights, kBias, kParentTokens, kProbabilities, kSlots };
constexpr int kInputCount = kParentTokens;

Shape by_query(const Tensor& q, int64_t width) { return concatenated(leading(q.shape(), 1), width); }

/// Points into `saved`, whose tensors are contiguous.
QuadTreeProblem problem_of(const std::vector<Tensor>& saved, bool splits_weight) {
  const Tensor &q = saved[kQuery], &k = saved[kKey], &bias = saved[kBias];
  QuadTreeProblem p{};
  p.dtype = q.dtype();
  p.batch = q.size(0), p.heads = q.size(3), p.width = q.size(4), p.value_width = saved[kValue].size(4);
  p.query_grid = {q.size(1), q.size(2)}, p.key_grid = {k.size(1), k.size(2)};
  p.candidates = saved[kProbabilities].size(-1), p.kept = saved[kSlots].size(-1);
  p.splits_weight = splits_weight;
  p.scale = default_scale(q);
  p.q = q.data_ptr(), p.k = k.data_ptr(), p.v = saved[kValue].data_ptr();
  p.parent_tokens = elements<int64_t>(saved[kParentTokens]), p.parent_weights = elements<void>(saved[kParentWeights]);
  if (bias.defined()) p.bias = bias.data_ptr(), p.bias_grid = {bias.size(1), bias.size(2)};
  p.probabilities = saved[kProbabilities].data_ptr(), p.slots = elements<int64_t>(saved[kSlots]);
  return p;
}

std::vector<Tensor> all_packed(std::vector<Tensor> tensors) {
  for (Tensor& x : tensors) x = packed(x);
  return tensors;
}

Gradients kernel_gradients(const RuleContext& c, bool splits_weight) {
  const std::vector<Tensor> saved = all_packed(c.saved), grads = all_packed(c.grads);
  const Tensor &q = saved[kQuery], score_grads = empty_like(saved[kProbabilities]);
  QuadTreeProblem p = problem_of(saved, splits_weight);
  Gradients found{zeros_like(q), zeros_like(saved[kKey]), zeros_like(saved[kValue]), {}, {}};
  if (saved[kParentWeights].defined()) found[kParentWeights] = zeros(by_query(q, p.candidates / 4), q.options());
  if (c.needs(kBias)) found[kBias] = zeros(concatenated(p.batch, saved[kBias].shape()), q.options());
  p.message_grad = grads[0].data_ptr(), p.weights_grad = grads[1].data_ptr(), p.score_grads = score_grads.data_ptr();
  p.q_grad = found[kQuery].data_ptr(), p.k_grad = found[kKey].data_ptr(), p.v_grad = found[kValue].data_ptr();
  p.parent_weights_grad = elements<void>(found[kParentWeights]), p.bias_grad = elements<void>(found[kBias]);
  if (score_grads.numel() > 0) kernels<QuadTreeKernels>(q.device()).backward(p);
  if (found[kParentWeights].defined()) found[kParentWeights] = 4 * halved(found[kParentWeights]);
  if (found[kBias].defined()) found[kBias] = sum(found[kBias], 0);
  return found;
}

/// The position bias of each query's candidates.
Tensor listed_bias(const Tensor& bias, const Tensor& tokens, const Shape& keys) {
  const TensorOptions options = tokens.options();
  const auto along = [&](int dim) {
    const Shape line = dim == 1 ? Shape(-1, 1) : Shape(1, -1);
    const Tensor of_key = flatten(expand(reshape(arange(keys[dim], options), line), {keys[1], keys[2]}));
    const Tensor offsets = reshape(index_select(of_key, 0, flatten(tokens)), tokens.shape()) -
                           reshape(arange(tokens.size(dim), options), concatenated(line, {1, 1}));
    const int64_t reach = bias.size(dim) / 2;
    return clamp(offsets + static_cast<double>(reach), 0, static_cast<double>(2 * reach));
  };
  const Tensor tables = reshape(arange(0, bias.numel(), bias.size(1) * bias.size(2), options), {-1, 1});
  return reshape(
      index_select(flatten(bias), 0, flatten(tables + along(1) * static_cast<double>(bias.size(2)) + along(2))),
      tokens.shape());
}

/// The message and the kept weights in simple ops, flattened and joined. Second derivatives go this way.
Tensor level_definition(const std::vector<Tensor>& in, const std::vector<Tensor>& saved, bool splits_weight) {
  const Shape shape = saved[kProbabilities].shape(), fours = concatenated(leading(shape, 1), {shape[-1] / 4, 4});
  const Tensor &q = in[kQuery], &slots = saved[kSlots];
  const int64_t columns = in[kKey].size(2);
  const Tensor tokens = saved[kParentTokens].defined()
                            ? reshape(unsqueeze(doubled(saved[kParentTokens]), -1) +
                                          tensor<int64_t>({0, 1, columns, columns + 1}, q.device()),
                                      shape)
                            : expand(arange(shape[-1], slots.options()), shape);
  const auto as_lists = [](const Tensor& x) { return unsqueeze(flatten(x, 1, 2), 2); };
  const Tensor index = transpose(as_lists(tokens), -2, -1);
  Tensor scores = reshape(transpose(quadtree_scores(as_lists(q), flatten(in[kKey], 1, 2), index), -2, -1), shape) *
                  default_scale(q);
  if (in[kBias].defined()) scores = scores + listed_bias(in[kBias], tokens, in[kKey].shape());
  const Tensor weights =
      in[kParentWeights].defined()
          ? reshape(softmax(reshape(scores, fours)) * unsqueeze(doubled(in[kParentWeights]), -1), shape)
          : softmax(scores);
  const Tensor passed_on = scatter_add(zeros(shape, slots.options()), -1, slots, ones_like(slots)) > 0;
  const Tensor used = splits_weight ? where(passed_on, 0, weights) : weights;
  return cat({flatten(quadtree_aggregate(transpose(as_lists(used), -2, -1), flatten(in[kValue], 1, 2), index)),
              flatten(gather(weights, -1, slots))});
}

/// What a level hands to the next. Each is [B, rows, columns, H, ...] on its grid of queries.
struct LevelResult {
  Tensor message;
  Tensor weights;  ///< Of the keys that each query kept, best first.
  Tensor tokens;   ///< Their first children's numbers.
};

/// One fused node, with checked arguments in a compute dtype. `parent` is undefined at the coarsest level.
LevelResult attend_level(const QuadTreeLevel& level, const LevelResult& parent, const Tensor& bias, int64_t topk,
                         bool splits_weight) {
  const Tensor& q = level.q;
  const int64_t candidates = parent.tokens.defined() ? 4 * parent.tokens.size(-1) : level.k.size(1) * level.k.size(2);
  const Tensor message = zeros(by_query(q, level.v.size(4)), q.options()),
               weights = empty(by_query(q, std::min(topk, candidates)), q.options());
  const Tensor tokens = empty(weights.shape(), {DType::i64, q.device()});
  const std::vector<Tensor> saved{q,
                                  level.k,
                                  level.v,
                                  only_if(splits_weight, parent.weights),
                                  bias,
                                  parent.tokens,
                                  empty(by_query(q, candidates), q.options()),
                                  empty_like(tokens)};
  const std::vector<Tensor> ready = all_packed(saved);
  QuadTreeProblem p = problem_of(ready, splits_weight);
  p.message = message.data_ptr(), p.weights = weights.data_ptr(), p.tokens = elements<int64_t>(tokens);
  if (saved[kProbabilities].numel() > 0) kernels<QuadTreeKernels>(q.device()).forward(p);

  const std::vector<Tensor> outs =
      record("quadtree_level", {message, weights}, std::vector(saved.begin(), saved.begin() + kInputCount), saved,
             [splits_weight](const RuleContext& c) {
               if (!is_grad_enabled()) return kernel_gradients(c, splits_weight);
               RuleContext joined = c;
               joined.grad = cat({flatten(c.grads[0]), flatten(c.grads[1])});
               return differentiate_definition(
                   joined, kInputCount, [&](const auto& in) { return level_definition(in, c.saved, splits_weight); });
             });
  return {outs[0], outs[1], tokens};
}

void check_level(const Tensor& q, const Tensor& k, const Tensor& v) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  require(q.dim() == 5 && k.dim() == 5 && k.shape() == Shape(q.size(0), k.size(1), k.size(2), q.size(3), q.size(4)) &&
              leading(v.shape(), 1) == leading(k.shape(), 1),
          "q, k and v must be [B, rows, columns, H, D], but they are ", q.shape(), ", ", k.shape(), " and ", v.shape());
}

void check_levels(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk) {
  require(!levels.empty() && topk.size() + 1 == levels.size(),
          "topk needs one entry fewer than the levels, but there are ", topk.size(), " and ", levels.size());
  for (const int k : topk) require(k > 0, "topk must be positive, not ", k);
  for (std::size_t i = 0; i < levels.size(); ++i) {
    check_level(levels[i].q, levels[i].k, levels[i].v);
    if (i == 0) continue;
    for (const auto part : {&QuadTreeLevel::q, &QuadTreeLevel::k, &QuadTreeLevel::v}) {
      const Tensor &coarse = levels[i - 1].*part, &fine = levels[i].*part;
      require_alike(coarse, "one level", fine, "the next");
      require(
          fine.shape() == Shape(coarse.size(0), 2 * coarse.size(1), 2 * coarse.size(2), coarse.size(3), coarse.size(4)),
          "level ", i, " has shape ", fine.shape(), ", whose grid is not twice that of ", coarse.shape(),
          "; levels go coarsest first");
    }
  }
}

void check_options(const std::vector<QuadTreeLevel>& levels, const QuadTreeOptions& options) {
  const Tensor &q = levels[0].q, &v = levels[0].v;
  for (const auto* list : {&options.position_filters, &options.position_filter_biases, &options.position_biases}) {
    require(list->empty() || list->size() == levels.size(), "a list of position terms has ", list->size(),
            " tensors for ", levels.size(), " levels");
    for (const Tensor& term : *list) require_defined(term, "a position term");
  }
  require(options.position_filter_biases.size() <= options.position_filters.size(),
          "position_filter_biases needs position_filters");
  const int64_t channels = v.size(3) * v.size(4);
  for (const Tensor& filter : options.position_filters) {
    require_parameter_for(q, filter, "a position filter", {channels, 3, 3});
    require(leading(q.shape(), 1) == leading(v.shape(), 1), "a position filter needs one grid, but q is ", q.shape(),
            " and v is ", v.shape());
  }
  for (const Tensor& bias : options.position_filter_biases)
    require_parameter_for(q, bias, "a position filter's bias", {channels});
  for (const Tensor& bias : options.position_biases) {
    require_parameter_for(q, bias, "a position bias", bias.shape());
    require(bias.dim() == 3 && bias.size(0) == q.size(3) && bias.size(1) % 2 == 1 && bias.size(2) % 2 == 1,
            "a position bias must be [", q.size(3), ", odd, odd], not ", bias.shape());
  }
}

Tensor item_of(const std::vector<Tensor>& list, std::size_t level) {
  return list.empty() ? Tensor() : widened(list[level]);
}

Tensor filtered(const Tensor& v, const Tensor& filter, const Tensor& bias) {
  const Tensor image = conv2d(permute(flatten(v, 3), {0, 3, 1, 2}), unsqueeze(filter, 1), bias,
                              {.padding = 1, .groups = filter.size(0)});
  return reshape(permute(image, {0, 2, 3, 1}), v.shape());
}

/// Variant A has no mixture.
Tensor attend(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk, const Tensor& mixture,
              const QuadTreeOptions& options) {
  LevelResult result;
  Tensor total;
  for (std::size_t i = 0; i < levels.size(); ++i) {
    const QuadTreeLevel level{widened(levels[i].q), widened(levels[i].k), widened(levels[i].v)};
    result = attend_level(level, result, item_of(options.position_biases, i), i < topk.size() ? topk[i] : 0,
                          !mixture.defined());
    Tensor message = result.message;
    if (!options.position_filters.empty() && message.numel() > 0) {
      message =
          message + filtered(level.v, item_of(options.position_filters, i), item_of(options.position_filter_biases, i));
    }
    if (mixture.defined()) message = message * select(mixture, 0, static_cast<int64_t>(i));
    total = i == 0 ? message : doubled(total) + message;
  }
  return to(total, levels[0].q.dtype());
}

}  // namespace

std::vector<QuadTreeLevel> quadtree_pyramid(const TensorArg& q, const Tensor& k, const Tensor& v, int count) {
  const OpScope scope("quadtree_pyramid", q);
  check_level(q, k, v);
  require(count >= 1 && count <= 31, "there must be from 1 to 31 levels, not ", count);
  const int64_t multiple = int64_t{1} << (count - 1);
  for (const Tensor& x : {Tensor(q), k}) {
    require(x.size(1) % multiple == 0 && x.size(2) % multiple == 0, count, " levels need a grid that is a multiple of ",
            multiple, ", not ", x.size(1), " x ", x.size(2));
  }
  std::vector<QuadTreeLevel> levels(count, {q, k, v});
  for (int i = count - 2; i >= 0; --i)
    levels[i] = {halved(levels[i + 1].q), halved(levels[i + 1].k), halved(levels[i + 1].v)};
  return levels;
}

Tensor quadtree_attention_a(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk,
                            SourceLocation location) {
  const OpScope scope("quadtree_attention_a", location);
  check_levels(levels, topk);
  return attend(levels, topk, {}, {});
}

Tensor quadtree_attention_b(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk,
                            const Tensor& level_logits, const QuadTreeOptions& options, SourceLocation location) {
  const OpScope scope("quadtree_attention_b", location);
  check_levels(levels, topk);
  require_defined(level_logits, "level_logits");
  require_parameter_for(levels[0].q, level_logits, "level_logits", {levels.size()});
  check_options(levels, options);
  return attend(levels, topk, softmax(widened(level_logits)), options);
}

}  // namespace lacuna
