#include "lacuna/ops/sorting.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

TopK sort(const TensorArg& x, SortOptions options) {
  const OpScope scope("sort", x);
  return topk(x, x.size(wrap_dim(options.dim, x.shape())), {.dim = options.dim, .largest = options.descending});
}

Tensor argsort(const TensorArg& x, SortOptions options) {
  const OpScope scope("argsort", x);
  return sort(detach(x), options).indices;
}

Unique unique(const TensorArg& x) {
  const OpScope scope("unique", x);
  const auto [sorted, order] = sort(flatten(detach(x)));
  const std::int64_t count = x.numel();
  const Tensor is_first = pad(ne(sorted[{1, count}], sorted[{0, -1}]), {count > 0 ? 1 : 0, 0}, 1);
  const Tensor places = cumsum(is_first, 0) - 1;
  return {index_select(sorted, 0, flatten(nonzero(is_first))),
          owning(reshape(index_add(zeros_like(places), 0, order, places), x.shape())), bincount(places)};
}

}  // namespace lacuna
