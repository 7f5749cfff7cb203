#include "lacuna/tensor/tensor.h"

#include <array>
#include <cstring>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using detail::require;

const detail::TensorImpl& Tensor::impl() const { return detail::impl(*this); }

Shape Tensor::shape() const { return impl().shape; }
Shape Tensor::strides() const { return impl().strides; }
int Tensor::dim() const { return static_cast<int>(impl().shape.size()); }
std::int64_t Tensor::size(int dim) const { return impl().shape[dim]; }
std::int64_t Tensor::numel() const { return impl().numel; }
DType Tensor::dtype() const { return impl().options.dtype; }
Device Tensor::device() const { return impl().options.device; }

bool Tensor::is_contiguous() const {
  const detail::TensorImpl& self = impl();
  if (self.numel == 0) return true;
  std::int64_t expected = 1;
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
  if (!on) {
    impl_->slot = nullptr;
  } else if (impl_->slot == nullptr) {
    static std::atomic<unsigned> leaf_count{0};
    impl_->slot = std::make_shared<detail::GradSlot>(*impl_, nullptr, std::uint64_t{1} << (leaf_count++ % 64));
  }
  return *this;
}

bool Tensor::is_leaf() const { return impl().slot == nullptr || impl().slot->producer == nullptr; }

Tensor Tensor::grad() const {
  const auto& slot = impl().slot;
  if (slot == nullptr) return {};
  require(
      is_leaf() || slot->retains,
      "grad: this tensor is the result of an op, so its gradient is not kept; call retain_grad() before backward()");
  const std::scoped_lock lock(detail::grad_mutex(*slot));
  return slot->grad;
}

void Tensor::zero_grad() const {
  if (const auto& slot = impl().slot) {
    const std::scoped_lock lock(detail::grad_mutex(*slot));
    slot->grad = {};
  }
}

void Tensor::retain_grad() const {
  require(requires_grad(), "retain_grad: this tensor does not require a gradient");
  impl_->slot->retains = true;
}

void* Tensor::data_ptr() const {
  const detail::TensorImpl& self = impl();
  if (detail::Capture* capture = self.options.device.is_cuda() ? detail::current_capture() : nullptr) {
    if (!self.storage->is_from(*capture->arena)) capture->keep(self.storage);
  }
  if (self.numel == 0) return nullptr;
  return self.storage->data() + (self.offset == 0 ? 0 : self.offset * element_size(self.options.dtype));
}

void Tensor::read(DType type, void* destination, std::int64_t count) const {
  require(numel() == count, "item: the tensor must have one element, but its shape is ", impl().shape);
  const Tensor host = detail::packed(*this, {type, Device::cpu()});
  if (count > 0) std::memcpy(destination, host.data_ptr(), count * element_size(type));
}

std::size_t Tensor::checked_length(std::size_t element_bytes) const {
  const OpScope scope("to_vector");
  detail::require_memory(Device::cpu(), numel(), static_cast<std::int64_t>(element_bytes));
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

std::mutex& detail::grad_mutex(const GradSlot& slot) {
  // Shared by address, since a mutex in every slot would make each node larger.
  static std::array<std::mutex, 61> mutexes;
  return mutexes[reinterpret_cast<std::uintptr_t>(&slot) % mutexes.size()];
}

}  // namespace lacuna
