#include "lacuna/sparse/top_blocks.h"

#include <algorithm>

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/pattern/selection_impl.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// How many of the last blocks are taken without a score.
int64_t last_taken(const TopBlocksOptions& options) {
  return std::max(options.last, options.causal && options.block_size > 1 ? 1 : 0);
}

int64_t checked_block_count(const Tensor& q, int64_t keys, int64_t count, const TopBlocksOptions& options) {
  require_float(q, "q");
  require(q.dim() >= 2, "q must be [..., M, D], not ", q.shape());
  require(keys >= 0 && keys <= INT32_MAX, "keys must be from 0 to ", INT32_MAX, ", not ", keys);
  require(options.block_size > 0, "block_size must be at least 1, not ", options.block_size);
  require(options.first >= 0 && options.last >= 0 && count >= options.first + last_taken(options), "count is ", count,
          ", which must hold the first ", options.first, " and the last ",
          options.last < 0 ? options.last : last_taken(options), " blocks, and none may be negative");
  return ceil_div(keys, options.block_size);
}

/// How many blocks each query may take: [rows, 1], or [1, 1] if all may take every one.
Tensor blocks_in_reach(int64_t rows, int64_t keys, const TopBlocksOptions& options, Device device) {
  const TensorOptions whole(DType::i64, device);
  const int64_t size = options.block_size, first = keys - rows + size;
  if (!options.causal || rows == 1) return full({1, 1}, static_cast<double>(ceil_div(keys, size)), whole);
  const Tensor rounded_up = reshaped(arange(first, first + rows, 1, whole), {rows, 1});
  return size == 1 ? rounded_up : floor_divide(rounded_up, options.block_size);
}

/// The best of each row's blocks from `first` up to its end in `ends`, none of which is before `least_end`.
Tensor best_of(const Tensor& given, int64_t count, int64_t first, const Tensor& ends, int64_t least_end) {
  const Tensor scores = is_exclusive(given) ? given : cloned(given);
  const int64_t blocks = scores.size(-1);
  fill(narrowed(scores, -1, 0, std::min(first, blocks)), -kInfinity<double>);
  const Tensor rest = narrowed(scores, -1, least_end, blocks - least_end);
  copy(rest, where(arange(least_end, blocks, 1, ends.options()) < ends, rest, -kInfinity<double>));
  const TopK best = topk(scores, std::min(count, blocks));
  return where(eq(best.values, -kInfinity<double>), -1, best.indices);
}

}  // namespace

Selection top_blocks(const TensorArg& q, const BlockScorer& score, int64_t keys, int64_t count,
                     TopBlocksOptions options) {
  const OpScope scope("top_blocks", q);
  const int64_t blocks = checked_block_count(q, keys, count, options), rows = q.size(-2);
  require(score != nullptr, "the scoring function is empty");
  const NoGrad unrecorded;
  const auto infinite_scores = allow_anomalies();
  const int64_t first = options.first, last = last_taken(options);
  const Tensor reach = blocks_in_reach(rows, keys, options, q.device()), ends = reach - static_cast<double>(last);
  const auto reach_of = [&](int64_t query) {
    return options.causal ? ceil_div(std::max<int64_t>(query + 1 + keys - rows, 0), options.block_size) : blocks;
  };
  // The CPU's scores stay in its cache, and a GPU's must outweigh the launches.
  const int64_t room = q.device().is_cpu() ? 1 << 19 : 1 << 26;
  const int64_t stretch = std::max<int64_t>(64, room / std::max<int64_t>(1, leading(q.shape(), 2).numel() * blocks));
  Tensor chosen;
  for (int64_t begin = 0; begin < rows || !chosen.defined(); begin += stretch) {
    const int64_t end = std::min(rows, begin + stretch), seen = reach_of(end - 1);
    const Tensor scores = score(begin, end, seen);
    require_float(scores, "the scores");
    require_same_device(q, "q", scores, "the scores");
    if (begin == 0 && scores.dim() >= 2)
      chosen = full(concatenated(leading(scores.shape(), 2), {rows, count}), -1, reach.options());
    require(chosen.defined() && scores.shape() == concatenated(leading(chosen.shape(), 2), {end - begin, seen}),
            "the scores must be [..., ", end - begin, ", ", seen, "] with the same leading dimensions each time, not ",
            scores.shape());
    const Tensor best =
        best_of(scores, count - first - last, first, options.causal ? narrowed(ends, 0, begin, end - begin) : ends,
                std::clamp<int64_t>(reach_of(begin) - last, 0, seen));
    copy(narrowed(narrowed(chosen, -2, begin, end - begin), -1, first + last, best.size(-1)), best);
  }
  // These never compete, so no score can displace them.
  if (first > 0) {
    const Tensor firsts = arange(first, reach.options());
    copy(narrowed(chosen, -1, 0, first), where(firsts < reach, firsts, -1));
  }
  if (last > 0) {
    const Tensor lasts = ends + arange(last, reach.options());
    copy(narrowed(chosen, -1, first, last), where(lasts < options.first, -1, lasts));
  }
  return Selection(std::make_shared<SelectionImpl>(
      SelectionImpl{chosen, {.block_size = options.block_size, .causal = options.causal}, false, keys}));
}

Selection top_blocks(const TensorArg& q, const Tensor& summaries, int64_t keys, int64_t count,
                     TopBlocksOptions options) {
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
