#include "lacuna/ops/detail/formulas.h"

#include <cmath>

#include "lacuna/ops/cpu/formula_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/formulas.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class Mask, class V>
HWY_INLINE V pick(Mask test, V yes, V no) {
  return hn::IfThenElse(test, yes, no);
}

/// For the functions whose vector forms hold only on part of the line, and that training loops seldom call.
template <class V, class Function, class T = hn::TFromV<V>>
V lane_by_lane(V a, V b, Function function) {
  T first[kLanes<T>];
  T second[kLanes<T>];
  hn::StoreU(a, Tag<T>(), first);
  hn::StoreU(b, Tag<T>(), second);
  for (int64_t i = 0; i < kLanes<T>; ++i) first[i] = function(first[i], second[i]);
  return hn::LoadU(Tag<T>(), first);
}

#define LACUNA_FROM_LIBM(name)                                                             \
  template <class V>                                                                       \
  V name(V x) {                                                                            \
    return lane_by_lane(x, x, [](auto lane, auto /*unused*/) { return std::name(lane); }); \
  }
LACUNA_FROM_LIBM(cos)
LACUNA_FROM_LIBM(erf)
LACUNA_FROM_LIBM(erfc)
LACUNA_FROM_LIBM(expm1)
LACUNA_FROM_LIBM(log)
LACUNA_FROM_LIBM(log1p)
LACUNA_FROM_LIBM(sin)
#undef LACUNA_FROM_LIBM

template <class V>
V pow(V base, V exponent) {
  return lane_by_lane(base, exponent, [](auto x, auto y) { return std::pow(x, y); });
}

template <class V>
HWY_INLINE V sqrt(V x) {
  return hn::Sqrt(x);
}

template <class V>
HWY_INLINE V tanh(V x) {
  return pick(hn::IsNaN(x), x, hn::Tanh(hn::DFromV<V>(), x));
}

template <class V, class T = hn::TFromV<V>>
HWY_INLINE V bell(V x) {
  return exp_nonpositive(splat<T>(-0.5) * x * x);
}

HWY_INLINE Vec<double> normal_cdf(Vec<double> x) { return splat(0.5) * erfc(x * splat(-0.7071067811865476)); }

/// Abramowitz and Stegun's formula 26.2.17, whose error of 7.5e-8 is about that of rounding to float32.
HWY_INLINE Vec<float> normal_cdf(Vec<float> x) {
  const Vec<float> t = splat(1.0F) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1.0F));
  Vec<float> series = splat(1.330274429F);
  HWY_UNROLL(4)
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, splat(term));
  }
  const Vec<float> tail = series * t * splat(0.39894228F) * bell(x);
  return pick(x < splat(0.0F), tail, splat(1.0F) - tail);
}

template <class V, class T = hn::TFromV<V>>
HWY_INLINE V logistic(V x) {
  const V small = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return pick(x < splat<T>(0), small, splat<T>(1)) / (splat<T>(1) + small);
}

#define N(x) splat<T>(x)
#define LACUNA_BLOCK_FUNCTION(name, expression)                                                              \
  template <class T>                                                                                         \
  void name##_block(T* out, const T* first, const T* second, const T* third, int64_t count) {                \
    for (int64_t i = 0; i < count; i += kLanes<T>) {                                                         \
      [[maybe_unused]] const Vec<T> a = hn::LoadU(Tag<T>(), first + i), b = hn::LoadU(Tag<T>(), second + i), \
                                    c = hn::LoadU(Tag<T>(), third + i);                                      \
      hn::StoreU(expression, Tag<T>(), out + i);                                                             \
    }                                                                                                        \
  }
LACUNA_EXACT_FORMULAS(LACUNA_BLOCK_FUNCTION)
LACUNA_REAL_FORMULAS(LACUNA_BLOCK_FUNCTION)
#undef LACUNA_BLOCK_FUNCTION
#undef N

template <class T>
cpu::BlockFunction<T> block_function(Formula formula) {
#define LACUNA_ADDRESS(name, expression) name##_block<T>,
  if constexpr (std::is_integral_v<T>) {
    static constexpr cpu::BlockFunction<T> kTable[] = {LACUNA_EXACT_FORMULAS(LACUNA_ADDRESS)};
    return kTable[static_cast<int>(formula)];
  } else {
    static constexpr cpu::BlockFunction<T> kTable[] = {LACUNA_EXACT_FORMULAS(LACUNA_ADDRESS)
                                                           LACUNA_REAL_FORMULAS(LACUNA_ADDRESS)};
    return kTable[static_cast<int>(formula)];
  }
#undef LACUNA_ADDRESS
}

cpu::AnyBlockFunction any_block_function(Formula formula, DType dtype) {
  return with_compute_type(
      dtype, [&]<class T>() { return reinterpret_cast<cpu::AnyBlockFunction>(block_function<T>(formula)); });
}

void evaluate_formula(Formula formula, const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { cpu::map<T>(layout, block_function<T>(formula)); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(any_block_function);
cpu::AnyBlockFunction cpu::formula_block(Formula formula, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(any_block_function)(formula, dtype);
}

HWY_EXPORT(evaluate_formula);
constinit const FormulaKernels FormulaKernels::cpu{LACUNA_BEST_TARGET(evaluate_formula)};

}  // namespace lacuna::detail
#endif
