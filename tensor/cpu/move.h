// Converts runs of elements on vectors. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_TENSOR_CPU_MOVE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_TENSOR_CPU_MOVE_H
#undef LACUNA_TENSOR_CPU_MOVE_H
#else
#define LACUNA_TENSOR_CPU_MOVE_H
#endif

#include "lacuna/tensor/cpu/elements.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// Where Highway has to emulate the conversions of f16, it loses infinities.
template <class T>
constexpr bool kConvertsInVectors = std::is_same_v<T, hwy::bfloat16_t> ||
                                    (std::is_same_v<T, hwy::float16_t> && (HWY_TARGET & (HWY_AVX2 | HWY_AVX3)) != 0);

/// to[i] = from[i * stride], converted.
template <class To, class From>
HWY_INLINE void move(To* to, const From* from, int64_t stride, int64_t count) {
  constexpr bool kWidens = std::is_same_v<To, float> && kConvertsInVectors<From>;
  constexpr bool kNarrows = std::is_same_v<From, float> && kConvertsInVectors<To>;
  int64_t done = 0;
  if constexpr (kWidens || kNarrows) {
    const hn::Rebind<From, Tag<float>> source;
    const hn::Rebind<To, Tag<float>> target;
    for (; stride == 1 && done + kLanes<float> <= count; done += kLanes<float>) {
      if constexpr (kWidens)
        hn::StoreU(hn::PromoteTo(target, hn::LoadU(source, from + done)), target, to + done);
      else
        hn::StoreU(hn::DemoteTo(target, hn::LoadU(source, from + done)), target, to + done);
    }
  } else if constexpr (std::is_same_v<To, From> && !std::is_same_v<To, bool> && !hwy::IsSpecialFloat<To>()) {
    const Tag<To> tag;
    constexpr int64_t kStep = kLanes<To>;
    for (; stride == 1 && done + kStep <= count; done += kStep) hn::StoreU(hn::LoadU(tag, from + done), tag, to + done);
    for (; stride == 0 && done + kStep <= count; done += kStep) hn::StoreU(splat(*from), tag, to + done);
    for (; stride == -1 && done + kStep <= count; done += kStep)
      hn::StoreU(hn::Reverse(tag, hn::LoadU(tag, from - done - (kStep - 1))), tag, to + done);
#pragma GCC unroll 4
    for (; done < count; ++done) to[done] = from[done * stride];
  }
  if (done < count) cpu::convert_run(to + done, 1, from + done * stride, stride, count - done);
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
