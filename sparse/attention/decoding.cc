#include "lacuna/sparse/attention/decoding.h"

#include "lacuna/sparse/attention/kernels/decoding.h"
#include "lacuna/sparse/attention/run/arrangement.h"
#include "lacuna/sparse/plan/plans.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

Tensor decoding_counters(Device device) { return zeros({2 + kMostSplitTasks}, {DType::i64, device}); }

void check_decoding(const AttentionInputs& fresh, int64_t capacity, const Pattern& pattern,
                    const AttentionOptions& options) {
  const Tensor& q = fresh.q;
  require_float(q, "q");
  const auto as_if_full = [&](const Tensor& x, const char* name) {
    require_alike(q, "q", x, name);
    require(q.dim() >= 2 && x.dim() >= 2 && x.size(-2) == q.size(-2), "q and ", name,
            " must hold the same tokens, but they are ", q.shape(), " and ", x.shape());
    Shape shape = x.shape(), strides = x.strides();
    shape[-2] = capacity, strides[-2] = 0;
    return view(x, shape, strides);
  };
  const Tensor k = as_if_full(fresh.k, "k"), v = as_if_full(fresh.v, "v");
  require(options.dropout == 0, "a cache of fixed capacity takes no dropout; call eval() on the model");
  require(!options.entry_bias.defined() && !options.query_offset && options.kernel == AttentionKernel::automatic,
          "a cache of fixed capacity takes no entry_bias, query_offset or kernel");
  AttentionOptions checked = options;
  checked.query_offset = 0;
  attention_kernel(q, k, v, full_pattern(q.size(-2), capacity), checked);

  const Shape own = pattern.shape();
  require(own[-2] >= capacity && own[-1] >= capacity, "the pattern has shape ", own,
          ", but a cache of fixed capacity takes that of the whole text, which is at least ",
          Shape(capacity, capacity));
  require(own.size() == 2 || own.size() == q.shape().size(), "the pattern has shape ", own, ", but q has ", q.shape(),
          "; give it none of the leading dimensions, or all of them with unsqueeze()");
  require_broadcasts_to(leading(own, 2), "the pattern's batch", leading(q.shape(), 2));
  require(
      !(options.alibi_slopes.defined() || options.relative_bias.defined()) ||
          (pattern.positions().shift == 0 && own[-2] == own[-1]),
      "alibi_slopes and relative_bias go by distance, so the pattern must be square, and numbered as the tokens are");
}

Tensor attend_and_append(const AttentionInputs& fresh, const Tensor& keys, const Tensor& values, const Tensor& counters,
                         const Pattern& pattern, const AttentionOptions& options) {
  const Tensor& q = fresh.q;
  const AttentionCall call{
      pattern, AttentionKernel::rows, {fresh, options.scale.value_or(default_scale(q)), options.softcap, 0}, {}};
  Arrangement arranged(call, fresh);
  arranged.take(Route());
  AttentionProblem& p = arranged.problem;
  const Tensor out = arranged.write(p.out, q, concatenated(leading(q.shape(), 1), fresh.v.size(-1)));

  DecodingStep step{.keys = arranged.read(keys),
                    .values = arranged.read(values),
                    .counters = elements<int64_t>(counters),
                    .rows = row_lists(pattern.impl(), Along::rows, false, q.device()),
                    .height = pattern.impl().matrices == 1 ? 0 : pattern.impl().height};
  step.keys.by_key_head = step.values.by_key_head = true;
  DecodingKernels::cuda.attend_and_append(p, step);
  return arranged.finished(out, q.dtype());
}

}  // namespace lacuna::detail
