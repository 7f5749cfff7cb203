// Copies a matrix to the form in which SmallProduct takes it. It is compiled once for each instruction set, hence the
// toggling guard.
#if defined(LACUNA_OPS_CPU_PACKING_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_OPS_CPU_PACKING_H
#undef LACUNA_OPS_CPU_PACKING_H
#else
#define LACUNA_OPS_CPU_PACKING_H
#endif

#include <algorithm>

#include "lacuna/ops/cpu/small_matrices.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// Whether a unit is one element, or two bf16 that are neighbours along a line or across two lines.
enum class Pairing { none, along, across };

/// A matrix of contiguous lines, seen as units of type T. Beyond its edges it has zeros.
template <class T, class Stored, Pairing kPairing = Pairing::none>
struct Units {
  const Stored* data;
  int64_t pitch, lines, length;

  /// Writes so many lines of units, whose length is a multiple of the vectors'.
  void copy_to(T* to, int64_t to_pitch, int64_t line_count, int64_t unit_count) const {
    const Units own = *this;  // Any store might change the members.
    for (int64_t line = 0; line < line_count; ++line, to += to_pitch) {
      const int64_t whole = line < whole_lines() ? std::min(unit_count, whole_units() / kLanes<T> * kLanes<T>) : 0;
      int64_t at = 0;
      for (; at < whole; at += kLanes<T>) hn::StoreU(own.template load<true>(line, at), Tag<T>(), to + at);
      for (; at < unit_count; at += kLanes<T>) hn::StoreU(own.template load<false>(line, at), Tag<T>(), to + at);
    }
  }

  /// Writes the transpose of that. Both counts are multiples of the vectors' length.
  void transpose_to(T* to, int64_t to_pitch, int64_t line_count, int64_t unit_count) const {
    const Units own = *this;
    for (int64_t line = 0; line < line_count; line += kLanes<T>) {
      for (int64_t at = 0; at < unit_count; at += kLanes<T>) {
        T* corner = to + at * to_pitch + line;
        if (line + kLanes<T> <= whole_lines() && at + kLanes<T> <= whole_units()) {
          transpose_square(corner, to_pitch, [&](int i) HWY_ATTR { return own.template load<true>(line + i, at); });
          continue;
        }
        HWY_ALIGN T edge[kLanes<T>][kLanes<T>];
        for (int i = 0; i < kLanes<T>; ++i) hn::Store(own.template load<false>(line + i, at), Tag<T>(), edge[i]);
        transpose_square(corner, to_pitch, [&](int i) HWY_ATTR { return hn::Load(Tag<T>(), edge[i]); });
      }
    }
  }

 private:
  int64_t whole_lines() const { return kPairing == Pairing::across ? lines / 2 : lines; }
  int64_t whole_units() const { return kPairing == Pairing::along ? length / 2 : length; }

  /// How many of so many elements, from that one on, exist.
  int64_t count_at(int64_t line, int64_t at, int64_t most) const {
    return line < lines ? std::clamp<int64_t>(length - at, 0, most) : 0;
  }

  template <bool kWhole>
  HWY_INLINE Vec<T> elements_at(int64_t line, int64_t at) const {
    const int64_t count = kWhole ? kLanes<T> : count_at(line, at, kLanes<T>);
    return count == 0 ? hn::Zero(Tag<T>()) : load_as(Span<T, kWhole>{at, count}, data + line * pitch);
  }

  template <bool kWhole, class D>
  HWY_INLINE hn::Vec<D> bits_at(D tag, int64_t line, int64_t at) const {
    const int64_t count = kWhole ? hn::MaxLanes(tag) : count_at(line, at, hn::MaxLanes(tag));
    if (count == 0) return hn::Zero(tag);
    const auto* from = reinterpret_cast<const std::uint16_t*>(data) + line * pitch + at;
    return kWhole ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
  }

  template <bool kWhole>
  HWY_INLINE Vec<T> load(int64_t line, int64_t at) const {
    if constexpr (kPairing == Pairing::none) {
      return elements_at<kWhole>(line, at);
    } else if constexpr (std::is_same_v<Stored, float> && kPairing == Pairing::along) {
      return pairs_along(elements_at<kWhole>(line, 2 * at), elements_at<kWhole>(line, 2 * at + kLanes<T>));
    } else if constexpr (std::is_same_v<Stored, float>) {
      return pairs_across(elements_at<kWhole>(2 * line, at), elements_at<kWhole>(2 * line + 1, at));
    } else if constexpr (kPairing == Pairing::along) {
      return hn::BitCast(Tag<T>(), bits_at<kWhole>(Tag<std::uint16_t>(), line, 2 * at));
    } else {
      const auto words = [&](int64_t own) HWY_ATTR {
        return hn::PromoteTo(Tag<uint32_t>(), bits_at<kWhole>(hn::Rebind<std::uint16_t, Tag<T>>(), own, at));
      };
      return hn::BitCast(Tag<T>(), words(2 * line) | hn::ShiftLeft<16>(words(2 * line + 1)));
    }
  }
};

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
