// The division of whole numbers that arithmetic.h declares.

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;

namespace {

struct Division {
  Tensor quotient, remainder;
};

Division divide(const Tensor& a, const Tensor& b) {
  const Tensor dividend = to(a, DType::i64), divisor = to(b, DType::i64), real_divisor = to(b, DType::f64);
  const auto estimate = [&](const Tensor& x) { return to(to(x, DType::f64) / real_divisor, DType::i64); };
  Tensor quotient = estimate(dividend);
  // Beyond 2^53 that is only close, but what it leaves over is small enough to divide again.
  if (a.dtype() == DType::i64) quotient = quotient + estimate(dividend - quotient * divisor);
  quotient = quotient - to(sign(dividend - quotient * divisor) * sign(divisor) < 0, DType::i64);
  return {to(quotient, a.dtype()), to(dividend - quotient * divisor, a.dtype())};
}

void require_whole(const Tensor& a) {
  require_defined(a, "a");
  require(!is_floating_point(a.dtype()) && a.dtype() != DType::boolean, "a must hold whole numbers, but is ", a.dtype(),
          "; for floats use floor(a / b)");
}

Division checked_division(std::string_view name, const TensorArg& a, const Tensor& b) {
  const OpScope scope(name, a);
  require_whole(a);
  require_alike(a, "a", b, "b");
  require(all(b).item<bool>(), "b holds a 0");
  return divide(a, b);
}

Division checked_division(std::string_view name, const TensorArg& a, double b) {
  const OpScope scope(name, a);
  require_whole(a);
  require(b != 0, "b is 0");
  return divide(a, full({}, b, a.options()));
}

}  // namespace

Tensor floor_divide(const TensorArg& a, const Tensor& b) { return checked_division("floor_divide", a, b).quotient; }
Tensor floor_divide(const TensorArg& a, double b) { return checked_division("floor_divide", a, b).quotient; }
Tensor remainder(const TensorArg& a, const Tensor& b) { return checked_division("remainder", a, b).remainder; }
Tensor remainder(const TensorArg& a, double b) { return checked_division("remainder", a, b).remainder; }

}  // namespace lacuna
