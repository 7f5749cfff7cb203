// top_blocks() by summaries, which is one kernel.

#include "lacuna/sparse/attention/choice/choose_blocks.h"

#include <algorithm>

#include "lacuna/engine/modes.h"
#include "lacuna/ops/copies.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/sparse/attention/kernels/choice.h"
#include "lacuna/sparse/attention/run/arrangement.h"
#include "lacuna/sparse/attention/run/function_tables.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {
namespace detail {
namespace {

void check_summaries(const Tensor& q, const Tensor& summaries, int64_t count, int heads) {
  require_alike(q, "q", summaries, "summaries");
  const Shape batch = leading(q.shape(), 2), own = leading(summaries.shape(), 2);
  require(summaries.dim() == q.dim() && leading(own, 1) == leading(batch, 1) && summaries.size(-2) == count &&
              summaries.size(-1) == q.size(-1) && (own == batch || (own[-1] > 0 && batch[-1] % own[-1] == 0)),
          "summaries must be [..., Hk, ", count, ", ", q.size(-1), "], where Hk divides the heads of q ", q.shape(),
          ", not ", summaries.shape());
  const int64_t group = own == batch ? 1 : batch[-1] / own[-1];
  require(heads > 0 && group % heads == 0, "heads is ", heads, ", which must divide the ", group,
          " heads of q that share their summaries");
}

Tensor in_panels(const Tensor& summaries, const Heads& sizes, DType dtype) {
  const int64_t together = element_size(dtype) == 2 ? 32 : 1, panels = ceil_div(sizes.rows, BlockChoice::kPanel),
                steps = ceil_div(sizes.width, together);
  const Tensor padded =
      pad(summaries, {0, steps * together - summaries.size(-1), 0, panels * BlockChoice::kPanel - sizes.rows});
  return packed(
      transposed(reshaped(padded, {sizes.batch * sizes.heads, panels, BlockChoice::kPanel, steps, together}), 2, 3),
      dtype);
}

void run_kernel(const Tensor& q, const Tensor& summaries, int64_t keys, const TopBlocksOptions& options,
                const Selection& within, BlockChoice choice) {
  AttentionInputs inputs(q, summaries, summaries, {});
  AttentionCall call{within, AttentionKernel::automatic, {inputs, 1, 0, 0, options.score != nullptr}, {}};
  if (options.score) {
    const std::array sizes{leading(q.shape(), 3).numel(), heads_of(q), q.size(-2), summaries.size(-2)};
    call.score = std::make_shared<TracedFunction>(
        TracedFunction::Setting{"score", {compute_dtype(q.dtype()), q.device()}, sizes, 0, 0, true},
        [&](const auto& x, const AttentionPair& at) { return options.score(x[0], at); }, inputs.captured);
  }
  Arrangement arranged(call, inputs);
  AttentionProblem& p = arranged.problem;
  p.q = arranged.read(q);
  const Tensor panels = in_panels(summaries, p.k, p.dtype);
  choice.panels = panels.data_ptr(), choice.summaries = static_cast<int>(p.k.rows),
  choice.group = p.q.heads / p.k.heads;
  choice.key_heads = p.k.heads, choice.padded_summaries = panels.size(1) * panels.size(3),
  choice.panel_width = panels.size(2) * panels.size(4);
  const FunctionTables functions(p, call, inputs, false);
  choice.within = within.impl().selected(p.q.rows, keys, keys - p.q.rows);
  choice.within.is_causal = options.causal;
  for (int64_t at = 0; q.device().is_cpu() && choice.leaves_own_block() && at < choice.within.matrices * p.q.rows; ++at)
    require(choice.is_in_a_document(at / p.q.rows, at % p.q.rows), BlockChoice::kNotDocuments, ", but that of query ",
            at % p.q.rows, " is neither");
  kernels<ChoiceKernels>(q.device()).choose(p, choice);
  functions.require_good_indices();
}

}  // namespace

int last_taken(const TopBlocksOptions& options) {
  return std::max(options.last, options.causal && options.block_size > 1 ? 1 : 0);
}

int64_t checked_block_count(const Tensor& q, int64_t keys, int64_t count, const TopBlocksOptions& options) {
  require_float(q, "q");
  require(q.dim() >= 2, "q must be [..., M, D], not ", q.shape());
  require(keys >= 0 && keys <= INT32_MAX, "keys must be from 0 to ", INT32_MAX, ", not ", keys);
  require(options.block_size > 0, "block_size must be at least 1, not ", options.block_size);
  require(options.first >= 0 && options.last >= 0 && count >= int64_t{options.first} + last_taken(options), "count is ",
          count, ", which must hold the first ", options.first, " and the last ",
          options.last < 0 ? options.last : last_taken(options), " blocks, and none may be negative");
  return ceil_div(keys, options.block_size);
}

Selection selection_of(const Tensor& lists, int64_t keys, const TopBlocksOptions& options) {
  return Selection(std::make_shared<SelectionImpl>(
      SelectionImpl{lists, {.block_size = options.block_size, .causal = options.causal}, false, keys}));
}

Selection choose_blocks(const Tensor& q, const Tensor& summaries, int64_t keys, int64_t count,
                        const TopBlocksOptions& options, const BlockLayout& layout) {
  const int64_t blocks = checked_block_count(q, keys, count, options);
  const bool is_pooled = layout.stride > 0;
  check_summaries(q, summaries,
                  is_pooled ? std::max<int64_t>((keys - layout.length + layout.stride) / layout.stride, 0) : blocks,
                  options.heads);
  const NoGrad unrecorded;
  const TensorOptions whole(DType::i64, q.device());
  Shape shape = concatenated(leading(q.shape(), 1), count);
  if (q.dim() > 2) shape[-3] /= options.heads;
  const Tensor lists = empty(shape, whole);
  const int last = last_taken(options);
  if (lists.numel() > 0) {
    run_kernel(q, summaries, keys, options,
               layout.within ? *layout.within : selection_of(empty({q.size(-2), 0}, whole), keys, options),
               {.lists = elements<int64_t>(lists),
                .count = count,
                .first = options.first,
                .last = last,
                .wanted = static_cast<int>(std::min(count - options.first - last, blocks)),
                .heads = options.heads,
                .size = options.block_size,
                .is_pooled = is_pooled,
                .strides = is_pooled ? options.block_size / layout.stride : 1,
                .span = is_pooled ? layout.length / layout.stride : 1});
  }
  return selection_of(lists, keys, options);
}

}  // namespace detail

Selection top_blocks(const TensorArg& q, const Tensor& summaries, int64_t keys, int64_t count,
                     const TopBlocksOptions& options) {
  const OpScope scope("top_blocks", q);
  return detail::choose_blocks(q, summaries, keys, count, options, {});
}

}  // namespace lacuna
