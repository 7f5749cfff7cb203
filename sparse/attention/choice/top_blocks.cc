// top_blocks() by a caller's own scores, in ordinary ops.

#include "lacuna/sparse/top_blocks.h"

#include <algorithm>

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/attention/choice/choose_blocks.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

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
                     const TopBlocksOptions& options) {
  const OpScope scope("top_blocks", q);
  const int64_t blocks = checked_block_count(q, keys, count, options), rows = q.size(-2);
  require(score != nullptr, "the scoring function is empty");
  require(options.heads == 1 && !options.score,
          "the options heads and score go with summaries, not with a BlockScorer");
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
  return selection_of(chosen, keys, options);
}

}  // namespace lacuna
