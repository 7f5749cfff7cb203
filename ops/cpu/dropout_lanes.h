// DropoutMask::keeps on vectors. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_OPS_CPU_DROPOUT_LANES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_OPS_CPU_DROPOUT_LANES_H
#undef LACUNA_OPS_CPU_DROPOUT_LANES_H
#else
#define LACUNA_OPS_CPU_DROPOUT_LANES_H
#endif

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// As many 32-bit lanes as a vector of T has lanes.
template <class T>
using WordTag = hn::Rebind<uint32_t, Tag<T>>;

/// The mask's scale in the lanes that it keeps, and 0 in the others.
template <class T, class Words>
HWY_INLINE Vec<T> dropout_factors(const DropoutMask& mask, Words keys, Words columns) {
  const WordTag<T> words;
  Words x = (columns + keys) * hn::Set(words, DropoutMask::kFirstMultiplier);
  x = hn::Xor3(x, hn::ShiftRight<15>(x), keys) * hn::Set(words, DropoutMask::kSecondMultiplier);
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(words, DropoutMask::kThirdMultiplier);
  const Vec<T> scale = splat(static_cast<T>(mask.scale));
  if constexpr (sizeof(T) == 4) {
    return hn::IfThenZeroElse(hn::RebindMask(Tag<T>(), x < hn::Set(words, mask.threshold)), scale);
  } else {
    return hn::IfThenZeroElse(hn::PromoteTo(Tag<T>(), x) < splat<T>(mask.threshold), scale);
  }
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
