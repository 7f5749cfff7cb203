#include "lacuna/ops/detail/widen.h"

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna::detail {

void require_parameter_for(const Tensor& x, const Tensor& parameter, const char* name, const Shape& shape) {
  if (!parameter.defined()) return;
  require_same_device(x, "the input", parameter, name);
  if (parameter.dtype() != compute_dtype(x.dtype())) require_alike(x, "the input", parameter, name);
  require(parameter.shape() == shape, name, " must have shape ", shape, ", not ", parameter.shape());
}

bool is_float32_beside(const Tensor& wide, const Tensor& narrow) {
  return wide.defined() && narrow.defined() && wide.dtype() == DType::f32 && element_size(narrow.dtype()) == 2;
}

Tensor converted(const Tensor& x, TensorOptions options) {
  OpTracer* tracer = x.device() == options.device ? tracer_for(x.numel()) : nullptr;
  return tracer != nullptr ? tracer->convert(x, options.dtype) : cloned(x, options);
}

Tensor widened(const Tensor& x) { return x.defined() ? to(x, compute_dtype(x.dtype())) : x; }

Tensor sum_rows(const Tensor& x, DType dtype) {
  if (is_grad_enabled() || x.numel() == 0) return to(sum(widened(x), 0), dtype);
  const Tensor rows = packed(reshaped(x, {1, x.size(0), x.size(1)}), kernel_dtype(x));
  const Tensor total = kernels<ReduceKernels>(x.device()).reduce(Combine::sum, rows).tensor();
  return packed(reshaped(total, {x.size(1)}), dtype);
}

}  // namespace lacuna::detail
