#include "lacuna/tensor/detail/early_casts.h"

#include <algorithm>

#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

namespace {

bool can_come_first(const Capture& capture, const Tensor& weight) {
  // A larger one would take memory from the start of the step, and spare nothing beside its own time.
  constexpr int64_t kLargest = 1 << 22;
  const TensorImpl& self = impl(weight);
  // Memory that another library lends has no bytes of ours, and may be aligned in any way.
  return weight.dtype() == DType::f32 && weight.device() == capture.device && weight.is_contiguous() &&
         self.numel <= kLargest && (self.numel | self.offset) % Cast::kPack == 0 && self.storage->bytes > 0 &&
         capture.is_unchanged(self.storage) && !capture.casts.sources.contains(self.storage.get());
}

}  // namespace

Tensor cast_weights(const std::vector<Tensor>& weights, DType dtype) {
  if (weights.size() == 1 && (!weights[0].defined() || weights[0].dtype() == dtype)) return packed(weights[0]);
  Shape shape = weights[0].shape();
  shape[0] = 0;
  for (const Tensor& weight : weights) shape[0] += weight.size(0);
  Capture* capture = current_capture();
  const bool is_early = capture != nullptr && element_size(dtype) == 2 &&
                        std::ranges::all_of(weights, [&](const Tensor& x) { return can_come_first(*capture, x); });
  Tensor out = [&] {
    if (!is_early) return empty(shape, {dtype, weights[0].device()});
    const Override unused_so_far(capture->wants_untouched_memory, true);
    return empty(shape, {dtype, capture->device});
  }();
  int64_t row = 0;
  for (const Tensor& weight : weights) {
    const Tensor part = narrowed(out, 0, std::exchange(row, row + weight.size(0)), weight.size(0));
    if (!is_early) copy(part, weight);
    if (!is_early || weight.numel() == 0) continue;
    capture->casts.sources.insert(impl(weight).storage.get());
    const auto* from = static_cast<const float*>(weight.data_ptr());
    auto* to = static_cast<std::uint16_t*>(part.data_ptr());
    for (int64_t at = 0; at < weight.numel(); at += Cast::kLongest) {
      const auto count = static_cast<int>(std::min(Cast::kLongest, weight.numel() - at));
      capture->casts.list.push_back({from + at, to + at, count, dtype});
    }
  }
  return out;
}

void EarlyCasts::upload(Device device) {
  if (!list.empty()) on_device = Buffer::from_host(list.data(), list.size() * sizeof(Cast), device);
}

void EarlyCasts::run(Device device) const {
  if (!list.empty()) kernels<TensorKernels>(device).cast(elements<Cast>(on_device), std::ssize(list));
}

}  // namespace lacuna::detail
