#include "lacuna/engine/hooks.h"

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna {

using namespace detail;

HookHandle register_hook(const TensorArg& x, Hook hook) {
  const OpScope scope("register_hook", x);
  require(x.requires_grad(), "this tensor does not require a gradient");
  require(hook != nullptr, "the hook is empty");
  GradSlot& slot = *impl(x).slot;
  if (slot.hooks == nullptr) slot.hooks = std::make_shared<HookList>();
  const std::scoped_lock lock(slot.hooks->mutex);
  HookHandle handle;
  handle.hooks_ = slot.hooks;
  handle.hook_ = slot.hooks->hooks.emplace_back(std::make_shared<const Hook>(std::move(hook)));
  return handle;
}

void HookHandle::remove() {
  const auto list = std::static_pointer_cast<HookList>(hooks_.lock());
  if (list == nullptr) return;
  const std::shared_ptr<const Hook> hook = hook_.lock();
  const std::scoped_lock lock(list->mutex);
  std::erase(list->hooks, hook);
}

Tensor detail::run_hooks(const GradSlot& slot, Tensor gradient) {
  if (slot.hooks == nullptr) return gradient;
  // A copy, since a hook may remove itself.
  const auto hooks = [&] {
    const std::scoped_lock lock(slot.hooks->mutex);
    return slot.hooks->hooks;
  }();
  for (const auto& hook : hooks) {
    const std::uint64_t version = impl(gradient).storage->version;
    const Tensor result = [&] {
      const Override own_errors(current_call(), Call{});
      return (*hook)(gradient);
    }();
    require(impl(gradient).storage->version == version,
            "a hook changed its gradient in place, which other tensors may share; return a new one instead");
    if (!result.defined()) continue;
    require(slot.fits(result), "a hook returned ", Described{result.shape(), result.options()},
            " for a tensor that is ", slot.described());
    gradient = result;
  }
  return gradient;
}

}  // namespace lacuna
