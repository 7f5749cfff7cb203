#include "lacuna/sparse/quadtree.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/image.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/quadtree/level.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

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
  const std::int64_t channels = v.size(3) * v.size(4);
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
    if (mixture.defined()) message = message * select(mixture, 0, static_cast<std::int64_t>(i));
    total = i == 0 ? message : doubled(total) + message;
  }
  return to(total, levels[0].q.dtype());
}

}  // namespace

std::vector<QuadTreeLevel> quadtree_pyramid(const TensorArg& q, const Tensor& k, const Tensor& v, int count) {
  const OpScope scope("quadtree_pyramid", q);
  check_level(q, k, v);
  require(count >= 1 && count <= 31, "there must be from 1 to 31 levels, not ", count);
  const std::int64_t multiple = std::int64_t{1} << (count - 1);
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
