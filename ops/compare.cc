#include "lacuna/ops/compare.h"

#include <cmath>

#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor test(std::string_view name, const TensorArg& caller, Formula formula, Operand a, Operand b) {
  const OpScope scope(name, caller);
  require_defined(caller, "the input");
  // A number is first rounded as the tensor's elements were, so that eq(full(shape, 0.1, bf16), 0.1) holds. One that
  // would become 0 or infinite is left as it is.
  if (caller.dtype() == DType::f16 || caller.dtype() == DType::bf16) {
    for (Operand* side : {&a, &b}) {
      if (side->tensor != nullptr) continue;
      const auto rounded = cloned(tensor(side->number), caller.dtype()).item<double>();
      if (std::isnormal(rounded)) side->number = rounded;
    }
  }
  return evaluate(formula, {a, b}, DType::boolean);
}

Tensor logic(std::string_view name, const TensorArg& a, Formula formula, Operand b) {
  const OpScope scope(name, a);
  require_defined(a, "the input");
  require(a.dtype() == DType::boolean, "the input must be boolean, not ", a.dtype());
  return evaluate(formula, {a, b});
}

}  // namespace

Tensor eq(const TensorArg& a, const Tensor& b) { return test("eq", a, Formula::equal, a, b); }
Tensor ne(const TensorArg& a, const Tensor& b) { return test("ne", a, Formula::unequal, a, b); }
Tensor operator<(const TensorArg& a, const Tensor& b) { return test("<", a, Formula::less, a, b); }
Tensor operator<=(const TensorArg& a, const Tensor& b) { return test("<=", a, Formula::less_or_equal, a, b); }
Tensor operator>(const TensorArg& a, const Tensor& b) { return test(">", a, Formula::less, b, a); }
Tensor operator>=(const TensorArg& a, const Tensor& b) { return test(">=", a, Formula::less_or_equal, b, a); }

Tensor eq(const TensorArg& a, double b) { return test("eq", a, Formula::equal, a, b); }
Tensor ne(const TensorArg& a, double b) { return test("ne", a, Formula::unequal, a, b); }
Tensor operator<(const TensorArg& a, double b) { return test("<", a, Formula::less, a, b); }
Tensor operator<=(const TensorArg& a, double b) { return test("<=", a, Formula::less_or_equal, a, b); }
Tensor operator>(const TensorArg& a, double b) { return test(">", a, Formula::less, b, a); }
Tensor operator>=(const TensorArg& a, double b) { return test(">=", a, Formula::less_or_equal, b, a); }

Tensor isnan(const TensorArg& x) { return test("isnan", x, Formula::not_a_number, x, 0.0); }

Tensor isfinite(const TensorArg& x) { return test("isfinite", x, Formula::finite, x, 0.0); }

Tensor operator&(const TensorArg& a, const Tensor& b) { return logic("&", a, Formula::both, b); }
Tensor operator|(const TensorArg& a, const Tensor& b) { return logic("|", a, Formula::either, b); }
Tensor operator~(const TensorArg& x) { return logic("~", x, Formula::equal, 0.0); }

bool equal(const TensorArg& a, const Tensor& b) {
  const OpScope scope("equal", a);
  require_alike(a, "a", b, "b");
  return a.shape() == b.shape() && all(eq(a, b)).item<bool>();
}

}  // namespace lacuna
