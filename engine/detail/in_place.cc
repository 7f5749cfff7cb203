#include "lacuna/engine/detail/in_place.h"

#include "lacuna/engine/modes.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

bool check_write(const Tensor& target, const Tensor& source) {
  const TensorImpl& self = impl(target);
  for (int dim = 0; dim < target.dim() && self.numel > 0; ++dim) {
    require(self.strides[dim] != 0 || self.shape[dim] == 1, "the target is expanded along dim ", dim,
            ", so its elements overlap; clone() it first");
  }
  if (!is_grad_enabled() || !is_floating_point(target.dtype())) return false;
  require_current_history(source);
  if (!target.requires_grad() && !source.requires_grad()) return false;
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
  self.rewrites_seen = ++self.storage->rewrites;
}

void require_current_history(const Tensor& x) {
  if (!x.defined()) return;
  const TensorImpl& self = impl(x);
  require(self.is_detached || self.rewrites_seen == self.storage->rewrites, "an input of shape ", self.shape,
          " is a view taken before a recorded in-place op changed its base; take the view again");
}

}  // namespace lacuna::detail
