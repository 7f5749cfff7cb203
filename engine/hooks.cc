#include "lacuna/engine/hooks.h"

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

HookHandle register_hook(const TensorArg& x, Hook hook) {
  const OpScope scope("register_hook", x);
  require(x.requires_grad(), "this tensor does not require a gradient");
  require(hook != nullptr, "the hook is empty");
  GradSlot& slot = *impl(x).slot;
  if (slot.hooks == nullptr) slot.hooks = Link::make<HookList>();
  const std::scoped_lock lock(slot.hooks->mutex);
  HookHandle handle;
  handle.hooks_ = slot.hooks;
  handle.hook_ = slot.hooks->hooks.emplace_back(std::make_shared<const Hook>(std::move(hook)));
  // The first call of a checkpoint's function has registered it already.
  after_recomputing([handle]() mutable { handle.remove(); });
  return handle;
}

void HookHandle::remove() {
  const auto list = std::static_pointer_cast<HookList>(hooks_.lock());
  if (list == nullptr) return;
  const std::shared_ptr<const Hook> hook = hook_.lock();
  const std::scoped_lock lock(list->mutex);
  std::erase(list->hooks, hook);
}

std::vector<std::shared_ptr<const Hook>> detail::hooks_of(const GradSlot& slot) {
  if (slot.hooks == nullptr) return {};
  const std::scoped_lock lock(slot.hooks->mutex);
  return slot.hooks->hooks;
}

Tensor detail::run_hooks(const GradSlot& slot, Tensor gradient) {
  for (const auto& hook : hooks_of(slot)) {
    const Tensor result = [&] {
      const Lent lent{"a hook changed its gradient in place, which other tensors may share; return a new one instead",
                      {impl(gradient).storage.get()}};
      const Override lending(thread_modes().lent, &lent);
      const Override own_errors(current_call(), Call{});
      return (*hook)(gradient);
    }();
    if (!result.defined()) continue;
    require(slot.fits(result), "a hook returned ", Described{result.shape(), result.options()},
            " for a tensor that is ", slot.described());
    gradient = result;
  }
  return gradient;
}

}  // namespace lacuna
