#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Which elements one dropout keeps. It is a function of the row (all dimensions but the last) and the column, so
/// dense dropout and every attention kernel find the same mask, in whatever order they go.
struct DropoutMask {
  /// With p = 0 it keeps everything, and leaves the generator as it is.
  static DropoutMask draw(double p, Generator& generator, Device device);

  LACUNA_HOST_DEVICE bool drops_any() const { return threshold != 0; }

  /// The costly part of the hash, once for a row.
  LACUNA_HOST_DEVICE uint32_t row_key(int64_t row) const { return static_cast<uint32_t>(stream.bits(row) >> 32); }

  /// The multipliers are those of Wellons' lowbias32, and the golden ratio.
  LACUNA_HOST_DEVICE bool keeps(uint32_t key, uint32_t column) const {
    uint32_t x = (column + key) * kFirstMultiplier;
    x = (x ^ (x >> 15) ^ key) * kSecondMultiplier;
    return (x ^ (x >> 16)) * kThirdMultiplier >= threshold;
  }

  static constexpr uint32_t kFirstMultiplier = 0x7feb352d;
  static constexpr uint32_t kSecondMultiplier = 0x846ca68b;
  static constexpr uint32_t kThirdMultiplier = 0x9e3779b1;

  RandomStream stream;
  uint32_t threshold = 0;
  double scale = 1;  ///< For the elements that are kept.
};

/// The recorded op with a given mask.
Tensor apply_dropout(const Tensor& x, const DropoutMask& mask);

}  // namespace lacuna::detail
