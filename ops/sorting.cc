#include "lacuna/ops/sorting.h"

#include <cmath>

#include "lacuna/ops/counting.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

/// The indices of topk(), for a dimension from 0 on.
Tensor best_positions(const Tensor& x, int64_t k, int dim, bool largest) {
  require(x.device().is_cpu() || k == 0 || x.size(dim) <= INT32_MAX, "a GPU sorts rows of up to ", INT32_MAX,
          " elements, not ", x.size(dim));
  const Tensor rows = packed(transposed(x, dim, -1), compute_dtype(x.dtype()));
  const Tensor best = empty(concatenated(leading(rows.shape(), 1), k), {DType::i64, x.device()});
  if (best.numel() > 0) kernels<SortKernels>(x.device()).best_positions(best, rows, largest);
  return owning(packed(transposed(best, dim, -1)));
}

/// For whole numbers from `low` on, which span so few values that counting them costs less than sorting them.
Unique unique_by_counts(const Tensor& x, int64_t low) {
  const Tensor offsets = flatten(low == 0 ? to(x, DType::i64) : to(x, DType::i64) - static_cast<double>(low));
  const Tensor counts = bincount(offsets), occurs = counts > 0, found = flatten(nonzero(occurs));
  return {to(found + static_cast<double>(low), x.dtype()),
          owning(reshape(index_select(cumsum(occurs, 0) - 1, 0, offsets), x.shape())), index_select(counts, 0, found)};
}

}  // namespace

TopK topk(const TensorArg& x, int64_t k, TopKOptions options) {
  const OpScope scope("topk", x);
  const int dim = wrap_dim(options.dim, x.shape());
  require(k >= 0 && k <= x.size(dim), "k is ", k, ", but dim ", dim, " of shape ", x.shape(), " has ", x.size(dim));
  const Tensor indices = best_positions(x, k, dim, options.largest);
  return {gather(x, dim, indices), indices};
}

TopK sort(const TensorArg& x, SortOptions options) {
  const OpScope scope("sort", x);
  return topk(x, x.size(wrap_dim(options.dim, x.shape())), {.dim = options.dim, .largest = options.descending});
}

Tensor argsort(const TensorArg& x, SortOptions options) {
  const OpScope scope("argsort", x);
  const int dim = wrap_dim(options.dim, x.shape());
  return best_positions(x, x.size(dim), dim, options.descending);
}

Unique unique(const TensorArg& x) {
  const OpScope scope("unique", x);
  if (!is_floating_point(x.dtype()) && x.numel() > 0) {
    const auto ends = stack({amin(x), amax(x)}).to_vector<double>();
    if (std::abs(ends[0]) < 0x1p52 && ends[1] - ends[0] < 2 * static_cast<double>(x.numel()))
      return unique_by_counts(x, static_cast<int64_t>(ends[0]));
  }
  const auto [sorted, order] = sort(flatten(detach(x)));
  const int64_t count = x.numel(), any = count > 0 ? 1 : 0;
  const Tensor is_first = pad(ne(sorted[{1, count}], sorted[{0, -1}]), {any, 0}, 1);
  const Tensor places = cumsum(is_first, 0) - 1, starts = flatten(nonzero(is_first));
  return {index_select(sorted, 0, starts), owning(reshape(added_to_zeros(count, order, places), x.shape())),
          pad(starts, {-any, any}, static_cast<double>(count)) - starts};
}

}  // namespace lacuna
