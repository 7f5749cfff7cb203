#include "lacuna/io/dlpack.h"

#include <dlpack/dlpack.h>

#include <array>
#include <map>
#include <mutex>
#include <ranges>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr std::array<DLDataTypeCode, 8> kCodes{kDLFloat, kDLFloat, kDLFloat, kDLBfloat,
                                               kDLInt,   kDLInt,   kDLUInt,  kDLBool};  // In DType's order.

// Memory that another library knows of may come in again, even from a third one. It then gets the Storage that it
// has already, so that the tape sees a write through either tensor.

/// Ranges of addresses that do not overlap. The CPU and the GPUs have one address space.
class Ranges {
 public:
  struct Range {
    std::byte *begin, *end;
    std::weak_ptr<Storage> storage;
  };

  auto overlapping(std::byte* begin, std::byte* end) {
    const auto first = by_end_.upper_bound(begin);
    return std::ranges::subrange(
        first, std::find_if(first, by_end_.end(), [&](const auto& entry) { return entry.second.begin >= end; }));
  }

  /// It replaces those that it overlaps.
  void put(const Range& range) {
    const auto [first, last] = overlapping(range.begin, range.end);
    by_end_.erase(first, last);
    by_end_.emplace(range.end, range);
    if (by_end_.size() <= 2 * size_when_swept_) return;
    std::erase_if(by_end_, [](const auto& entry) { return entry.second.storage.expired(); });
    size_when_swept_ = by_end_.size();
  }

  std::mutex mutex;

 private:
  std::map<std::byte*, Range> by_end_;
  std::size_t size_when_swept_ = 0;
};

Ranges& known() {
  static Ranges& ranges = *new Ranges;
  return ranges;
}

void note_lent(const std::shared_ptr<Storage>& storage) {
  if (storage->bytes == 0) return;  // It is empty, or was noted when it was borrowed.
  const std::scoped_lock lock(known().mutex);
  known().put({storage->data(), storage->data() + storage->bytes, storage});
}

/// The living storage that has been lent or borrowed with some of these bytes, or else a new one that owns nothing.
/// It is an Error if there are two. `bytes` is not 0.
std::shared_ptr<Storage> storage_for(std::byte* data, int64_t bytes) {
  const std::scoped_lock lock(known().mutex);
  std::shared_ptr<Storage> storage;
  Ranges::Range whole{data, data + bytes, {}};
  for (const auto& [end, range] : known().overlapping(data, data + bytes)) {
    const std::shared_ptr<Storage> living = range.storage.lock();
    if (living == nullptr) continue;
    require(storage == nullptr, "the memory overlaps two tensors that were imported apart, so the tape could not ",
            "follow a write to it; import the whole first, or a copy");
    storage = living;
    whole.begin = std::min(whole.begin, range.begin), whole.end = std::max(whole.end, end);
  }
  if (storage == nullptr) storage = std::make_shared<Storage>(data, nullptr);
  whole.storage = storage;
  known().put(whole);
  return storage;
}

template <class Managed>
Managed* exported(const Tensor& x) {
  const OpScope scope("to_dlpack");
  require_defined(x, "x");
  synchronize(x.device());
  struct Owner {
    Managed managed;
    Tensor tensor;
    std::vector<int64_t> shape, strides;
  };
  const TensorImpl& self = impl(x);
  note_lent(self.storage);
  const auto listed = [](const Shape& sizes) { return std::vector(sizes.begin(), sizes.end()); };
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  auto* owner = new Owner{{}, alias(x), listed(self.shape), listed(self.strides)};
  owner->managed.dl_tensor = {.data = x.data_ptr(),
                              .device = {x.device().is_cuda() ? kDLCUDA : kDLCPU, x.device().index()},
                              .ndim = x.dim(),
                              .dtype = {static_cast<std::uint8_t>(kCodes.at(static_cast<int>(x.dtype()))),
                                        static_cast<std::uint8_t>(8 * element_size(x.dtype())), 1},
                              .shape = owner->shape.data(),
                              .strides = owner->strides.data(),
                              .byte_offset = 0};
  owner->managed.manager_ctx = owner;
  owner->managed.deleter = [](Managed* managed) {
    std::shared_ptr<Owner> gone(static_cast<Owner*>(managed->manager_ctx));
    // The borrower's kernels, on streams that only it knows, may still be using the memory.
    if (const Device device = gone->tensor.device(); device.is_cuda())
      gpu::release_when_idle(device.index(), std::move(gone));
  };
  return &owner->managed;
}

DType dtype_from(DLDataType type) {
  for (int i = 0; i < std::ssize(kCodes); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (type.code == kCodes[i] && type.bits == 8 * element_size(dtype) && type.lanes == 1) return dtype;
  }
  fail("Lacuna has no dtype with code ", int{type.code}, ", ", int{type.bits}, " bits and ", type.lanes, " lanes");
}

/// All but the storage.
TensorImpl layout_of(const DLTensor& given) {
  const DLDeviceType place = given.device.device_type;
  require(place == kDLCPU || place == kDLCUDAHost || place == kDLCUDA, "the device type ", static_cast<int>(place),
          " is neither the CPU nor CUDA");
  require(given.ndim == 0 || (given.ndim > 0 && given.shape != nullptr), "the shape is missing");
  TensorImpl layout;
  layout.options = {dtype_from(given.dtype), place == kDLCUDA ? Device::cuda(given.device.device_id) : Device::cpu()};
  layout.shape = Shape(given.shape, given.shape + given.ndim);
  layout.numel = layout.shape.numel();
  layout.strides = contiguous_strides(layout.shape);
  layout.is_view = true;
  for (int dim = 0; dim < given.ndim && given.strides != nullptr && layout.numel > 0; ++dim) {
    if (layout.shape[dim] == 1) continue;
    require(given.strides[dim] >= 0, "dim ", dim, " has a negative stride; make a contiguous copy first");
    layout.strides[dim] = given.strides[dim];
  }
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(given.data) + given.byte_offset;
  require(layout.numel == 0 || (given.data != nullptr && address % element_size(layout.options.dtype) == 0),
          "the data is null, or not aligned to its elements");
  return layout;
}

/// From the first element to the end of the last.
int64_t bytes_spanned(const TensorImpl& x) {
  int64_t last = 0;
  for (int dim = 0; dim < std::ssize(x.shape); ++dim) last += (x.shape[dim] - 1) * x.strides[dim];
  return (last + 1) * element_size(x.options.dtype);
}

template <class Managed>
Tensor imported(Managed* managed, bool must_copy) {
  const DLTensor& given = managed->dl_tensor;
  TensorImpl layout = layout_of(given);
  std::byte* data = layout.numel == 0 ? nullptr : static_cast<std::byte*>(given.data) + given.byte_offset;
  const auto give_back = [managed] {
    if (managed->deleter != nullptr) managed->deleter(managed);
  };
  const auto release = [give_back, device = layout.options.device] {
    if (device.is_cuda()) gpu::wait(device.index());  // Our kernels may still be using the memory.
    give_back();
  };
  if (must_copy || data == nullptr) {
    layout.storage = std::make_shared<Storage>(data, nullptr);
    Tensor copy = cloned(TensorAccess::wrap(std::move(layout)));
    release();
    return copy;
  }
  std::shared_ptr<Storage> storage = storage_for(data, bytes_spanned(layout));
  const int64_t shift = data - storage->data(), size = element_size(layout.options.dtype);
  require(shift % size == 0, "the memory overlaps an earlier tensor's, whose start is not aligned to these elements");
  layout.offset = shift / size;
  layout.rewrites_seen = storage->rewrites;
  if (storage->bytes > 0) {
    layout.storage = storage;
    give_back();
  } else {
    // Imports that overlap share one Storage, but each has a loan of its own.
    layout.storage = {storage.get(), [storage, release](Storage* /*shared*/) mutable { storage = nullptr, release(); }};
  }
  return TensorAccess::wrap(std::move(layout));
}

}  // namespace

DLManagedTensorVersioned* to_dlpack(const Tensor& x) {
  auto* managed = exported<DLManagedTensorVersioned>(x);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

DLManagedTensor* to_dlpack_unversioned(const Tensor& x) { return exported<DLManagedTensor>(x); }

Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  const OpScope scope("from_dlpack");
  require(managed != nullptr, "the pointer is null");
  require(managed->version.major == DLPACK_MAJOR_VERSION, "it has DLPack version ", managed->version.major, ", not ",
          DLPACK_MAJOR_VERSION);
  return imported(managed, (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0);
}

Tensor from_dlpack(DLManagedTensor* managed) {
  const OpScope scope("from_dlpack");
  require(managed != nullptr, "the pointer is null");
  return imported(managed, false);
}

}  // namespace lacuna
