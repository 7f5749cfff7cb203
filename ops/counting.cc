#include "lacuna/ops/counting.h"

#include <algorithm>

#include "lacuna/ops/detail/count_kernels.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

Tensor nonzero(const TensorArg& x) {
  const OpScope scope("nonzero", x);
  require_defined(x, "x");
  const Tensor mask = packed(x.dtype() == DType::boolean ? Tensor(x) : ne(x, 0));
  Tensor out = empty({sum(mask).item<int64_t>(), x.dim()}, {DType::i64, x.device()});
  if (out.numel() > 0) kernels<CountKernels>(x.device()).list_true(out, mask);
  return out;
}

Tensor bincount(const TensorArg& index, const BincountOptions& options) {
  const OpScope scope("bincount", index);
  require_index(index, "index");
  require(options.minlength >= 0, "minlength must not be negative, but is ", options.minlength);
  const Tensor& weights = options.weights;
  if (weights.defined())
    require(weights.shape() == index.shape(), "weights has shape ", weights.shape(), ", but index has ", index.shape());
  require(index.dim() == 1, "index must have one dimension, but its shape is ", index.shape());
  const int64_t largest = index.numel() == 0 ? -1 : amax(index).item<int64_t>();
  require(largest < INT64_MAX, "index ", largest, " is too large");
  const DType dtype = weights.defined() && is_floating_point(weights.dtype()) ? weights.dtype() : DType::i64;
  Tensor counts = zeros({std::max(largest + 1, options.minlength)}, {dtype, index.device()});
  if (weights.defined()) return index_add(counts, 0, index, to(weights, dtype));
  if (index.numel() > 0) kernels<CountKernels>(index.device()).tally(counts, checked_positions(index, counts.numel()));
  return counts;
}

Tensor one_hot(const TensorArg& index, int64_t classes) {
  const OpScope scope("one_hot", index);
  require(classes > 0, "classes must be positive, not ", classes);
  require_index(index, "index");
  const Shape picked = concatenated(index.shape(), 1);
  const Pairing pairing{"one_hot", index.dim(), false, concatenated(index.shape(), classes), picked};
  return pairing.add({}, reshaped(index, picked), ones(picked, {DType::i64, index.device()}));
}

}  // namespace lacuna
