// Converts runs of elements on vectors. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_TENSOR_CPU_MOVE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_TENSOR_CPU_MOVE_H
#undef LACUNA_TENSOR_CPU_MOVE_H
#else
#define LACUNA_TENSOR_CPU_MOVE_H
#endif

#include <algorithm>
#include <array>

#include "lacuna/tensor/cpu/elements.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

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

/// Rounds to a dtype, and writes the results in the type that holds it: float for booleans, and else its compute type.
template <class From>
void round_to(DType dtype, void* to, const From* from, int64_t count) {
  cpu::with_element_type(dtype, [&]<class Element>() HWY_ATTR {
    constexpr bool kIsWhole = std::is_integral_v<Element> && !std::is_same_v<Element, bool>;
    using Held = std::conditional_t<kIsWhole, int64_t, std::conditional_t<sizeof(Element) == 8, double, float>>;
    int64_t done = 0;
    if constexpr (std::is_same_v<From, float> && hwy::IsSpecialFloat<Element>()) {
      for (const Tag<From> tag; done + kLanes<From> <= count; done += kLanes<float>) {
        const auto rounded = hn::DemoteTo(hn::Rebind<Element, Tag<From>>(), hn::LoadU(tag, from + done));
        hn::StoreU(hn::PromoteTo(tag, rounded), tag, static_cast<From*>(to) + done);
      }
    }
    constexpr int64_t kStretch = 1024;
    std::array<Element, kStretch> rounded;
    for (; done < count; done += kStretch) {
      move(rounded.data(), from + done, 1, std::min(kStretch, count - done));
      move(static_cast<Held*>(to) + done, rounded.data(), 1, std::min(kStretch, count - done));
    }
  });
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
