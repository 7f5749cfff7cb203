#include "lacuna/ops/in_place.h"

#include <functional>

#include "lacuna/engine/detail/in_place.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

/// The source, copied if the write could change it before it is read.
Tensor apart_from(const Tensor& target, const Tensor& source) {
  require_defined(source, "the source");
  require_broadcasts_to(source.shape(), "the source", target.shape());
  return impl(source).storage == impl(target).storage ? clone(source) : source;
}

template <class Source, class OutOfPlace>
Tensor update(std::string_view name, const TensorArg& target, Source source, Formula formula, OutOfPlace op) {
  const OpScope scope(name, target);
  require_defined(target, "the target");
  Tensor source_tensor;
  if constexpr (std::is_same_v<Source, Tensor>) source_tensor = source = apart_from(target, source);
  if (check_write(target, source_tensor)) {
    if (source_tensor.defined()) require_alike(target, "the target", source_tensor, "the source");
    // A product or a quotient saves the target's old values for the source's gradient.
    const bool saves_target = source_tensor.requires_grad() && formula != Formula::add && formula != Formula::subtract;
    overwrite_recorded(target, op(saves_target ? clone(target) : Tensor(target), source));
  } else {
    evaluate_into(target, formula, {target, source});
    note_write(target);
  }
  return target;
}

}  // namespace

Tensor copy_(const TensorArg& target, const Tensor& source) {
  const OpScope scope("copy_", target);
  require_defined(target, "the target");
  const Tensor values = apart_from(target, source);
  if (check_write(target, values)) {
    const Tensor result = expand(to(values, target.options()), target.shape());
    overwrite_recorded(target, record("copy_", result, {target, result}, {},
                                      [](const RuleContext& c) { return Gradients{zeros_like(c.grad), c.grad}; }));
  } else {
    copy(target, values);
    note_write(target);
  }
  return target;
}

// tensor/ declares it, but cannot record.
Tensor& Tensor::operator=(const Tensor& source) && {
  const OpScope scope("=");
  require(defined(),
          "the target is an undefined temporary, such as a grad() that has not arrived; set_grad() sets one");
  require(source.defined(), "the source is undefined; zero_grad() is what removes a gradient");
  const Storage& storage = *impl_->storage;
  const bool is_seen =
      impl_.use_count() > 1 || (impl_->is_view && (impl_->storage.use_count() > 1 || storage.bytes == 0));
  require(is_seen, "the target is a temporary copy, not a view, so nothing would see the new values");
  copy_(*this, source);
  return *this;
}

Tensor fill_(const TensorArg& target, double value) {
  const OpScope scope("fill_", target);
  require_defined(target, "the target");
  return copy_(target, full({}, value, target.options()));
}

Tensor operator+=(const TensorArg& target, const Tensor& source) {
  return update("+=", target, source, Formula::add, std::plus());
}
Tensor operator-=(const TensorArg& target, const Tensor& source) {
  return update("-=", target, source, Formula::subtract, std::minus());
}
Tensor operator*=(const TensorArg& target, const Tensor& source) {
  return update("*=", target, source, Formula::multiply, std::multiplies());
}
Tensor operator/=(const TensorArg& target, const Tensor& source) {
  return update("/=", target, source, Formula::divide, std::divides());
}

Tensor operator+=(const TensorArg& target, double source) {
  return update("+=", target, source, Formula::add, std::plus());
}
Tensor operator-=(const TensorArg& target, double source) {
  return update("-=", target, source, Formula::subtract, std::minus());
}
Tensor operator*=(const TensorArg& target, double source) {
  return update("*=", target, source, Formula::multiply, std::multiplies());
}
Tensor operator/=(const TensorArg& target, double source) {
  return update("/=", target, source, Formula::divide, std::divides());
}

}  // namespace lacuna
