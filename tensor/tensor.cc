#include "lacuna/tensor/tensor.h"

#include <array>
#include <cstring>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/detail/sparse_gradient.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using detail::require;

constinit std::atomic<uint64_t> detail::current_epoch{0};

namespace {

/// The leaf's slot, which holds its gradient and its hooks, is only put aside.
void set_frozen(detail::TensorImpl& leaf, bool is_frozen) {
  if ((is_frozen ? leaf.slot : leaf.frozen_slot) == nullptr) return;
  leaf.own_slot()->state = is_frozen ? detail::GradSlot::State::frozen : detail::GradSlot::State::learnable;
  std::swap(leaf.slot, leaf.frozen_slot);
}

}  // namespace

const detail::TensorImpl& Tensor::impl() const { return detail::impl(*this); }

Shape Tensor::shape() const { return impl().shape; }
Shape Tensor::strides() const { return impl().strides; }
int Tensor::dim() const { return static_cast<int>(impl().shape.size()); }
int64_t Tensor::size(int dim) const { return impl().shape[dim]; }
int64_t Tensor::numel() const { return impl().numel; }
DType Tensor::dtype() const { return impl().options.dtype; }
Device Tensor::device() const { return impl().options.device; }

bool Tensor::is_contiguous() const {
  const detail::TensorImpl& self = impl();
  if (self.numel == 0) return true;
  int64_t expected = 1;
  for (int at = dim() - 1; at >= 0; --at) {
    if (self.shape[at] != 1 && self.strides[at] != expected) return false;
    expected *= self.shape[at];
  }
  return true;
}

bool Tensor::requires_grad() const { return defined() && impl_->slot != nullptr; }

Tensor Tensor::requires_grad(bool on) const {
  const OpScope scope("requires_grad");
  if (on) detail::require_float(*this, "a learnable tensor");
  require(on || is_leaf(), "only a leaf can be made constant; use detach() on the result of an op");
  if (!is_leaf()) return *this;
  detail::Rerun* rerun = detail::Rerun::current();
  if (on && impl_->own_slot() == nullptr) {
    static std::atomic<unsigned> leaf_count{0};
    impl_->slot = std::make_shared<detail::GradSlot>(*impl_, nullptr);
    impl_->slot->leaves = uint64_t{1} << (leaf_count++ % 64);
    if (rerun != nullptr) rerun->keepers.push_back(impl_->slot);
  } else if (rerun != nullptr) {
    rerun->undo.emplace_back([weak = std::weak_ptr(impl_), was_frozen = !requires_grad()] {
      if (const auto leaf = weak.lock()) set_frozen(*leaf, was_frozen);
    });
  }
  set_frozen(*impl_, !on);
  if (detail::Capture* capture = impl_->own_slot() == nullptr ? nullptr : detail::current_capture())
    capture->sets(&impl_->own_slot()->state, [leaf = impl_, on] { set_frozen(*leaf, !on); });
  return *this;
}

bool Tensor::is_leaf() const { return impl().slot == nullptr || impl().slot->producer == nullptr; }

Tensor Tensor::grad() const {
  const auto& slot = impl().own_slot();
  if (slot == nullptr) return {};
  require(is_leaf() || slot->retains,
          "grad: this tensor is the result of an op, not a leaf, so its gradient is not kept. To update a parameter, "
          "change it in place inside a NoGrad scope (w -= step, not w = w - step); to look at the gradient of an "
          "intermediate result, call retain_grad() before backward()");
  if (detail::Capture* capture = detail::current_capture()) {
    capture->reads(*this);
    capture->reads_gradient(slot);
  }
  return slot->gradient();
}

void Tensor::set_grad(const Tensor& gradient) const {
  const OpScope scope("set_grad");
  const auto& slot = impl().own_slot();
  require(slot != nullptr && is_leaf(), "only a leaf that has been made learnable holds a gradient");
  require(gradient.defined(), "the gradient is undefined; zero_grad() is what removes one");
  require(slot->fits(gradient), "the tensor is ", slot->described(), ", but the gradient is ",
          detail::Described{gradient.shape(), gradient.options()});
  if (is_recomputing()) return;
  const Tensor own = detail::copied_gradient(gradient);
  if (detail::Capture* capture = detail::current_capture()) capture->sets_gradient(slot);
  slot->set_gradient(own);
}

void Tensor::zero_grad() const {
  const auto& slot = impl().own_slot();
  if (slot == nullptr || is_recomputing()) return;
  if (detail::Capture* capture = detail::current_capture()) capture->sets_gradient(slot);
  slot->set_gradient({});
}

void Tensor::retain_grad() const {
  require(requires_grad(), "retain_grad: this tensor does not require a gradient");
  if (is_leaf() || std::exchange(impl_->slot->retains, true)) return;
  if (detail::Rerun* rerun = detail::Rerun::current()) rerun->keepers.push_back(impl_->slot);
}

/// Every kernel learns its addresses here, so this is where the use of memory is seen.
void* Tensor::data_ptr() const {
  const detail::TensorImpl& self = impl();
  if (detail::Tracer* tracer = detail::current_tracer()) tracer->before_access(*this);
  if (detail::Capture* capture = self.options.device.is_cuda() ? detail::current_capture() : nullptr)
    capture->uses(*this);
  if (const detail::Rerun* rerun = self.storage->written_in > 0 ? detail::Rerun::current() : nullptr)
    rerun->require_unchanged(*self.storage);
  if (self.numel == 0) return nullptr;
  return self.storage->data() + (self.offset == 0 ? 0 : self.offset * element_size(self.options.dtype));
}

void Tensor::read(DType type, void* destination, int64_t count) const {
  if (detail::Capture* capture = detail::current_capture()) capture->reads(*this);
  require(numel() == count, "item: the tensor must have one element, but its shape is ", impl().shape);
  const Tensor host = detail::packed(*this, {type, Device::cpu()});
  if (count > 0) std::memcpy(destination, host.data_ptr(), count * element_size(type));
}

std::size_t Tensor::checked_length(std::size_t element_bytes) const {
  const OpScope scope("to_vector");
  detail::require_memory(Device::cpu(), numel(), static_cast<int64_t>(element_bytes));
  return numel();
}

void* Tensor::checked_data(DType type) const {
  require(type == dtype(), "data: the tensor is ", dtype(), ", not ", type);
  require(is_contiguous(), "data: the tensor has shape ", impl().shape, " and strides ", impl().strides,
          "; call contiguous() first, or use data_ptr() with strides()");
  return data_ptr();
}

std::ostream& detail::operator<<(std::ostream& stream, const Described& described) {
  return stream << described.shape << ' ' << described.options.dtype << " on " << described.options.device;
}

bool detail::GradSlot::fits(const Tensor& gradient) const {
  const TensorImpl& given = detail::impl(gradient);
  return given.shape == shape && given.options.dtype == options.dtype && given.options.device == options.device;
}

Tensor detail::GradSlot::gradient() const {
  const std::scoped_lock lock(grad_mutex(*this));
  return grad;
}

void detail::GradSlot::set_gradient(Tensor gradient) {
  const std::scoped_lock lock(grad_mutex(*this));
  std::swap(grad, gradient);
}

std::mutex& detail::grad_mutex(const GradSlot& slot) {
  // Shared by address, since a mutex in every slot would make each node larger.
  static std::array<std::mutex, 61> mutexes;
  return mutexes[reinterpret_cast<std::uintptr_t>(&slot) % mutexes.size()];
}

}  // namespace lacuna
