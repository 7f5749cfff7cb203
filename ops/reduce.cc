#include "lacuna/ops/reduce.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <optional>

#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/count_kernels.h"
#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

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

DType reduced_as(const Tensor& x) { return is_floating_point(x.dtype()) ? kernel_dtype(x) : DType::i64; }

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

  /// The dimensions from the first to the last that has several elements to combine.
  std::pair<int, int> span() const {
    int first = 0, last = static_cast<int>(input.size());
    while (last > 0 && kept[last - 1] == input[last - 1]) --last;
    while (first < last && kept[first] == input[first]) ++first;
    return {first, last};
  }

  /// If the reduced dimensions lie apart, the reduction of the last few, after which little is left to move.
  std::optional<Reducing> first_stage(const Tensor& x) const {
    constexpr int64_t kLeast = 16;
    const auto [first, last] = span();
    if (product(input, first, last) == count || !x.is_contiguous()) return {};
    Dims neighbours;
    for (int dim = last - 1; reduces[dim]; --dim) neighbours.push_back(dim);
    const Reducing stage(x, neighbours, true);
    return stage.count < kLeast ? std::nullopt : std::optional(stage);
  }

  /// This reduction, of what a first stage has left.
  Reducing after(const Reducing& stage) const {
    Reducing rest = *this;
    rest.input = stage.kept, rest.count /= stage.count;
    return rest;
  }

  /// x as [outer, count, inner]. Reduced dimensions that are not neighbours are first moved behind the others.
  Tensor three_dimensional(const Tensor& x) const {
    const auto [first, last] = span();
    if (const int64_t outer = product(input, 0, first); product(input, first, last) == count)
      return packed(reshaped(x, {outer, count, kept.numel() / outer}));
    Dims order;
    for (const bool reduced : {false, true}) {
      for (int dim = 0; dim < x.dim(); ++dim) {
        if (reduces[dim] == reduced) order.push_back(dim);
      }
    }
    return packed(reshaped(permuted(x, order), {kept.numel(), count, 1}));
  }

  void require_elements() const { require(count > 0, "shape ", input, " has no elements along a reduced dimension"); }

  /// The result has x's compute dtype.
  Tensor apply(Combine how, const Tensor& x) const {
    if (how != Combine::sum) require_elements();
    if (x.numel() == 0) return zeros(output, {compute_dtype(x.dtype()), x.device()});
    if (OpTracer* tracer = tracer_for(x.numel())) return tracer->reduce(how, x, reduces, output);
    if (const auto stage = first_stage(x)) return after(*stage).apply(how, stage->apply(how, x));
    const DType dtype = x.dtype() == DType::boolean && how == Combine::sum ? x.dtype() : reduced_as(x);
    const Buffer reduced = kernels<ReduceKernels>(x.device()).reduce(how, packed(three_dimensional(x), dtype));
    return owning(reshaped(reduced.tensor(), output));
  }

  /// The sum of floats divided by a number, in their compute dtype. It overflows only if that quotient does.
  Tensor divided_sum(const Tensor& x, double divisor) const {
    if (x.numel() == 0) return full(output, divisor == 0 ? NAN : 0, {compute_dtype(x.dtype()), x.device()});
    if (is_tracing()) {
      const double unit = 1 / static_cast<double>(std::bit_ceil(static_cast<uint64_t>(count)));
      const Tensor total = apply(Combine::sum, evaluate(Formula::multiply, {x, unit}, compute_dtype(x.dtype())));
      return evaluate(Formula::divide, {total, divisor * unit});
    }
    if (const auto stage = first_stage(x)) {
      const auto terms = static_cast<double>(stage->count);
      return after(*stage).divided_sum(stage->divided_sum(x, terms), divisor / terms);
    }
    const auto quotient = [&](const Tensor& terms, double by) {
      const Buffer result =
          kernels<ReduceKernels>(x.device()).divided_sum(packed(three_dimensional(terms), kernel_dtype(x)), by);
      return owning(reshaped(result.tensor(), output));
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
    return fuse_over(c.saved[0], [&] {
      const Tensor winners = eq(c.saved[0], reshape(c.saved[1], shapes.kept)) | isnan(c.saved[0]);
      const DType wide = compute_dtype(c.grad.dtype());
      const Tensor share = to(reshape(c.grad, shapes.kept), wide) / sum(to(winners, wide), dims, {.keepdim = true});
      return Gradients{where(winners, to(share, c.grad.dtype()), 0)};
    });
  });
}

Tensor position_of_extreme(std::string_view name, const TensorArg& x, const Dims& dims, ReduceOptions options,
                           Combine how) {
  const OpScope scope(name, x);
  const Reducing shapes(x, dims, options.keepdim);
  shapes.require_elements();
  if (x.numel() == 0) return empty(shapes.output, {DType::i64, x.device()});
  const Buffer places =
      kernels<ReduceKernels>(x.device()).find(how, packed(shapes.three_dimensional(x), reduced_as(x)));
  return owning(reshaped(places.tensor(), shapes.output));
}

Tensor running_sums(const Tensor& x, int dim, bool backwards) {
  const Tensor terms = packed(x, reduced_as(x)), sums = empty_like(terms);
  if (x.numel() > 0) {
    const Shape lines(product(x.shape(), 0, dim), x.size(dim), product(x.shape(), dim + 1, x.dim()));
    kernels<CountKernels>(x.device()).scan(sums, reshaped(terms, lines), backwards);
  }
  return record("cumsum", is_floating_point(x.dtype()) ? packed(sums, x.dtype()) : sums, {x}, {},
                [dim, backwards](const RuleContext& c) { return Gradients{running_sums(c.grad, dim, !backwards)}; });
}

Tensor count_nonzero(const Tensor& x, const Dims& dims, ReduceOptions options) {
  return sum(x.dtype() == DType::boolean ? x : ne(x, 0), dims, options);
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
    out = in_dtype_of(x, has_doubt ? shapes.divided_sum(x, 1) : out);
  }
  return record("sum", out, {x}, {}, [shapes](const RuleContext& c) { return Gradients{shapes.spread(c.grad)}; });
}

Tensor mean(const TensorArg& x) { return mean(x, {}); }

Tensor mean(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("mean", x);
  require_float(x, "x");
  const Reducing shapes(x, dims, options.keepdim);
  const auto count = static_cast<double>(shapes.count);
  return record("mean", in_dtype_of(x, shapes.divided_sum(x, count)), {x}, {},
                [shapes, count](const RuleContext& c) { return Gradients{shapes.spread(c.grad / count)}; });
}

Tensor var(const TensorArg& x, const Dims& dims, VarianceOptions options) {
  const OpScope scope("var", x);
  require_float(x, "x");
  const Reducing shapes(x, dims, options.keepdim);
  const auto count = static_cast<double>(shapes.count);
  const double largest = x.dtype() == DType::f64 ? DBL_MAX : FLT_MAX;
  const double divisor = std::max(count - options.correction, 0.0), unit = headroom(divisor);
  const Tensor values = alias(x);
  const std::vector<Tensor> found = fuse_over(x, [&] {
    const Tensor scaled = widened(values) * unit, centre = mean(scaled, dims, {.keepdim = true}),
                 gaps = scaled - centre;
    // The second term takes off what rounding the centre left. It overflows only if the first does.
    const Tensor total = sum(gaps, dims, {.keepdim = true}), residual = total / std::max(count, 1.0);
    const Tensor squares = relu(sum(gaps * gaps, dims, {.keepdim = true}) - clamp(total * residual, 0, largest));
    return std::vector{to(squares / (divisor * unit * unit), x.dtype()), centre, residual};
  });
  const auto rule = [dims, divisor, unit](const RuleContext& c) {
    const auto centred = [&](const Tensor& of) { return of - mean(of, dims, {.keepdim = true}); };
    return Gradients{fuse_over(c.saved[0], [&] {
      const Tensor scaled = widened(c.saved[0]) * unit, grad = reshape(widened(c.grad), c.saved[1].shape());
      const Tensor gaps = is_grad_enabled() ? centred(centred(scaled)) : scaled - c.saved[1] - c.saved[2];
      return to(gaps * (grad / (divisor * unit / 2)), c.grad.dtype());
    })};
  };
  return record("var", owning(reshaped(found[0], shapes.output)), {x}, {x, found[1], found[2]}, rule);
}

Tensor logsumexp(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("logsumexp", x);
  require_float(x, "x");
  const Reducing shapes(x, dims, options.keepdim);
  return fuse_over(x, [&] {
    const Tensor wide = widened(x);
    const Tensor top = shapes.count == 0 ? zeros(shapes.output, wide.options()) : shapes.apply(Combine::max, x);
    const Tensor shift = where(isfinite(top), top, 0);
    const Tensor total = sum(exp(wide - reshape(shift, shapes.kept)), dims, options);
    // A sum of nothing gives -inf and a zero gradient.
    const Tensor is_empty = eq(total, 0);
    return to(where(is_empty, -kInfinity<double>, log(where(is_empty, 1, total)) + shift), x.dtype());
  });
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
  return running_sums(x, wrap_dim(dim, x.shape()), false);
}

Tensor all(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("all", x);
  require_defined(x, "the input");
  return eq(count_nonzero(x, dims, options), static_cast<double>(Reducing(x, dims, false).count));
}

Tensor any(const TensorArg& x, const Dims& dims, ReduceOptions options) {
  const OpScope scope("any", x);
  require_defined(x, "the input");
  return ne(count_nonzero(x, dims, options), 0);
}

}  // namespace lacuna
