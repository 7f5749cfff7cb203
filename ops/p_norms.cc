#include <cfloat>

#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/norm.h"

namespace lacuna {

using namespace detail;

namespace {

/// Beside the square of an eps of this size, the squares that underflow count for nothing.
constexpr double kLeastPlainEps = 1e-12;

void require_order(double p) { require(p > 0, "p must be positive, not ", p); }

/// x^exponent for x >= 0, with a slope of 0 at 0.
Tensor power(const Tensor& x, double exponent) {
  if (exponent == 1) return x;
  const Tensor is_zero = eq(x, 0), safe = where(is_zero, 1, x);
  return where(is_zero, 0, exponent == 0.5 ? sqrt(safe) : pow(safe, exponent));
}

/// The p-th power of the norm along a dimension, or for an infinite p the norm itself.
Tensor total_of(const Tensor& x, double p, int dim, ReduceOptions options = {}) {
  if (std::isinf(p)) return amax(abs(x), dim, options);
  return sum(p == 2 ? pow(x, 2) : power(abs(x), p), dim, options);
}

double root_of(double p) { return std::isinf(p) ? 1 : 1 / p; }

/// The gradient of the rows of a, where `pulls` [..., M, N] is that of the distances over the distances.
Tensor pulled(const Tensor& a, const Tensor& b, const Tensor& pulls) {
  return a * sum(pulls, -1, {.keepdim = true}) - matmul(pulls, b);
}

/// Both have the same leading dimensions, and a compute dtype.
Tensor euclidean(const Tensor& a, const Tensor& b) {
  const Tensor u = alias(packed(a)), v = alias(packed(b)), out = product_of(u, transposed(v, -2, -1), a.dtype());
  if (out.numel() > 0) {
    const Tensor u_squares = packed(total_of(u, 2, -1)), v_squares = packed(total_of(v, 2, -1));
    kernels<NormKernels>(a.device())
        .finish_distances({u.data_ptr(), v.data_ptr(), u_squares.data_ptr(), v_squares.data_ptr(), out.data_ptr(),
                           leading(a.shape(), 2).numel(), a.size(-2), b.size(-2), a.size(-1), a.dtype()});
  }
  return record("cdist", out, {a, b}, {a, b, out}, [](const RuleContext& c) {
    const Tensor pulls = fuse([&] { return c.grad / where(eq(c.saved[2], 0), kInfinity<double>, c.saved[2]); });
    return Gradients{c.needs(0) ? pulled(c.saved[0], c.saved[1], pulls) : Tensor(),
                     c.needs(1) ? pulled(c.saved[1], c.saved[0], transpose(pulls, -2, -1)) : Tensor()};
  });
}

}  // namespace

Tensor normalize(const TensorArg& x, NormalizeOptions options) {
  const OpScope scope("normalize", x);
  require_float(x, "x");
  require_order(options.p);
  require(options.eps >= 0 && options.eps <= FLT_MAX, "eps must be finite and not negative, but is ", options.eps);
  const int dim = wrap_dim(options.dim, x.shape());
  if (x.numel() == 0) return clone(x);
  if (options.p == 2 && options.eps >= kLeastPlainEps && x.device().is_cpu()) {
    // The CPU can see at no cost that no square has overflowed, which spares it half of the ops below.
    const std::vector<Tensor> found = fuse([&] {
      const Tensor wide = widened(x), total = total_of(wide, 2, dim, {.keepdim = true});
      return std::vector{to(wide / sqrt(clamp(total, options.eps * options.eps, kInfinity<double>)), x.dtype()),
                         alias(total)};
    });
    if (std::isfinite(sum(found[1]).item<double>())) return found[0];
  }
  return fuse([&] {
    // In units of the largest element no power overflows, and the total is below 1 only if the norm is below eps.
    const Tensor wide = widened(x), largest = amax(abs(alias(wide)), dim, {.keepdim = true});
    const Tensor scaled = wide / clamp(largest, options.eps, x.dtype() == DType::f64 ? DBL_MAX : FLT_MAX);
    const Tensor total = clamp(total_of(scaled, options.p, dim, {.keepdim = true}), 1, kInfinity<double>);
    return to(scaled * (options.p == 2 ? rsqrt(total) : pow(total, -root_of(options.p))), x.dtype());
  });
}

Tensor cdist(const TensorArg& a, const Tensor& b, double p) {
  const OpScope scope("cdist", a);
  require_float(a, "a");
  require_alike(a, "a", b, "b");
  require_order(p);
  require(a.dim() >= 2 && b.dim() >= 2 && a.size(-1) == b.size(-1), "shapes ", a.shape(), " and ", b.shape(),
          " are not [..., M, width] and [..., N, width]");
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  if (p == 2 || a.size(-1) == 0) {
    const auto whole = [&](const Tensor& x) {
      return leading(x.shape(), 2) == batch ? widened(x) : expand(widened(x), concatenated(batch, {-1, -1}));
    };
    return to(euclidean(whole(a), whole(b)), a.dtype());
  }
  // The differences are never written.
  return fuse([&] {
    return to(power(total_of(unsqueeze(widened(a), -2) - unsqueeze(widened(b), -3), p, -1), root_of(p)), a.dtype());
  });
}

}  // namespace lacuna
