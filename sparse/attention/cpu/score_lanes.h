// The score rule and the alarm on vectors. This is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_SPARSE_CPU_SCORE_LANES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_CPU_SCORE_LANES_H
#undef LACUNA_SPARSE_CPU_SCORE_LANES_H
#else
#define LACUNA_SPARSE_CPU_SCORE_LANES_H
#endif

#include <array>
#include <atomic>

#include "lacuna/ops/cpu/small_matrices.h"
#include "lacuna/sparse/attention/kernels/problem.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

template <class V>
HWY_INLINE V mul_add(V a, V b, V c) {
  return hn::MulAdd(a, b, c);
}
template <class V>
HWY_INLINE V mul_sub(V a, V b, V c) {
  return hn::NegMulAdd(a, b, c);
}
template <class V>
HWY_INLINE V magnitude(V x) {
  return hn::Abs(x);
}

#define LACUNA_SCORE_FUNCTION HWY_INLINE
#include "lacuna/sparse/attention/score/score.h"

/// The pairs in a vector's lanes. Their distances are listed, or else fall by one from each lane to the next.
template <class T, bool kWithTerms>
struct LanePairs {
  static constexpr Terms kTerms = kWithTerms ? Terms::any : Terms::none;

  HWY_INLINE Vec<T> all(const Number& number) const { return splat(number.as<T>()); }
  HWY_INLINE Vec<T> biases() const { return bias_sums; }
  HWY_INLINE Vec<T> of_head(const HeadTable& table) const { return splat(table.at<T>(head)); }
  HWY_INLINE T total(Vec<T> x) const { return sum_lanes(x); }

  HWY_INLINE Vec<T> tanh(Vec<T> x) const {
    if constexpr (sizeof(T) == 8) return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(Tag<T>(), x));
    // Near 0, where a cap mostly works, the quotient would cancel.
    const Vec<T> one = splat<T>(1), square = x * x;
    Vec<T> series = splat<T>(62.0 / 2835);
    HWY_UNROLL(3)
    for (const double term : {-17.0 / 315, 2.0 / 15, -1.0 / 3})
      series = mul_add(series, square, splat(static_cast<T>(term)));
    series = mul_add(series * square, x, x);
    const auto is_small = square < splat<T>(1.0 / 16);
    if (hn::AllTrue(Tag<T>(), is_small)) return series;
    const Vec<T> decay = exp_nonpositive(splat<T>(-2) * hn::Abs(x));
    return hn::IfThenElse(is_small, series, hn::CopySign((one - decay) / (one + decay), x));
  }

  HWY_INLINE Vec<T> distances() const {
    if (listed == nullptr) return splat(static_cast<T>(first)) - hn::Iota(Tag<T>(), 0);
    return by_lane([](int64_t distance) { return static_cast<T>(distance); });
  }

  HWY_INLINE Vec<T> by_distance(const HeadTable& table) const {
    if (lie_beyond(table)) return splat(table.at_distance<T>(head, first));
    return by_lane([&](int64_t distance) { return table.at_distance<T>(head, distance); });
  }

  HWY_INLINE void add_by_distance(const HeadTable& table, Vec<T> x, TermSums<T>& sums) const {
    if (lie_beyond(table)) return sums.add_by_distance(table, head, first, total(x));
    std::array<T, kLanes<T>> lanes;
    hn::StoreU(x, Tag<T>(), lanes.data());
    for (int i = 0; i < kLanes<T>; ++i) sums.add_by_distance(table, head, distance_of(i), lanes[i]);
  }

  HWY_INLINE int64_t distance_of(int lane) const { return listed == nullptr ? first - lane : listed[lane]; }
  HWY_INLINE bool lie_beyond(const HeadTable& table) const {
    return listed == nullptr && (first <= -table.radius() || first - kLanes<T> >= table.radius());
  }

  template <class ValueAt>
  HWY_INLINE Vec<T> by_lane(const ValueAt& value_at) const {
    std::array<T, kLanes<T>> lanes;
    for (int i = 0; i < kLanes<T>; ++i) lanes[i] = value_at(distance_of(i));
    return hn::LoadU(Tag<T>(), lanes.data());
  }

  Vec<T> bias_sums;
  const Head& head;
  int64_t first;
  const int64_t* listed = nullptr;
};

/// Raises the problem's alarm unless all of these values are finite.
inline void watch(const AttentionProblem& p, const float* values, int64_t count) {
  if (p.alarm != nullptr && !are_finite(values, count)) std::atomic_ref(*p.alarm) = kAlarm;
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
