#pragma once

#include <functional>
#include <memory>
#include <type_traits>

#include "lacuna/tensor/call.h"

namespace lacuna {

class HookHandle;
using Hook = std::function<Tensor(const Tensor& gradient)>;

/// Calls the hook once in each walk, with the complete gradient of x: for a leaf, straight after its last use.
/// What it returns takes the gradient's place, unless that is undefined. It must not change the gradient in place, nor
/// capture x, which would then never be freed.
HookHandle register_hook(const TensorArg& x, Hook hook);

/// A hook stays until it is removed, whatever becomes of its handle.
class HookHandle {
 public:
  void remove();

 private:
  friend HookHandle register_hook(const TensorArg& x, Hook hook);

  std::weak_ptr<void> hooks_;
  std::weak_ptr<const Hook> hook_;
};

/// For a hook that only looks.
template <class Observer>
  requires std::is_void_v<std::invoke_result_t<Observer&, const Tensor&>>
HookHandle register_hook(const TensorArg& x, Observer observer) {
  return register_hook(x, Hook([observer](const Tensor& gradient) mutable {
                         observer(gradient);
                         return Tensor();
                       }));
}

}  // namespace lacuna
