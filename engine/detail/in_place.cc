#include "lacuna/engine/detail/in_place.h"

#include <algorithm>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna::detail {

bool check_write(const Tensor& target, const Tensor& source) {
  TensorImpl& self = impl(target);
  for (int dim = 0; dim < target.dim() && self.numel > 0; ++dim) {
    require(self.strides[dim] != 0 || self.shape[dim] == 1, "the target is expanded along dim ", dim,
            ", so its elements overlap; clone() it first");
  }
  if (const Lent* lent = thread_modes().lent)
    require(std::ranges::count(lent->storages, self.storage.get()) == 0, lent->complaint);
  Trial::writes(target);
  if (!is_grad_enabled() || !is_floating_point(target.dtype())) return false;
  require_current_history(target);
  require_current_history(source);
  if (!target.requires_grad() && !source.requires_grad()) {
    // The target is a constant, but it may share its memory with the result of an op.
    if (!self.is_detached) ++self.storage->rewrites;
    return false;
  }
  require(!target.requires_grad() || !target.is_leaf(),
          "the target is a learnable leaf; change it inside a NoGrad scope, or use the out-of-place op");
  require(!self.is_view, "the target is a view of another tensor, whose gradient would be wrong; ",
          "clone() it first, or use the out-of-place op");
  return true;
}

void overwrite_recorded(const Tensor& target, const Tensor& result) {
  if (target.data_ptr() != result.data_ptr() || target.strides() != result.strides()) copy(target, result);
  note_write(target);
  TensorImpl& self = impl(target);
  const bool retains = self.slot != nullptr && self.slot->retains;
  self.slot = impl(result).slot;
  self.cuts = impl(result).cuts;
  if (self.slot != nullptr) self.slot->retains = retains;
  self.is_detached = false;
  self.storage->last_recorded_rewrite = self.rewrites_seen = ++self.storage->rewrites;
}

void require_current_history(const Tensor& x) {
  if (!x.defined()) return;
  const TensorImpl& self = impl(x);
  if (self.rewrites_seen == self.storage->rewrites || self.is_detached) return;
  require(self.rewrites_seen >= self.storage->last_recorded_rewrite, "a tensor of shape ", self.shape,
          " is a view taken before a recorded in-place op changed its base; take the view again");
  require(x.is_leaf(), "a result of shape ", self.shape,
          " has been changed in place through a constant that shares its memory, which the tape cannot follow");
}

}  // namespace lacuna::detail
