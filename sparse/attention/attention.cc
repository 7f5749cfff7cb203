#include "lacuna/sparse/attention.h"

#include <cmath>

#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/sparse/attention/node.h"
#include "lacuna/sparse/attention/route/families.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

void check_inputs(const Tensor& q, const Tensor& k, const Tensor& v) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  const bool fits = q.dim() >= 2 && k.dim() == q.dim() && v.dim() == q.dim() && k.size(-1) == q.size(-1) &&
                    leading(k.shape(), 3) == leading(q.shape(), 3) && leading(v.shape(), 1) == leading(k.shape(), 1);
  require(fits, "q, k and v must be [..., H, M, D], [..., Hk, N, D] and [..., Hk, N, Dv], but they are ", q.shape(),
          ", ", k.shape(), " and ", v.shape());
  if (q.dim() == 2 || q.size(-3) == k.size(-3)) return;
  require(k.size(-3) > 0 && q.size(-3) % k.size(-3) == 0, "the ", q.size(-3), " heads of q are not a multiple of the ",
          k.size(-3), " of k and v");
}

bool goes_by_distance(const AttentionOptions& options) {
  return options.alibi_slopes.defined() || options.relative_bias.defined();
}

void check_positions(const Pattern& pattern, const AttentionOptions& options) {
  if (!goes_by_distance(options)) return;
  const std::optional<int64_t> shift = pattern.positions().shift;
  require(shift.has_value(), "alibi_slopes and relative_bias go by distance, but this pattern's rows or columns have ",
          "been numbered anew; put the distances in a bias or an entry_bias, or give a SplitPattern to ",
          "distributed::attention");
  require(shift == 0 || options.query_offset.has_value(), "the pattern is a slice whose last query does not stand at ",
          "its last key, so set query_offset; by the slice it is ",
          shift.value_or(0) + pattern.shape()[-1] - pattern.shape()[-2]);
}

void check_pairs(const Tensor& q, const Tensor& k, const Pattern& pattern, const AttentionOptions& options) {
  check_positions(pattern, options);
  const Shape batch = leading(q.shape(), 2), scores = concatenated(batch, {q.size(-2), k.size(-2)}),
              own = pattern.shape();
  require(own[-2] == scores[-2] && own[-1] == scores[-1], "the pattern has shape ", own, ", but q and k call for ",
          Shape(scores[-2], scores[-1]), "; crop it with slice()");
  require(own.size() == 2 || own.size() == scores.size(), "the pattern has shape ", own, ", but the scores have ",
          scores, "; give it none of their leading dimensions, or all of them with unsqueeze()");
  require_broadcasts_to(own, "the pattern", scores);
  check_bias(q, options.entry_bias, "entry_bias", concatenated(own.size() == 2 ? batch : Shape(), pattern.nnz()), 1);
  if (options.entry_bias.defined()) {
    require(options.entry_bias.dim() > 0 && options.entry_bias.size(-1) == pattern.nnz(), "entry_bias has shape ",
            options.entry_bias.shape(), ", but the pattern has ", pattern.nnz(), " entries");
  }
}

void check_pairs(const Tensor& q, const Tensor& k, const Selection& selection, const AttentionOptions& options) {
  const Shape batch = leading(q.shape(), 2), own = selection.impl().matrices();
  require(own.empty() || own.size() == batch.size(), "the selection's leading dimensions are ", own, ", but q's are ",
          batch, "; give it none of them, or all of them with unsqueeze()");
  if (!own.empty()) {
    require(own[-1] > 0 ? batch[-1] % own[-1] == 0 : batch[-1] == 0, "the ", batch[-1],
            " heads of q are not a multiple of the selection's ", own[-1]);
    require_broadcasts_to(leading(own, 1), "the selection's batch", leading(batch, 1));
  }
  require(!options.entry_bias.defined(),
          "entry_bias goes by a Pattern's entries, so convert the selection with to_pattern()");
  selection.impl().selected(q.size(-2), k.size(-2), 0);
}

void check_score_options(const Tensor& q, const Tensor& k, const AttentionOptions& options) {
  check_bias(q, options.bias, "bias", concatenated(leading(q.shape(), 1), k.size(-2)));
  require(std::isfinite(options.scale.value_or(1)), "scale must be finite, not ", options.scale.value_or(1));
  require_probability(options.dropout, "dropout");
  if (options.mask.defined()) {
    require_same_device(q, "q", options.mask, "mask");
    require(options.mask.dtype() == DType::boolean,
            "mask must be boolean, with true for the pairs that may attend, but it is ", options.mask.dtype(),
            "; values to add to the scores go in `bias`");
    check_table_shape(options.mask, "mask", concatenated(leading(q.shape(), 1), k.size(-2)));
  }
  require(options.softcap == 0 || (options.softcap >= 0x1p-60 && options.softcap <= 0x1p60),
          "softcap must be 0 for none, or from 2^-60 to 2^60, not ", options.softcap);
  constexpr int64_t kFarthest = int64_t{1} << 48;
  const int64_t offset = options.query_offset.value_or(0), heads = heads_of(q);
  require(offset >= -kFarthest && offset <= kFarthest, "query_offset must be within 2^48 of 0, not ", offset);
  require_parameter_for(q, options.alibi_slopes, "alibi_slopes", {heads});
  require_parameter_for(q, options.sinks, "sinks", {heads});
  if (const Tensor& table = options.relative_bias; table.defined()) {
    require(table.dim() == 2 && table.size(1) % 2 == 1 && table.size(1) < 1 << 30,
            "relative_bias must be [H, 2R + 1], with distance 0 in the middle and R below 2^29, not ", table.shape());
    require_parameter_for(q, table, "relative_bias", {heads, table.size(1)});
  }
}

/// Adds what the functions read to the inputs. A part cannot tell where its keys stand among those of the other parts.
void trace_functions(AttentionCall& call, AttentionInputs& inputs, const AttentionOptions& options, bool is_part) {
  const Tensor& q = inputs.q;
  const std::array sizes{leading(q.shape(), 3).numel(), heads_of(q), q.size(-2), inputs.k.size(-2)};
  const int64_t offset = options.query_offset.value_or(0);
  const bool are_in_step = sizes[kQueryAxis] == sizes[kKeyAxis] && !is_part &&
                           (call.selection() != nullptr || call.pattern().positions().shift == 0);
  const auto trace = [&](const char* name, int64_t channels, const TracedFunction::Function& function) {
    const TracedFunction::Setting setting{name,   {compute_dtype(q.dtype()), q.device()},         sizes, channels,
                                          offset, are_in_step || options.query_offset.has_value()};
    return std::make_shared<TracedFunction>(setting, function, inputs.captured);
  };
  if (options.product) {
    require(q.size(-1) > 0, "a product function needs queries and keys of at least one element, but q is ", q.shape());
    call.product =
        trace("product", q.size(-1), [&](const auto& x, const auto& at) { return options.product(x[0], x[1], at); });
  }
  if (!options.score) return;
  // Kernels find no gradient for a bias that is the same along a row, since a softmax alone would not notice it.
  Tensor by_row;
  if (inputs.bias.defined() && inputs.bias.requires_grad() && (inputs.bias.dim() == 0 || inputs.bias.size(-1) == 1) &&
      leading(q.shape(), 1).numel() > 0) {
    by_row = expand(widened(std::exchange(inputs.bias, {})), concatenated(leading(q.shape(), 1), 1));
    by_row = reshape(by_row, {sizes[kBatchAxis], sizes[kHeadAxis], sizes[kQueryAxis]});
  }
  call.score = trace("score", 0, [&](const auto& x, const AttentionPair& at) {
    if (!by_row.defined()) return options.score(x[0], at);
    const Tensor row = offset == 0 ? at.query : at.query - static_cast<double>(offset);
    return options.score(x[0] + take(by_row, {at.batch, at.head, row}), at);
  });
}

/// Checks the arguments, and draws no random number.
AttentionCall call_for(AttentionInputs& inputs, const AttentionStructure& structure, const AttentionOptions& options,
                       bool is_part = false) {
  const Tensor &q = inputs.q, &k = inputs.k;
  check_inputs(q, k, inputs.v);
  const Selection* selection = structure.selection();
  const bool is_every_pair = selection == nullptr && structure.pattern() == nullptr;
  const AttentionStructure pairs = is_every_pair ? full_pattern(q.size(-2), k.size(-2)) : structure;
  selection != nullptr ? check_pairs(q, k, *selection, options) : check_pairs(q, k, *pairs.pattern(), options);
  check_score_options(q, k, options);
  const int64_t offset = options.query_offset.value_or(k.size(-2) - q.size(-2));
  mark_numbers({options.scale.value_or(0), options.softcap, static_cast<double>(offset)});
  const bool has_function = options.product || options.score;
  AttentionCall call{pairs,
                     options.kernel,
                     {inputs, options.scale.value_or(default_scale(q)), options.softcap, offset, has_function},
                     {}};
  call.dropout.threshold = options.dropout > 0 ? 1 : 0;  // The choice of a kernel asks only whether there is any.
  if (has_function) trace_functions(call, inputs, options, is_part);
  if (needs_a_pattern(call, inputs))
    call.pairs = call.pattern_for(q, k);
  else if (selection != nullptr)
    call.pairs = moved_to(*selection, q.device());
  if (call.kernel == AttentionKernel::automatic) return call;
  if (const char* why_not = obstacle(call.kernel, call, inputs))
    fail("kernel ", call.kernel, " cannot run here: ", why_not);
  return call;
}

AttentionResult run(AttentionInputs inputs, const AttentionStructure& structure, const AttentionOptions& options,
                    const NodeOptions& node) {
  AttentionCall call = call_for(inputs, structure, options, node.with_lse);
  call.dropout = DropoutMask::draw(options.dropout, default_generator(), inputs.q.device());
  // A GPU's product functions need a whole query in the registers of one warp.
  if (call.product != nullptr && is_too_wide_for_a_warp(inputs))
    return attention_definition(call, inputs, node.with_lse);
  return record_attention(call, inputs, node);
}

}  // namespace

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                 const AttentionOptions& options) {
  const OpScope scope("attention", q);
  return run({q, k, v, options}, structure, options, {.name = "attention"}).out;
}

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return attention(q, k, v, EveryPair(), options);
}

AttentionResult attention_with_lse(const TensorArg& q, const Tensor& k, const Tensor& v,
                                   const AttentionStructure& structure, const AttentionOptions& options) {
  const OpScope scope("attention_with_lse", q);
  // A part cannot tell where its keys stand among those of the other parts.
  const bool is_causal = structure.selection() != nullptr && structure.selection()->impl().options.causal;
  require(!(goes_by_distance(options) || is_causal) || options.query_offset.has_value(),
          "distances and causal selections need query_offset here, ",
          "which is the position of the first query less that of this part's first key");
  return run({q, k, v, options}, structure, options, {.name = "attention_with_lse", .with_lse = true});
}

AttentionResult attention_with_lse(const TensorArg& q, const Tensor& k, const Tensor& v,
                                   const AttentionOptions& options) {
  return attention_with_lse(q, k, v, EveryPair(), options);
}

CsrTensor attention_weights(const TensorArg& q, const Tensor& k, const AttentionStructure& structure,
                            const AttentionOptions& options) {
  const OpScope scope("attention_weights", q);
  AttentionInputs inputs(q, k, k, options);
  const AttentionCall call = call_for(inputs, structure, options);
  return to(attention_weights_of(call, inputs), q.dtype());
}

AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v,
                                 const AttentionStructure& structure, const AttentionOptions& options) {
  const OpScope scope("attention_kernel", q);
  AttentionInputs inputs(q, k, v, options);
  const AttentionCall call = call_for(inputs, structure, options);
  return call.kernel == AttentionKernel::automatic ? cheapest_family(call, inputs) : call.kernel;
}

}  // namespace lacuna
