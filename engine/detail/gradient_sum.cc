#include "lacuna/engine/detail/gradient_sum.h"

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/record.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {
namespace {

Tensor converted(Tensor x, DType dtype) {
  if (!x.defined() || x.dtype() == dtype) return x;
  return record("to", cloned(x, {dtype, x.device()}), {x}, {},
                [original = x.dtype()](const RuleContext& c) { return std::vector{converted(c.grad, original)}; });
}

/// Single numbers in the CPU's memory skip the kernel, which would take longer to set up than to run.
void add_in_place(const Tensor& total, const Tensor& part) {
  const TensorImpl &to = impl(total), &from = impl(part);
  const DType dtype = to.options.dtype;
  if (to.numel != 1 || !to.options.device.is_cpu() || from.options.dtype != dtype || dtype != compute_dtype(dtype))
    return add_into(total, total, part);
  with_real_type(dtype, [&]<class T>() {
    reinterpret_cast<T*>(to.storage->data())[to.offset] += reinterpret_cast<T*>(from.storage->data())[from.offset];
  });
}

/// It reuses the memory of an operand that nothing else holds.
Tensor added(Tensor a, Tensor b, DType dtype) {
  const auto is_reusable = [&](const Tensor& x) { return impl(x).options.dtype == dtype && is_exclusive(x); };
  // A sum in place would be hidden from the tape, the anomaly check and fuse().
  const bool is_traced = is_tracing() && impl(a).numel > 0;
  if (!is_grad_enabled() && !is_detecting_anomalies() && !is_traced) {
    if (is_reusable(a)) {
      add_in_place(a, b);
      return a;
    }
    if (is_reusable(b)) {
      add_in_place(b, a);
      return b;
    }
  }
  Tensor total = is_traced ? current_tracer()->add(a, b, dtype) : empty(a.shape(), {dtype, a.device()});
  if (!is_traced) add_into(total, a, b);
  return record("accumulate", std::move(total), {a, b}, {}, [of_a = a.dtype(), of_b = b.dtype()](const RuleContext& c) {
    return std::vector{converted(c.grad, of_a), converted(c.grad, of_b)};
  });
}

}  // namespace

void GradientSum::add(Tensor&& part, DType dtype) {
  --missing_;
  if (!value_.defined()) {
    set(std::move(part));
  } else if (part.defined()) {
    set(added(take(), std::move(part), is_complete() ? dtype : compute_dtype(dtype)));
  } else if (is_complete()) {
    set(converted(take(), dtype));
  }
}

const Tensor& GradientSum::value() const {
  require(!value_.defined() || impl(value_).storage->version == version_,
          "a gradient was changed in place while the walk still needed it; a rule or a hook must not write to a seed, "
          "or to a tensor that it has returned or been shown before");
  return value_;
}

Tensor GradientSum::take() {
  value();
  return std::move(value_);
}

void GradientSum::set(Tensor value) {
  value_ = std::move(value);
  if (value_.defined()) version_ = impl(value_).storage->version;
}

}  // namespace lacuna::detail
