#include "lacuna/nn/rotary.h"

#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::nn {

using namespace detail;

Rotary::Rotary(const TensorArg& positions, int64_t width, const RotaryOptions& options) {
  const OpScope scope("Rotary", positions);
  require(width > 0 && width % 2 == 0, "the width must be even and positive, not ", width);
  require(options.base > 0 && std::isfinite(options.base), "the base cannot be ", options.base);
  // In float32, the angles of far positions would lose their digits.
  const TensorOptions exact(DType::f64, positions.device());
  require(!options.frequencies.defined() || options.frequencies.shape() == Shape(width / 2), "frequencies must be [",
          width / 2, "], not ", options.frequencies.defined() ? options.frequencies.shape() : Shape());
  const int pair_dim = options.interleaved ? -1 : -2;
  const std::vector<Tensor> tables = fuse_if(pays_to_fuse(positions), [&] {
    const Tensor frequencies =
        options.frequencies.defined()
            ? to(options.frequencies, exact)
            : exp(arange(0, width, 2, exact) * (-std::log(options.base) / static_cast<double>(width)));
    const Tensor angles = unsqueeze(to(positions, exact), -1) * frequencies, cosine = cos(angles), sine = sin(angles);
    const Tensor cosines = stack({cosine, cosine}, pair_dim), sines = stack({-sine, sine}, pair_dim);
    return std::vector{cosines, sines, to(cosines, DType::f32), to(sines, DType::f32)};
  });
  f64_ = {flatten(tables[0], -2), flatten(tables[1], -2)}, f32_ = {flatten(tables[2], -2), flatten(tables[3], -2)};
  if (options.interleaved)
    is_first_ = flatten(expand(eq(arange(2, {DType::i64, positions.device()}), 0), {width / 2, 2}));
}

Tensor Rotary::turned(const Tensor& x, const Tensor& cosines, const Tensor& sines) const {
  const int64_t width = sines.size(-1);
  if (x.size(-1) > width) {
    const std::vector<Tensor> parts = split_with_sizes(x, {width, x.size(-1) - width}, -1);
    return cat({turned(parts[0], cosines, sines), parts[1]}, -1);
  }
  // Reshaping the channels into pairs and back would end a fused kernel.
  const Tensor wide = widened(x);
  const Tensor partners =
      is_first_.defined() ? where(is_first_, roll(wide, -1, -1), roll(wide, 1, -1)) : roll(wide, width / 2, -1);
  return to(wide * cosines + partners * sines, x.dtype());
}

Tensor Rotary::operator()(const TensorArg& x) const {
  const OpScope scope("Rotary", x);
  require_float(x, "x");
  const Table& table = x.dtype() == DType::f64 ? f64_ : f32_;
  const int64_t width = table.sines.size(-1);
  require(x.dim() > 0 && x.size(-1) >= width, "x has shape ", x.shape(), ", but needs at least ", width, " channels");
  const Shape positions = leading(table.sines.shape(), 1);
  require(positions.size() <= 1 || table.sines.dim() == x.dim(), "the positions have shape ", positions, ", but x has ",
          x.shape(), "; give them none of its leading dimensions, or all of them with unsqueeze()");
  require_broadcasts_to(positions, "the tensor of positions", leading(x.shape(), 1));
  require(positions.size() != 1 || positions[0] == x.size(-2), "there is one position, but x has ",
          x.dim() > 1 ? x.size(-2) : 1, " tokens");
  return fuse_if(pays_to_fuse(x), [&] {
    if (x.dim() < 3 || x.strides()[-3] >= x.strides()[-2]) return turned(x, table.cosines, table.sines);
    // The heads of a token stay side by side, so that attention's result needs no copy to be joined.
    const auto by_token = [&](const Tensor& t) {
      return transpose(expand(t, concatenated(leading(x.shape(), 1), -1)), -3, -2);
    };
    return owning(transpose(turned(transpose(x, -3, -2), by_token(table.cosines), by_token(table.sines)), -3, -2));
  });
}

}  // namespace lacuna::nn
