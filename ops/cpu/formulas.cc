#include "lacuna/ops/detail/formulas.h"

#include <cmath>

#include "lacuna/tensor/cpu/map.h"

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

/// For what vectors cannot do.
template <class V, class Function, class T = hn::TFromV<V>>
HWY_NOINLINE V lane_by_lane(V a, V b, Function function) {
  T first[kLanes<T>];
  T second[kLanes<T>];
  hn::StoreU(a, Tag<T>(), first);
  hn::StoreU(b, Tag<T>(), second);
  for (int64_t i = 0; i < kLanes<T>; ++i) first[i] = function(first[i], second[i]);
  return hn::LoadU(Tag<T>(), first);
}

/// The softmax's quick form holds on both sides of 0, until the result nears the ends of the range.
template <class V, class T = hn::TFromV<V>>
HWY_INLINE V exp(V x) {
  const auto holds = hn::Abs(x) < splat<T>(87);
  const V y = exp_nonpositive(x);
  return sizeof(T) == 8 || hn::AllTrue(Tag<T>(), holds) ? y : pick(holds, y, detail::HWY_NAMESPACE::exp(x));
}

/// Highway's functions hold only on part of the line, and the C library's take the other lanes. They take all of
/// float64, in which Highway's cosine of 0 is not 1.
#define LACUNA_BETWEEN(low, high, name, OnVectors)                                                   \
  template <class V, class T = hn::TFromV<V>>                                                        \
  HWY_INLINE V name(V x) {                                                                           \
    const auto exact = [](T lane, T /*unused*/) { return std::name(lane); };                         \
    if (sizeof(T) == 8) return lane_by_lane(x, x, exact);                                            \
    const auto holds = hn::And(x > splat<T>(low), x < splat<T>(high));                               \
    const V y = hn::OnVectors(Tag<T>(), pick(holds, x, splat<T>(1)));                                \
    return HWY_LIKELY(hn::AllTrue(Tag<T>(), holds)) ? y : pick(holds, y, lane_by_lane(x, x, exact)); \
  }
LACUNA_BETWEEN(-kInfinity<T>, 88, expm1, Expm1)
LACUNA_BETWEEN(0, kInfinity<T>, log, Log)
LACUNA_BETWEEN(-1, 1e38, log1p, Log1p)
LACUNA_BETWEEN(-39000, 39000, cos, Cos)
LACUNA_BETWEEN(-39000, 39000, sin, Sin)
#undef LACUNA_BETWEEN

/// The highest power comes first.
template <class... Terms>
HWY_INLINE Vec<float> polynomial(Vec<float> x, float first, Terms... terms) {
  Vec<float> sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(terms))), ...);
  return sum;
}

Vec<double> erf(Vec<double> x) {
  return lane_by_lane(x, x, [](double lane, double /*unused*/) { return std::erf(lane); });
}

/// Least-squares fits of erf(x) / x up to 1, and of log(1 - erf(x)) from there to 4, where erf rounds to 1.
HWY_INLINE Vec<float> erf(Vec<float> x) {
  const Vec<float> size = hn::Min(hn::Abs(x), splat(4.0F));
  const Vec<float> near = x * polynomial(x * x, 7.88250183e-5F, -8.01885948e-4F, 5.18931287e-3F, -2.68543296e-2F,
                                         0.112835975F, -0.376126269F, 1.12837917F);
  const Vec<float> tail = exp_nonpositive(polynomial(size, 1.67901904e-4F, -2.77247542e-3F, 2.11604587e-2F,
                                                     -0.101737072F, -0.639672062F, -1.12619774F, -5.54537768e-4F));
  return pick(hn::Abs(x) >= splat(1.0F), hn::CopySign(splat(1.0F) - tail, x), near);
}

template <class V>
V pow_by_lanes(V base, V exponent) {
  return lane_by_lane(base, exponent, [](auto x, auto y) { return std::pow(x, y); });
}

Vec<double> pow(Vec<double> base, Vec<double> exponent) { return pow_by_lanes(base, exponent); }

/// It is worked out in float64 and rounded once, so that a power that float32 can hold is exact.
Vec<float> pow(Vec<float> base, Vec<float> exponent) {
#if HWY_TARGET == HWY_SCALAR
  return pow_by_lanes(base, exponent);
#else
  const Tag<float> tag;
  const Tag<double> wide;
  const hn::Half<Tag<float>> half;
  const Vec<float> size = hn::Abs(base), halved = exponent * splat(0.5F);
  const auto power = [&](auto x, auto y) HWY_ATTR {
    const Vec<double> logarithm = hn::PromoteTo(wide, y) * hn::Log(wide, hn::PromoteTo(wide, x));
    return hn::DemoteTo(half, hn::Exp(wide, hn::Min(logarithm, splat(100.0))));
  };
  Vec<float> y = hn::Combine(tag, power(hn::UpperHalf(half, size), hn::UpperHalf(half, exponent)),
                             power(hn::LowerHalf(half, size), hn::LowerHalf(half, exponent)));
  y = pick(hn::Floor(halved) == halved, y, hn::CopySign(y, base));
  const auto has_root = hn::Or(base > splat(0.0F), hn::And(base < splat(0.0F), hn::Floor(exponent) == exponent));
  const auto holds = hn::And(has_root, hn::And(hn::IsFinite(base), hn::And(hn::IsFinite(exponent), hn::IsFinite(y))));
  return hn::AllTrue(tag, holds) ? y : pick(holds, y, pow_by_lanes(base, exponent));
#endif
}

template <class V>
HWY_INLINE V floored(V a, V b) {
  if constexpr (std::is_integral_v<hn::TFromV<V>>) {
    // Float64 divides these exactly enough, and on vectors.
    const Tag<double> real;
    const Vec<double> x = hn::ConvertTo(real, a), y = hn::ConvertTo(real, b);
    if (hn::AllTrue(real, hn::Max(hn::Abs(x), hn::Abs(y)) < splat(0x1p53)))
      return hn::ConvertTo(Tag<int64_t>(), hn::Floor(x / y));
  }
  return lane_by_lane(a, b, [](auto x, auto y) { return LACUNA_FLOORED(x, y); });
}

template <class V>
HWY_INLINE V floor(V x) {
  return hn::Floor(x);
}

template <class V>
HWY_INLINE V rint(V x) {
  return hn::Round(x);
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

HWY_INLINE Vec<double> normal_cdf(Vec<double> x) {
  return lane_by_lane(x, x, [](double lane, double /*unused*/) { return std::erfc(lane * -0.7071067811865476) / 2; });
}

/// Abramowitz and Stegun's formula 26.2.17, whose error of 7.5e-8 is about that of rounding to float32.
HWY_INLINE Vec<float> normal_cdf(Vec<float> x) {
  const Vec<float> t = splat(1.0F) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1.0F));
  const Vec<float> series = polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F);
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

AnyBlockFunction any_block_function(Formula formula, DType dtype) {
  return with_compute_type(dtype,
                           [&]<class T>() { return reinterpret_cast<AnyBlockFunction>(block_function<T>(formula)); });
}

template <Formula kFormula>
void logic_block(bool* out, const bool* a, const bool* b, const bool* /*unused*/, int64_t count) {
  using Byte = unsigned char;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    reinterpret_cast<Byte*>(out)[i] =
        logic_of(kFormula, reinterpret_cast<const Byte*>(a)[i], reinterpret_cast<const Byte*>(b)[i]);
  }
}

void evaluate_formula(Formula formula, const MapLayout& layout, DType dtype) {
  if (is_logic(formula, dtype)) {
    return cpu::map<bool>(layout, formula == Formula::both     ? logic_block<Formula::both>
                                  : formula == Formula::either ? logic_block<Formula::either>
                                                               : logic_block<Formula::equal>);
  }
  with_compute_type(dtype, [&]<class T>() { cpu::map<T>(layout, block_function<T>(formula)); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

AnyBlockFunction formula_block(Formula formula, DType dtype) { return LACUNA_BEST(any_block_function)(formula, dtype); }

constinit const FormulaKernels FormulaKernels::cpu{LACUNA_BEST_TARGET(evaluate_formula)};

}  // namespace lacuna::detail
#endif
