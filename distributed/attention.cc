#include "lacuna/distributed/attention.h"

#include "lacuna/distributed/detail/split_pattern_impl.h"
#include "lacuna/ops/index.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::distributed {

using namespace detail;
using std::int64_t;

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const SplitPattern& pattern,
                 const AttentionOptions& options) {
  const OpScope scope("attention", q);
  const SplitPatternImpl& split = pattern.impl();
  const int64_t width = split.whole_shape[-1];
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  require(q.dim() >= 2 && q.size(-2) == split.rows.size(), "rank ", split.ranks->rank, " holds ", split.rows.size(),
          " rows, but q has shape ", q.shape());
  const Tensor keys = pattern.fetch(k), values = pattern.fetch(v);
  const Tensor& columns = split.indices(q.device()).columns;

  AttentionOptions own = options;
  const int64_t offset = options.query_offset.value_or(width - split.whole_shape[-2]);
  require(offset >= -(int64_t{1} << 48) && offset <= int64_t{1} << 48, "query_offset must be within 2^48 of 0, not ",
          offset);
  const int64_t first = split.columns.empty() ? 0 : split.columns.front();
  const bool has_gaps = !split.columns.empty() && split.columns.back() - first >= std::ssize(split.columns);
  if (has_gaps && (options.alibi_slopes.defined() || options.relative_bias.defined())) {
    // These go by distance, so the keys are put back at their positions.
    const auto spread = [&](const Tensor& x) {
      Shape shape = x.shape();
      shape[-2] = width;
      return index_add(zeros(shape, x.options()), -2, columns, x);
    };
    own.query_offset = offset + split.rows.begin;
    return lacuna::attention(q, spread(keys), spread(values), split.own_rows, own);
  }

  own.query_offset = offset + split.rows.begin - first;
  for (Tensor* table : {&own.bias, &own.mask}) {
    if (!table->defined() || table->dim() == 0 || table->size(-1) == 1) continue;
    require(table->size(-1) == width, "a bias or a mask needs all ", width, " columns, but one has shape ",
            table->shape());
    *table = index_select(*table, -1, columns);
  }
  return lacuna::attention(q, keys, values, split.local.at({}), own);
}

}  // namespace lacuna::distributed
