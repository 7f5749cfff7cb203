#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/recycling.h"
#include "lacuna/tensor/detail/tracer.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// A coarse clock, which moves on when a checkpoint or a CapturedStep calls its function. It tells the memory that the
/// function made from the memory that it found.
extern constinit std::atomic<uint64_t> current_epoch;
inline uint64_t begin_epoch() { return ++current_epoch; }

/// The memory that a tensor and its views share.
class Storage {
 public:
  Storage(Device device, int64_t size)
      : bytes(size),
        in_place_(device.is_cpu() && size <= kSmall && !memory_checks_enabled()),
        allocation_(in_place_ ? Allocation() : Allocation(device, size)) {}

  /// Memory that belongs to someone else, and stays valid while `owner` lives. None of its bytes count as ours.
  Storage(void* data, std::shared_ptr<void> owner) : bytes(0), in_place_(false), allocation_(data, std::move(owner)) {}

  Storage(int64_t size, std::unique_ptr<Deferred> result)
      : bytes(size), deferred(std::move(result)), in_place_(false) {}

  std::byte* data() {
    Storage& own = deferred == nullptr ? *this : deferred->memory();
    return own.in_place_ ? own.small_.data() : static_cast<std::byte*>(own.allocation_.data());
  }

  bool is_in_an_arena() const {
    return (deferred == nullptr ? *this : deferred->memory()).allocation_.is_in_an_arena();
  }
  /// Whether an op inside fuse() has yet to compute it.
  bool is_pending() const { return deferred != nullptr && deferred->is_pending(); }

  void count_write() {
    ++version;
    written_in = current_epoch.load();
  }

  const int64_t bytes;
  const std::unique_ptr<Deferred> deferred;
  /// Counts writes in place, so that a node can tell that a tensor it saved has changed.
  std::atomic<uint64_t> version{0};
  /// Counts those that the tape should know of, and gives the number of the last that it recorded. They leave older
  /// aliases with a history that no longer fits their values.
  std::atomic<uint64_t> rewrites{0}, last_recorded_rewrite{0};
  /// Epochs.
  const uint64_t made_in = current_epoch;
  std::atomic<uint64_t> written_in{0};

 private:
  // Scalars skip the allocator and its lock.
  static constexpr int64_t kSmall = 16;
  bool in_place_;
  alignas(kSmall) std::array<std::byte, kSmall> small_{};
  Allocation allocation_;
};

struct Cuts;
struct HookList;
struct Node;
struct TensorImpl;

/// Prints as "[2, 3] f32 on cpu".
struct Described {
  Shape shape;
  TensorOptions options;
};
std::ostream& operator<<(std::ostream& stream, const Described& described);

/// Where the gradient of one differentiable tensor arrives. A non-leaf's slot lives inside the node that produced it,
/// and a pointer to the slot owns that node.
struct GradSlot {
  /// Of a leaf. Module::to gives a parameter a new slot, and leaves the old one replaced.
  enum class State : char { learnable, frozen, replaced };

  GradSlot(const TensorImpl& tensor, Node* node);

  bool fits(const Tensor& gradient) const;
  Described described() const { return {shape, options}; }
  /// `grad`, under its lock.
  Tensor gradient() const;
  void set_gradient(Tensor gradient);

  Shape shape;
  TensorOptions options;
  Node* producer;  ///< Null for a leaf.
  /// Each leaf takes one of the 64 bits, in turn, and a result has those of its inputs. It only serves explanations.
  uint64_t leaves = 0;
  State state = State::learnable;
  bool retains = false;
  Tensor grad;  ///< Guarded by grad_mutex().
  std::shared_ptr<HookList> hooks;
};

std::mutex& grad_mutex(const GradSlot& slot);

struct TensorImpl {
  const std::shared_ptr<GradSlot>& own_slot() const { return slot != nullptr ? slot : frozen_slot; }

  std::shared_ptr<Storage> storage;
  int64_t offset = 0;  ///< In elements.
  Shape shape;
  Shape strides;
  int64_t numel = 0;
  TensorOptions options;
  std::shared_ptr<GradSlot> slot;  ///< Null unless a gradient is required.
  bool is_view = false;
  /// Made by detach(), or a view of such a tensor: a constant on purpose, whatever is recorded on its storage later.
  bool is_detached = false;
  uint64_t rewrites_seen = 0;
  std::shared_ptr<const Cuts> cuts = nullptr;
  std::shared_ptr<GradSlot> frozen_slot = nullptr;  ///< Where a leaf's slot waits while it is frozen.
};

inline GradSlot::GradSlot(const TensorImpl& tensor, Node* node)
    : shape(tensor.shape), options(tensor.options), producer(node) {}

struct TensorAccess {
  static TensorImpl& impl(const Tensor& tensor) {
    require(tensor.defined(), "the tensor is undefined");
    return *tensor.impl_;
  }
  static Tensor wrap(std::shared_ptr<TensorImpl> impl) {
    Tensor tensor;
    tensor.impl_ = std::move(impl);
    return tensor;
  }
  static Tensor wrap(const TensorImpl& impl) { return wrap(make_recycled<TensorImpl>(impl)); }
  static Tensor wrap(TensorImpl&& impl) { return wrap(make_recycled<TensorImpl>(std::move(impl))); }
  static std::weak_ptr<const void> owner(const Tensor& tensor) { return tensor.impl_; }
  static int64_t handles(const Tensor& tensor) { return tensor.impl_.use_count(); }
  static bool is_only_handle(const Tensor& tensor) { return handles(tensor) == 1; }
};

inline TensorImpl& impl(const Tensor& tensor) { return TensorAccess::impl(tensor); }

/// Makes x the only handle to its TensorImpl, which may then be changed.
inline TensorImpl& unshared(Tensor& x) {
  if (!TensorAccess::is_only_handle(x)) x = TensorAccess::wrap(impl(x));
  return impl(x);
}

/// empty(), for a shape whose count of elements is known.
Tensor allocate(const Shape& shape, int64_t numel, TensorOptions options);
/// A contiguous tensor that gets its memory when someone asks for the address.
Tensor deferred_tensor(const Shape& shape, TensorOptions options, std::unique_ptr<Deferred> result);

}  // namespace lacuna::detail
