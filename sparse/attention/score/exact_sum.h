#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <limits>

#include "lacuna/tensor/detail/portable.h"

// Sums that many threads add to, and that do not depend on their order. A number's digits are added as an integer to
// the bin for its exponent, so nothing is rounded until the bins are added up.

namespace lacuna::detail {

/// Bin b counts the type's smallest number times 2^(b * kBinSpacing).
inline constexpr int kBinSpacing = 8;
/// The last bin counts the terms that are not finite.
template <class Real>
inline constexpr int kExactBins = sizeof(Real) == 4 ? 33 : 261;

LACUNA_HOST_DEVICE void add_atomically(int64_t& total, int64_t x) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(&total), x);
#else
  std::atomic_ref(total).fetch_add(x, std::memory_order_relaxed);
#endif
}

template <class Real>
LACUNA_HOST_DEVICE void add_exactly(int64_t* bins, int64_t stride, Real x) {
  using Limits = std::numeric_limits<Real>;
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  // So many digits at a time leave a bin room for 2^29 terms.
  constexpr int kPiece = 27, kNotFinite = 2 * Limits::max_exponent - 1;
  constexpr Bits kLeading = Bits{1} << (Limits::digits - 1);
  if (x == 0) return;
  const auto bits = std::bit_cast<Bits>(x);
  const int exponent = static_cast<int>(bits / kLeading) & kNotFinite;
  if (exponent == kNotFinite) return add_atomically(bins[(kExactBins<Real> - 1) * stride], 1);
  const Bits digits = bits % kLeading + (exponent > 0 ? kLeading : 0);
  for (int low = 0; low < Limits::digits; low += kPiece) {
    const int place = (exponent > 0 ? exponent - 1 : 0) + low;
    const auto piece = static_cast<int64_t>((digits >> low) % (Bits{1} << kPiece)) << place % kBinSpacing;
    add_atomically(bins[place / kBinSpacing * stride], x < 0 ? -piece : piece);
  }
}

}  // namespace lacuna::detail
