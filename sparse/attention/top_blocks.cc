#include "lacuna/sparse/top_blocks.h"

#include <algorithm>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/select.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

int64_t checked_block_count(const Tensor& q, int64_t keys, int64_t count, const TopBlocksOptions& options) {
  require_float(q, "q");
  require(q.dim() >= 2, "q must be [..., M, D], not ", q.shape());
  require(keys >= 0 && keys <= INT32_MAX, "keys must be from 0 to ", INT32_MAX, ", not ", keys);
  require(options.block_size > 0, "block_size must be at least 1, not ", options.block_size);
  require(options.first >= 0 && options.last >= 0 && count >= int64_t{options.first} + options.last, "count is ", count,
          ", which must hold the first ", options.first, " and the last ", options.last,
          " blocks, and none may be negative");
  return ceil_div(keys, options.block_size);
}

/// For queries that may see the keys up to their `positions` [rows, 1], none of which is before `least`.
Tensor best_of(const Tensor& given, const Tensor& positions, int64_t least, int64_t count,
               const TopBlocksOptions& options) {
  const Tensor scores = is_exclusive(given) ? given : cloned(given);
  const int64_t blocks = scores.size(-1), size = options.block_size;
  fill(narrowed(scores, -1, 0, std::min<int64_t>(options.first, blocks)), kInfinity<double>);
  // Only the last few blocks differ from one query to the next.
  const int64_t alike = std::clamp<int64_t>(least / size - options.last, 0, blocks);
  const Tensor rest = narrowed(scores, -1, alike, blocks - alike);
  const Tensor ahead = arange(alike * size, blocks * size, size, positions.options()) - positions;
  copy(rest, where(ahead > 0, -kInfinity<double>,
                   where(ahead > -static_cast<double>(options.last * size), kInfinity<double>, rest)));
  const Tensor best = topk(scores, std::min(count, blocks)).indices;
  return where(best * options.block_size > positions, -1, best);
}

}  // namespace

Tensor top_blocks(const TensorArg& q, const BlockScorer& score, int64_t keys, int64_t count, TopBlocksOptions options) {
  const OpScope scope("top_blocks", q);
  const int64_t blocks = checked_block_count(q, keys, count, options), rows = q.size(-2);
  require(score != nullptr, "the scoring function is empty");
  const NoGrad unrecorded;
  const auto infinite_scores = allow_anomalies();
  // The CPU's scores stay in its cache, and a GPU's must outweigh the launches.
  const int64_t room = q.device().is_cpu() ? 1 << 19 : 1 << 26;
  const int64_t stretch = std::max<int64_t>(64, room / std::max<int64_t>(1, leading(q.shape(), 2).numel() * blocks));
  Tensor chosen;
  for (int64_t begin = 0; begin < rows || !chosen.defined(); begin += stretch) {
    const int64_t end = std::min(rows, begin + stretch), least = options.causal ? begin + keys - rows : keys - 1;
    const int64_t seen =
        options.causal ? ceil_div(std::max<int64_t>(end + keys - rows, 0), options.block_size) : blocks;
    const Tensor scores = score(begin, end, seen);
    require_float(scores, "the scores");
    require_same_device(q, "q", scores, "the scores");
    if (begin == 0 && scores.dim() >= 2)
      chosen = full(concatenated(leading(scores.shape(), 2), {rows, count}), -1, {DType::i64, q.device()});
    require(chosen.defined() && scores.shape() == concatenated(leading(chosen.shape(), 2), {end - begin, seen}),
            "the scores must be [..., ", end - begin, ", ", seen, "] with the same leading dimensions each time, not ",
            scores.shape());
    const Tensor positions = options.causal
                                 ? reshaped(arange(least, least + end - begin, 1, chosen.options()), {end - begin, 1})
                                 : full({1, 1}, static_cast<double>(least), chosen.options());
    const Tensor best = best_of(scores, positions, least, count, options);
    copy(narrowed(narrowed(chosen, -2, begin, end - begin), -1, 0, best.size(-1)), best);
  }
  return chosen;
}

Tensor top_blocks(const TensorArg& q, const Tensor& summaries, int64_t keys, int64_t count, TopBlocksOptions options) {
  const OpScope scope("top_blocks", q);
  const int64_t blocks = checked_block_count(q, keys, count, options), width = q.size(-1);
  require_alike(q, "q", summaries, "summaries");
  const Shape batch = leading(q.shape(), 2), own = leading(summaries.shape(), 2);
  require(summaries.dim() == q.dim() && leading(own, 1) == leading(batch, 1) && summaries.size(-2) == blocks &&
              summaries.size(-1) == width && (own == batch || (own[-1] > 0 && batch[-1] % own[-1] == 0)),
          "summaries must be [..., Hk, ", blocks, ", ", width, "], where Hk divides the heads of q ", q.shape(),
          ", not ", summaries.shape());
  const int64_t group = own == batch ? 1 : batch[-1] / own[-1];
  // Products rounded to 16 bits would often tie.
  const Tensor across = transposed(packed(summaries, compute_dtype(q.dtype())), -2, -1);
  const auto score = [&](int64_t begin, int64_t end, int64_t seen) {
    const Tensor some = packed(narrowed(q, -2, begin, end - begin), across.dtype());
    const Tensor products =
        matmul(reshaped(some, concatenated(own, {group * (end - begin), width})), narrowed(across, -1, 0, seen));
    return owning(reshaped(products, concatenated(batch, {end - begin, seen})));
  };
  return top_blocks(q, score, keys, count, options);
}

}  // namespace lacuna
