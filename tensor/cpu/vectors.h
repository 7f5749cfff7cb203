// The vector vocabulary of the CPU kernels. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_TENSOR_CPU_VECTORS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_TENSOR_CPU_VECTORS_H
#undef LACUNA_TENSOR_CPU_VECTORS_H
#else
#define LACUNA_TENSOR_CPU_VECTORS_H
#endif

#include <hwy/highway.h>
// Highway's maths needs the header above.
#include <hwy/contrib/math/math-inl.h>

#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vec = hn::Vec<Tag<T>>;
template <class T>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<T>());

template <class T>
HWY_INLINE Vec<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

template <class V>
HWY_INLINE hn::TFromV<V> sum_lanes(V x) {
  return hn::ReduceSum(hn::DFromV<V>(), x);
}

/// Every other lane of `low`, and then of `high`.
template <class V>
HWY_INLINE V even_lanes(V low, [[maybe_unused]] V high) {
  if constexpr (kLanes<hn::TFromV<V>> == 1)
    return low;
  else
    return ConcatEven(hn::DFromV<V>(), high, low);
}
template <class V>
HWY_INLINE V odd_lanes([[maybe_unused]] V low, V high) {
  if constexpr (kLanes<hn::TFromV<V>> == 1)
    return high;
  else
    return ConcatOdd(hn::DFromV<V>(), high, low);
}

/// The larger of the two, or `best` where x is NaN.
template <class V>
HWY_INLINE V larger(V best, V x) {
  return hn::IfThenElse(x > best, x, best);
}

/// One vector's place in a row. The last may be short: its other lanes load as `fill` and are not stored.
template <class T, bool kWhole>
struct Span {
  int64_t begin;
  int64_t count;

  HWY_INLINE Vec<T> load(const T* row, T fill = 0) const {
    if constexpr (kWhole) return hn::LoadU(Tag<T>(), row + begin);
    return hn::LoadNOr(splat(fill), Tag<T>(), row + begin, count);
  }
  HWY_INLINE void store(T* row, Vec<T> values) const {
    if constexpr (kWhole) return hn::StoreU(values, Tag<T>(), row + begin);
    hn::StoreN(values, Tag<T>(), row + begin, count);
  }
};

/// Where Highway has to emulate the conversions of f16, it loses infinities.
template <class T>
constexpr bool kConvertsInVectors = std::is_same_v<T, hwy::bfloat16_t> ||
                                    (std::is_same_v<T, hwy::float16_t> && (HWY_TARGET & (HWY_AVX2 | HWY_AVX3)) != 0);

/// span.load() of a row that may be narrower than T. Only sums widen, so `fill` is then 0.
template <class T, class In, bool kWhole>
HWY_INLINE Vec<T> load_as(Span<T, kWhole> span, const In* row, T fill = 0) {
  if constexpr (std::is_same_v<T, In>) {
    return span.load(row, fill);
  } else if constexpr (std::is_same_v<In, hwy::float16_t> && !kConvertsInVectors<In>) {
    T lanes[kLanes<T>] = {};
    for (int64_t i = 0; i < span.count; ++i) lanes[i] = hwy::F32FromF16(row[span.begin + i]);
    return hn::LoadU(Tag<T>(), lanes);
  } else {
    using Bits = hwy::MakeUnsigned<In>;  // Not every instruction set loads 16-bit floats as such.
    const hn::Rebind<Bits, Tag<T>> bits;
    const auto* from = reinterpret_cast<const Bits*>(row) + span.begin;
    return hn::PromoteTo(Tag<T>(), hn::BitCast(hn::Rebind<In, Tag<T>>(),
                                               kWhole ? hn::LoadU(bits, from) : hn::LoadN(bits, from, span.count)));
  }
}

/// span.store() to a row that may have 16 bits.
template <class T, class Out, bool kWhole>
HWY_INLINE void store_as(Span<T, kWhole> span, Out* row, Vec<T> values) {
  if constexpr (std::is_same_v<T, Out>) {
    span.store(row, values);
  } else if constexpr (!kConvertsInVectors<Out>) {
    for (int64_t i = 0; i < span.count; ++i) row[span.begin + i] = hwy::F16FromF32(hn::ExtractLane(values, i));
  } else {
    const hn::Rebind<std::uint16_t, Tag<T>> tag;
    const auto bits = hn::BitCast(tag, hn::DemoteTo(hn::Rebind<Out, Tag<T>>(), values));
    auto* to = reinterpret_cast<std::uint16_t*>(row) + span.begin;
    kWhole ? hn::StoreU(bits, tag, to) : hn::StoreN(bits, tag, to, span.count);
  }
}

/// Calls body<the C++ type of `dtype`>(), whose compute type is T.
template <class T, class Body>
HWY_INLINE void with_stored_type(DType dtype, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) return body.template operator()<hwy::bfloat16_t>();
    if (dtype == DType::f16) return body.template operator()<hwy::float16_t>();
  }
  body.template operator()<T>();
}

/// Calls body<its compute type, its own type>().
template <class Body>
void with_float_types(DType dtype, const Body& body) {
  if (dtype == DType::f64) return body.template operator()<double, double>();
  with_stored_type<float>(dtype, [&]<class Stored>() { body.template operator()<float, Stored>(); });
}

/// Calls body(span) on the vectors that cover a row.
template <class T, class Body>
HWY_INLINE void for_spans(int64_t length, const Body& body) {
  int64_t begin = 0;
  for (; begin + kLanes<T> <= length; begin += kLanes<T>) body(Span<T, true>{begin, kLanes<T>});
  if (begin < length) body(Span<T, false>{begin, length - begin});
}

/// e^x for every x: Highway's own is not defined for NaN, infinities or results that overflow.
template <class V, class T = hn::TFromV<V>>
HWY_INLINE V exp(V x) {
  const V limit = splat<T>(sizeof(T) == 4 ? 104 : 750);
  const V clamped = hn::IfThenElse(x > limit, limit, hn::IfThenElse(x < hn::Neg(limit), hn::Neg(limit), x));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Tag<T>(), clamped));
}

/// e^x for x <= 0 or NaN, as a softmax needs it. In float32 it is right to 2 units in the last place, gives 0 where
/// the result would be subnormal, and takes half the instructions.
template <class V, class T = hn::TFromV<V>>
HWY_INLINE V exp_nonpositive(V x) {
  if constexpr (sizeof(T) == 8) {
    return exp(x);
  } else {
    const hn::DFromV<V> tag;
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number, and leaves n + 127 in the low bits.
    const V magic = hn::Set(tag, 0x1.8p23F + 127);
    const V shifted = hn::MulAdd(x, hn::Set(tag, 1.44269504F), magic);
    const V n = shifted - magic;
    const V r = hn::MulAdd(n, hn::Set(tag, 2.12194440e-4F), hn::MulAdd(n, hn::Set(tag, -0.693359375F), x));
    V series = hn::Set(tag, 1.38146103e-3F);
    HWY_UNROLL(6)
    for (const float term : {8.36871037e-3F, 4.16683874e-2F, 0.166665207F, 0.499999935F, 1.0F, 1.0F}) {
      series = hn::MulAdd(series, r, hn::Set(tag, term));
    }
    const V power = hn::BitCast(tag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<decltype(tag)>(), shifted)));
    return hn::IfThenZeroElse(x < hn::Set(tag, -87.0F), series * power);
  }
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
