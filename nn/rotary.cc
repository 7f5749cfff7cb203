#include "lacuna/nn/rotary.h"

#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::nn {

using namespace detail;
using std::int64_t;

Rotary::Rotary(const TensorArg& positions, int64_t width, const RotaryOptions& options)
    : pair_dim_(options.interleaved ? -1 : -2) {
  const OpScope scope("Rotary", positions);
  require(width > 0 && width % 2 == 0, "the width must be even and positive, not ", width);
  require(options.base > 0 && std::isfinite(options.base), "the base cannot be ", options.base);
  // In float32, the angles of far positions would lose their digits.
  const TensorOptions exact(DType::f64, positions.device());
  const Tensor frequencies =
      options.frequencies.defined()
          ? to(options.frequencies, exact)
          : exp(arange(0, width, 2, exact) * (-std::log(options.base) / static_cast<double>(width)));
  require(frequencies.shape() == Shape(width / 2), "frequencies must be [", width / 2, "], not ", frequencies.shape());
  const Tensor angles = unsqueeze(to(positions, exact), -1) * frequencies, cosines = cos(angles), sines = sin(angles);
  cosines_ = flatten(stack({cosines, cosines}, pair_dim_), -2);
  sines_ = flatten(stack({-sines, sines}, pair_dim_), -2);
}

Tensor Rotary::operator()(const TensorArg& x) const {
  const OpScope scope("Rotary", x);
  const int64_t width = sines_.size(-1);
  require_float(x, "x");
  require(x.dim() > 0 && x.size(-1) >= width, "x has shape ", x.shape(), ", but needs at least ", width, " channels");
  const Shape positions = leading(sines_.shape(), 1);
  require(positions.size() <= 1 || sines_.dim() == x.dim(), "the positions have shape ", positions, ", but x has ",
          x.shape(), "; give them none of its leading dimensions, or all of them with unsqueeze()");
  require_broadcasts_to(positions, "the tensor of positions", leading(x.shape(), 1));
  require(sines_.dim() != 2 || sines_.size(0) == x.size(-2), "there is one position, but x has ", x.size(-2),
          " tokens");
  if (x.size(-1) > width) return cat({(*this)(slice(x, -1, 0, width)), slice(x, -1, width, x.size(-1))}, -1);
  Shape paired = concatenated(leading(x.shape(), 1), width / 2);
  paired.insert(pair_dim_, 2);
  const Tensor wide = widened(x), partners = flatten(roll(reshape(wide, paired), 1, pair_dim_), -2);
  return to(wide * to(cosines_, wide.dtype()) + partners * to(sines_, wide.dtype()), x.dtype());
}

}  // namespace lacuna::nn
