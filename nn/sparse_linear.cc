#include "lacuna/nn/sparse_linear.h"

#include <cmath>
#include <mutex>
#include <optional>

#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/products.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::nn {

using namespace detail;

namespace {

CsrTensor pruned(const Tensor& weight, double density) {
  const OpScope scope("SparseLinear");
  require_probability(density, "density");
  const Tensor kept = topk(flatten(abs(weight)), std::llround(density * static_cast<double>(weight.numel()))).indices;
  const Tensor width = full({}, static_cast<double>(std::max<int64_t>(weight.size(1), 1)), kept.options());
  return to_csr(weight, Pattern::from_coo(floor_divide(kept, width), remainder(kept, width), weight.shape()));
}

/// It changes when a buffer is written to or moved.
using Stamp = std::pair<std::shared_ptr<Storage>, uint64_t>;
Stamp stamp_of(const Tensor& x) { return {impl(x).storage, impl(x).storage->version}; }

}  // namespace

/// The pattern, which keeps its kernels' plans for as long as the buffers stay the same.
struct SparseLinear::Built {
  std::mutex mutex;
  std::pair<Stamp, Stamp> stamps;
  std::optional<Pattern> pattern;
};

SparseLinear::SparseLinear(const CsrTensor& initial_weight, const Tensor& initial_bias)
    : values(add_parameter("values", cloned(initial_weight.values()))),
      bias(add_parameter("bias", initial_bias.defined() ? cloned(initial_bias) : Tensor())),
      row_offsets(add_buffer("row_offsets", to(initial_weight.pattern().row_offsets(), values.device()))),
      columns(
          add_buffer("columns", to(initial_weight.pattern().columns(), TensorOptions(DType::i32, values.device())))),
      shape_(initial_weight.shape()),
      built_(std::make_shared<Built>()) {
  const OpScope scope("SparseLinear");
  require(shape_.size() == 2, "the weight must be [out, in], not ", shape_);
  require_parameter_for(values, bias, "bias", {shape_[0]});
}

SparseLinear::SparseLinear(const Linear& dense, double density)
    : SparseLinear(pruned(detach(dense.weight), density), dense.bias) {}

void SparseLinear::check_buffers(const TensorMap& buffers) const {
  Pattern::from_csr(to(buffers.at("row_offsets"), Device::cpu()), to(buffers.at("columns"), Device::cpu()), shape_);
}

CsrTensor SparseLinear::weight() const {
  const OpScope scope("SparseLinear");
  const auto stamps = [first = row_offsets, second = columns] { return std::pair(stamp_of(first), stamp_of(second)); };
  const std::scoped_lock lock(built_->mutex);
  if (!built_->pattern || built_->stamps != stamps()) {
    built_->pattern = Pattern::from_csr(row_offsets, columns, shape_);
    built_->stamps = stamps();
  }
  before_replays(
      built_.get(), [stamps, seen = stamps()] { return stamps() == seen; },
      "a SparseLinear has been given a pattern since the capture; make a new CapturedStep");
  return {*built_->pattern, values};
}

Tensor SparseLinear::operator()(const TensorArg& x) const {
  const OpScope scope("SparseLinear", x);
  require_float(x, "x");
  require(x.dim() > 0 && x.size(-1) == shape_[1], "x must be [..., ", shape_[1], "], not ", x.shape());
  const Shape batch = leading(x.shape(), 1);
  const Tensor inputs = transpose(reshape(x, {batch.numel(), shape_[1]}), 0, 1);
  const Tensor product = spmm(weight().with_values(weight_for(x, values)), inputs);
  const Tensor out = reshape(transpose(product, 0, 1), concatenated(batch, shape_[0]));
  return bias.defined() ? out + weight_for(x, bias) : owning(out);
}

}  // namespace lacuna::nn
