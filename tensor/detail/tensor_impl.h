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
#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// The memory that a tensor and its views share.
class Storage {
 public:
  Storage(Device device, std::int64_t size)
      : bytes(size),
        in_place_(device.is_cpu() && size <= kSmall && !memory_checks_enabled()),
        allocation_(in_place_ ? Allocation() : Allocation(device, size)) {}

  /// Memory that belongs to someone else, and stays valid while `owner` lives. None of its bytes count as ours.
  Storage(void* data, std::shared_ptr<void> owner) : bytes(0), in_place_(false), allocation_(data, std::move(owner)) {}

  std::byte* data() { return in_place_ ? small_.data() : static_cast<std::byte*>(allocation_.data()); }

  bool is_from(const Arena& arena) const { return allocation_.is_from(arena); }

  const std::int64_t bytes;
  /// Counts writes in place, so that a node can tell that a tensor it saved has changed.
  std::atomic<std::uint64_t> version{0};
  /// Counts the recorded ones among them, which leave older aliases with a history that no longer fits their values.
  std::uint64_t rewrites = 0;

 private:
  // Scalars skip the allocator and its lock.
  static constexpr std::int64_t kSmall = 16;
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
  GradSlot(const TensorImpl& tensor, Node* node, std::uint64_t leaves_behind);

  bool fits(const Tensor& gradient) const;
  Described described() const { return {shape, options}; }

  Shape shape;
  TensorOptions options;
  Node* producer;  ///< Null for a leaf.
  /// Each leaf takes one of the 64 bits, in turn, and a result has those of its inputs. It only serves explanations.
  std::uint64_t leaves;
  bool retains = false;
  Tensor grad;  ///< Guarded by grad_mutex().
  std::shared_ptr<HookList> hooks;
};

std::mutex& grad_mutex(const GradSlot& slot);

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  std::int64_t offset = 0;  ///< In elements.
  Shape shape;
  Shape strides;
  std::int64_t numel = 0;
  TensorOptions options;
  std::shared_ptr<GradSlot> slot;  ///< Null unless a gradient is required.
  bool is_view = false;
  /// Made by detach(), or a view of such a tensor: a constant on purpose, whatever is recorded on its storage later.
  bool is_detached = false;
  std::uint64_t rewrites_seen = 0;
  std::shared_ptr<const Cuts> cuts = nullptr;
};

inline GradSlot::GradSlot(const TensorImpl& tensor, Node* node, std::uint64_t leaves_behind)
    : shape(tensor.shape), options(tensor.options), producer(node), leaves(leaves_behind) {}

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
  static bool is_only_handle(const Tensor& tensor) { return tensor.impl_.use_count() == 1; }
};

inline TensorImpl& impl(const Tensor& tensor) { return TensorAccess::impl(tensor); }

/// empty(), for a shape whose count of elements is known.
Tensor allocate(const Shape& shape, std::int64_t numel, TensorOptions options);

}  // namespace lacuna::detail
