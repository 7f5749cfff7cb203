#include "lacuna/ops/reduce.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/op_tracer.h"
#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

/// For a contiguous tensor in a floating-point compute dtype. A GPU's values are not known without waiting.
bool is_known_finite(const Tensor& x) {
  if (x.device().is_cuda() || x.numel() == 0) return false;
  if (x.numel() > 1)
    return is_known_finite(ReduceKernels::cpu.reduce(Combine::sum, reshaped(x, {1, x.numel(), 1})).tensor());
  return with_real_type(x.dtype(), [&]<class T>() { return std::isfinite(*elements<T>(x)); });
}

Tensor in_dtype_of(const Tensor& x, const Tensor& result) {
  return result.dtype() == x.dtype() ? result : converted(result, x.options());
}

/// The shapes of one reduction.
struct Reducing {
  Reducing(const Tensor& x, const Dims& dims, bool keepdim) : input(x.shape()), kept(input) {
    for (const int64_t dim : dims) {
      require(!reduces[wrap_dim(dim, input)], "dims ", dims, " list a dimension twice");
      reduces.set(wrap_dim(dim, input));
    }
    for (int dim = 0; dim < x.dim(); ++dim) {
      reduces[dim] = reduces[dim] || dims.empty();
      if (reduces[dim]) count *= std::exchange(kept[dim], 1);
      if (keepdim || !reduces[dim]) output.push_back(kept[dim]);
    }
  }

  /// x as [outer, count, inner]. Reduced dimensions that are not neighbours are first moved behind the others.
  Tensor three_dimensional(const Tensor& x) const {
    const int first = std::countr_zero(reduces.to_ulong());
    const int64_t outer = product(input, 0, std::min(first, x.dim()));
    int last = x.dim();
    while (last > first && !reduces[last - 1]) --last;
    if (last < first || product(input, first, last) == count)
      return packed(reshaped(x, {outer, count, kept.numel() / outer}));
    Shape shape, strides;
    for (const bool reduced : {false, true}) {
      for (int dim = 0; dim < x.dim(); ++dim) {
        if (reduces[dim] != reduced) continue;
        shape.push_back(input[dim]);
        strides.push_back(x.strides()[dim]);
      }
    }
    return packed(reshaped(view(x, shape, strides), {kept.numel(), count, 1}));
  }

  /// The result has x's compute dtype.
  Tensor apply(Combine how, const Tensor& x) const {
    require(how == Combine::sum || count > 0, "shape ", input, " has no elements along a reduced dimension");
    if (x.numel() == 0) return zeros(output, {compute_dtype(x.dtype()), x.device()});
    if (OpTracer* tracer = tracer_for(x.numel())) return tracer->reduce(how, x, reduces, output);
    const DType dtype = is_floating_point(x.dtype()) ? kernel_dtype(x) : DType::i64;
    const Buffer reduced = kernels<ReduceKernels>(x.device()).reduce(how, packed(three_dimensional(x), dtype));
    return owning(reshaped(reduced.tensor(), output));
  }

  /// The sum of floats divided by a number, in their dtype. It overflows only if that quotient does.
  Tensor divided_sum(const Tensor& x, double divisor) const {
    if (x.numel() == 0) return full(output, divisor == 0 ? NAN : 0, x.options());
    if (is_tracing()) {
      const double unit = 1 / static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(count)));
      const Tensor total = apply(Combine::sum, evaluate(Formula::multiply, {x, unit}, compute_dtype(x.dtype())));
      return evaluate(Formula::divide, {total, divisor * unit}, x.dtype());
    }
    const auto quotient = [&](const Tensor& terms, double by) {
      const Buffer result =
          kernels<ReduceKernels>(x.device()).divided_sum(packed(three_dimensional(terms), kernel_dtype(x)), by);
      return owning(packed(reshaped(result.tensor(), output), x.dtype()));
    };
    Tensor plain = quotient(x, divisor);
    if (x.dtype() != DType::f64 || is_known_finite(plain)) return plain;
    constexpr double kUnit = 0x1p-64;
    return where(isfinite(plain), plain, quotient(evaluate(Formula::multiply, {x, kUnit}), divisor * kUnit));
  }

  Tensor spread(const Tensor& result) const { return expand(reshape(result, kept), input); }

  Shape input, kept, output;
  DimSet reduces;
  int64_t count = 1;
};

Tensor extreme(std::string_view name, const TensorArg& x, const Dims& dims, ReduceOptions options, Combine how) {
  const OpScope scope(name, x);
  const Reducing shapes(x, dims, options.keepdim);
  const Tensor out = in_dtype_of(x, shapes.apply(how, x));
  return record(name, out, {x}, {x, out}, [shapes, dims](const RuleContext& c) {
    const Tensor winners = eq(c.saved[0], reshape(c.saved[1], shapes.kept)) | isnan(c.saved[0]);
    const DType wide = compute_dtype(c.grad.dtype());
    const Tensor share = to(reshape(c.grad, shapes.kept), wide) / to(sum(winners, dims, {.keepdim = true}), wide);
    return Gradients{where(winners, to(share, c.grad.dtype()), 0)};
  });
}

Tensor position_of_extreme(std::string_view name, const TensorArg& x, const Dims& dims, ReduceOptions options,
                           Combine how) {
  const OpScope scope(name, x);
  const Reducing shapes(x, dims, options.keepdim);
  const Tensor best = reshaped(in_dtype_of(x, shapes.apply(how, x)), shapes.kept);
  Shape reduced_only = shapes.input;
  for (int dim = 0; dim < x.dim(); ++dim) reduced_only[dim] = shapes.reduces[dim] ? x.size(dim) : 1;
  const Tensor positions = reshaped(arange(shapes.count, {DType::i64, x.device()}), reduced_only);
  return shapes.apply(Combine::min, where(eq(x, best) | isnan(x), positions, static_cast<double>(shapes.count)));
}

/// In place. The sums of pairs are scanned first, which takes linear work, and keeps rounding from drifting.
void scan(const Tensor& x, int dim) {
  const int64_t size = x.size(dim);
  if (size < 2) return;
  const Tensor odd = slice(x, dim, 1, size, 2), even = slice(x, dim, 2, size, 2);
  add_into(odd, odd, slice(x, dim, 0, size - 1, 2));
  scan(odd, dim);
  add_into(even, even, narrowed(odd, dim, 0, even.size(dim)));
}

}  // namespace

Tensor sum(const TensorArg& x) { return sum(x, {}); }

Tensor sum(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("sum", x);
  const Reducing shapes(x, dims, options.keepdim);
  Tensor out = shapes.apply(Combine::sum, x);
  if (is_floating_point(x.dtype())) {
    // The CPU can see without waiting whether a part of the sum may have overflowed.
    const bool has_doubt = x.device().is_cpu() && !is_tracing() && !is_known_finite(out);
    out = has_doubt ? shapes.divided_sum(x, 1) : in_dtype_of(x, out);
  }
  return record("sum", out, {x}, {}, [shapes](const RuleContext& c) { return Gradients{shapes.spread(c.grad)}; });
}

Tensor mean(const TensorArg& x) { return mean(x, {}); }

Tensor mean(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("mean", x);
  require_float(x, "x");
  const Reducing shapes(x, dims, options.keepdim);
  const auto count = static_cast<double>(shapes.count);
  return record("mean", shapes.divided_sum(x, count), {x}, {},
                [shapes, count](const RuleContext& c) { return Gradients{shapes.spread(c.grad / count)}; });
}

Tensor var(const TensorArg& x, const Dims& dims, VarianceOptions options) {
  const OpScope scope("var", x);
  require_float(x, "x");
  const auto count = static_cast<double>(Reducing(x, dims, options.keepdim).count);
  const double divisor = std::max(count - options.correction, 0.0), unit = headroom(divisor);
  const auto centred = [&](const Tensor& values) { return values - mean(values, dims, {.keepdim = true}); };
  // The second centring takes off what rounding the first mean left.
  const Tensor squares = sum(pow(centred(centred(widened(x) * unit)), 2), dims, {.keepdim = options.keepdim});
  return to(squares / (divisor * unit * unit), x.dtype());
}

Tensor logsumexp(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("logsumexp", x);
  require_float(x, "x");
  const Reducing shapes(x, dims, options.keepdim);
  const Tensor wide = to(x, compute_dtype(x.dtype()));
  const Tensor top = shapes.count == 0 ? zeros(shapes.output, wide.options()) : shapes.apply(Combine::max, x);
  const Tensor shift = where(isfinite(top), top, 0);
  const Tensor total = sum(exp(wide - reshape(shift, shapes.kept)), dims, options);
  // A sum of nothing gives -inf and a zero gradient.
  const Tensor is_empty = eq(total, 0);
  return to(where(is_empty, -kInfinity<double>, log(where(is_empty, 1, total)) + shift), x.dtype());
}

Tensor amax(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  return extreme("amax", x, dims, options, Combine::max);
}
Tensor amin(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  return extreme("amin", x, dims, options, Combine::min);
}
Tensor argmax(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  return position_of_extreme("argmax", x, dims, options, Combine::max);
}
Tensor argmin(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  return position_of_extreme("argmin", x, dims, options, Combine::min);
}

Tensor cumsum(const TensorArg& x, int dim) {
  const OpScope scope("cumsum", x);
  const Tensor sums = cloned(x, {compute_dtype(x.dtype()), x.device()});
  scan(sums, wrap_dim(dim, x.shape()));
  return record("cumsum", is_floating_point(x.dtype()) ? packed(sums, x.dtype()) : sums, {x}, {},
                [dim](const RuleContext& c) { return Gradients{flip(cumsum(flip(c.grad, dim), dim), dim)}; });
}

Tensor all(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("all", x);
  return eq(sum(eq(x, 0), dims, options), 0);
}

Tensor any(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("any", x);
  return ne(sum(ne(x, 0), dims, options), 0);
}

}  // namespace lacuna
