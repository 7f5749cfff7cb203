#include "lacuna/ops/dropout.h"

#include <algorithm>

#include "lacuna/ops/detail/random_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

DropoutMask DropoutMask::draw(double p, Generator& generator, Device device) {
  if (p == 0) return {};
  mark_numbers({p});
  const auto threshold = static_cast<uint32_t>(std::clamp(p * 0x1p32, 1.0, 0x1p32 - 1));
  return {RandomStream::draw(generator, device), threshold, p == 1 ? 0 : 1 / (1 - p)};
}

Tensor detail::apply_dropout(const Tensor& x, const DropoutMask& mask) {
  if (!mask.drops_any()) return x;
  const Tensor input = packed(x, kernel_dtype(x)), out = empty_like(input);
  if (x.numel() > 0) kernels<RandomKernels>(x.device()).dropout(out, input, x.dim() == 0 ? 1 : x.size(-1), mask);
  return record("dropout", packed(out, x.dtype()), {x}, {},
                [mask](const RuleContext& c) { return Gradients{apply_dropout(c.grad, mask)}; });
}

Tensor dropout(const TensorArg& x, double p, Generator& generator) {
  const OpScope scope("dropout", x);
  require_float(x, "x");
  require_probability(p, "p");
  return apply_dropout(x, DropoutMask::draw(p, generator, x.device()));
}

}  // namespace lacuna
