#include "lacuna/ops/counting.h"

#include <algorithm>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

Tensor nonzero(const TensorArg& x) {
  const OpScope scope("nonzero", x);
  const TensorOptions options(DType::i64, x.device());
  Tensor rest = repeat_interleave(arange(x.numel(), options), to(flatten(ne(x, 0)), options), 0);
  Tensor out = empty({rest.numel(), x.dim()}, options);
  for (int dim = x.dim() - 1; dim >= 0 && out.numel() > 0; --dim) {
    const auto size = static_cast<double>(x.size(dim));
    const Tensor outer = dim == 0 ? zeros({}, options) : floor_divide(rest, size);
    copy(select(out, 1, dim), rest - outer * size);
    rest = outer;
  }
  return out;
}

Tensor bincount(const TensorArg& index, const BincountOptions& options) {
  const OpScope scope("bincount", index);
  require_index(index, "index");
  require(options.minlength >= 0, "minlength must not be negative, but is ", options.minlength);
  const Tensor weights =
      options.weights.defined() ? options.weights : ones(index.shape(), {DType::i64, index.device()});
  require(weights.shape() == index.shape(), "weights has shape ", weights.shape(), ", but index has ", index.shape());
  const int64_t largest = index.numel() == 0 ? -1 : amax(index).item<int64_t>();
  require(largest < INT64_MAX, "index ", largest, " is too large");
  const Tensor terms = is_floating_point(weights.dtype()) ? weights : to(weights, DType::i64);
  return index_add(zeros({std::max(largest + 1, options.minlength)}, terms.options()), 0, index, terms);
}

Tensor one_hot(const TensorArg& index, int64_t classes) {
  const OpScope scope("one_hot", index);
  require(classes > 0, "classes must be positive, not ", classes);
  const TensorOptions options(DType::i64, index.device());
  const Tensor places = unsqueeze(index, -1);
  return scatter_add(expand(zeros({}, options), concatenated(index.shape(), classes)), -1, places,
                     ones(places.shape(), options));
}

}  // namespace lacuna
