#pragma once

#include <cmath>
#include <cstdint>

#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/device.h"

// Counter-based random numbers: each is a pure function of a key and its position, so every device, kernel and
// backward pass finds the same one.

namespace lacuna {
class Generator;
}

namespace lacuna::detail {

inline constexpr uint64_t kSplitMixStep = 0x9e3779b97f4a7c15, kSplitMixFirst = 0xbf58476d1ce4e5b9,
                          kSplitMixSecond = 0x94d049bb133111eb;

LACUNA_HOST_DEVICE uint64_t mixed_twice(uint64_t key, uint64_t position) {
  uint64_t x = key + (position + 1) * kSplitMixStep;
  x = (x ^ (x >> 30)) * kSplitMixFirst;
  return (x ^ (x >> 27)) * kSplitMixSecond;
}

/// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
LACUNA_HOST_DEVICE uint64_t split_mix(uint64_t key, uint64_t position) {
  const uint64_t x = mixed_twice(key, position);
  return x ^ (x >> 31);
}

/// The numbers of one random op.
struct RandomStream {
  uint64_t key = 0;
  /// In a CUDA graph the key changes with each replay, so kernels read it from here.
  const uint64_t* key_on_gpu = nullptr;

  /// Takes the generator's next stream.
  static RandomStream draw(Generator& generator, Device device = Device::cpu());
  /// The same, whatever replay or capture is under way.
  static RandomStream fresh(Generator& generator);

  LACUNA_HOST_DEVICE uint64_t bits(int64_t position) const {
#ifdef __CUDA_ARCH__
    if (key_on_gpu != nullptr) return split_mix(*key_on_gpu, position);
#endif
    return split_mix(key, position);
  }

  /// A multiple of 2^-digits in [0, 1), which a type with that many digits holds without rounding up to 1.
  LACUNA_HOST_DEVICE double uniform(int64_t position, int digits = 53) const {
    return static_cast<double>(bits(position) >> (64 - digits)) / static_cast<double>(uint64_t{1} << digits);
  }

  /// By the Box-Muller transform.
  LACUNA_HOST_DEVICE double normal(int64_t position) const {
    constexpr double kTwoPi = 6.283185307179586;
    return std::sqrt(-2 * std::log(1 - uniform(2 * position))) * std::cos(kTwoPi * uniform(2 * position + 1));
  }
};

struct Distribution {
  enum class Kind { uniform, normal, integer };

  Kind kind;
  RandomStream stream;
  int digits = 53;     ///< For uniform.
  int64_t low = 0;     ///< For integer.
  uint64_t count = 1;  ///< For integer.

  template <class T>
  LACUNA_HOST_DEVICE T sample(int64_t position) const {
    if constexpr (std::is_integral_v<T>) {
      __extension__ using Wide = unsigned __int128;
      return static_cast<T>(low + static_cast<uint64_t>((Wide{stream.bits(position)} * count) >> 64));
    } else {
      return static_cast<T>(kind == Kind::normal ? stream.normal(position) : stream.uniform(position, digits));
    }
  }
};

}  // namespace lacuna::detail
