#include "lacuna/engine/detail/gradient_sum.h"

#include <algorithm>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/engine/record.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/sparse_gradient.h"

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

/// Whether a sum in `dtype` may overwrite x. A sparse gradient would go on counting as one.
bool is_reusable(const Tensor& x, DType dtype) {
  return impl(x).options.dtype == dtype && is_exclusive(x) && SparseGradient::of(x) == nullptr;
}

/// Likewise for an x that fills its memory in another order, as that of a transpose does, and in the same as `other`.
bool is_reusable_beside(const Tensor& x, const Tensor& other, DType dtype) {
  if (is_reusable(x, dtype)) return true;
  const TensorImpl& self = impl(x);
  return self.options.dtype == dtype && !x.is_contiguous() && self.strides == impl(other).strides &&
         std::ranges::count(self.strides, 0) == 0 && TensorAccess::is_only_handle(x) && self.storage.use_count() == 1 &&
         self.slot == nullptr && self.storage->deferred == nullptr &&
         self.numel * element_size(dtype) == self.storage->bytes;
}

class PlacedPiece final : public Deferred {
 public:
  PlacedPiece(Tensor piece, const Place& place) : piece_(std::move(piece)), place_(place) {}

  /// Null unless x is one that nothing has read. If anything else can reach it, it is written out now.
  static const PlacedPiece* of(const Tensor& x) {
    auto* found = x.defined() ? dynamic_cast<PlacedPiece*>(impl(x).storage->deferred.get()) : nullptr;
    if (found == nullptr) return nullptr;
    if (!is_exclusive(x) || x.shape() != found->place_.whole) found->memory();
    return found->whole_.defined() ? nullptr : found;
  }

  bool is_pending() const override { return false; }
  Storage& memory() override {
    if (!whole_.defined()) whole_ = added_to({}, piece_.dtype()), piece_ = {};
    return *impl(whole_).storage;
  }

  /// An undefined total is zeros.
  Tensor added_to(Tensor total, DType dtype) const {
    const auto own_part = [&] { return view(total, piece_.shape(), place_.strides, place_.offset); };
    if (!total.defined()) {
      total = zeros(place_.whole, {dtype, piece_.device()});
      copy(own_part(), piece_);
      return total;
    }
    total.data_ptr();  // Inside fuse(), what has yet to read it does so now.
    const bool stays_wide = is_reusable(total, compute_dtype(dtype));
    if (!stays_wide && !is_reusable(total, dtype)) total = cloned(total, {compute_dtype(dtype), total.device()});
    const Tensor part = own_part();
    add_into(part, part, piece_);
    return packed(total, dtype);
  }

 private:
  Tensor piece_, whole_;
  Place place_;
};

/// It reuses the memory of an operand that nothing else holds.
Tensor added(Tensor a, Tensor b, DType dtype) {
  if (SparseGradient::of(a) != nullptr && SparseGradient::of(b) != nullptr && !is_grad_enabled()) {
    a = own_gradient(a), b = own_gradient(b);
    SparseGradient::of(a)->absorb(*SparseGradient::of(b));
    return a;
  }
  // A sum in place would be hidden from the tape, the anomaly check and fuse().
  const bool is_traced = is_tracing() && impl(a).numel > 0;
  if (!is_grad_enabled() && !is_detecting_anomalies() && !is_traced) {
    if (is_reusable_beside(a, b, dtype)) {
      add_in_place(a, b);
      return a;
    }
    if (is_reusable_beside(b, a, dtype)) {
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

Tensor placed_gradient(const Tensor& piece, const Place& place) {
  return deferred_tensor(place.whole, piece.options(), std::make_unique<PlacedPiece>(piece, place));
}

void GradientSum::add(Tensor&& part, DType dtype) {
  --missing_;
  if (const PlacedPiece* piece = PlacedPiece::of(part)) {
    set(piece->added_to(take(), is_complete() ? dtype : compute_dtype(dtype)));
  } else if (!value_.defined()) {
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
