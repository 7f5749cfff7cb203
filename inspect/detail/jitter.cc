#include "lacuna/inspect/detail/jitter.h"

#include <cmath>

#include "lacuna/inspect/detail/tape_state.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

Jitter::Jitter(const Tape& tape) {
  const auto shake = [this](const Tensor& gradient) {
    const double size = std::exp2(-0.8 * mantissa_digits(gradient.dtype()));  // The last fifth of the digits.
    return gradient * (1 + size * randn(gradient.shape(), generator_, gradient.options()));
  };
  for (Node* node : TapeState::listing_of(tape).nodes) {
    for (GradSlot& output : node->outputs) {
      if (!is_floating_point(output.options.dtype)) continue;
      // A tape does not keep its tensors, but a hook needs only their slots.
      const Tensor stand_in = empty({0});
      impl(stand_in).slot = {node->shared_from_this(), &output};
      hooks_.push_back(register_hook(stand_in, shake));
    }
  }
}

Jitter::~Jitter() {
  for (HookHandle& hook : hooks_) hook.remove();
}

}  // namespace lacuna::detail
