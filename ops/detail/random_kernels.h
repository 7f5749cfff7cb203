#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// A random order of 0 to count - 1, each of whose places is found by itself. It is a Feistel cipher: a number has two
/// digits, and each round adds a hash of one to the other, which can be undone. Two digits hold a few more numbers than
/// are wanted, so a result that is too large is enciphered again (Black and Rogaway's cycle walking).
class Shuffle {
 public:
  explicit Shuffle(int64_t count)
      : count_(count),
        low_bits_(std::max(4, static_cast<int>(std::bit_width(static_cast<uint64_t>(count))) / 2)),
        base_(static_cast<uint32_t>(std::max<int64_t>(16, (count >> low_bits_) + 1))) {}

  LACUNA_HOST_DEVICE void draw_keys(const RandomStream& stream) {
    for (int i = 0; i < 4; ++i) keys_[i] = stream.bits(i);
  }

  LACUNA_HOST_DEVICE int64_t enciphered(int64_t number) const {
    const uint32_t mask = (1U << low_bits_) - 1;
    auto high = static_cast<uint32_t>(number >> low_bits_), low = static_cast<uint32_t>(number) & mask;
    const auto round = [&](uint64_t key) {
      high += static_cast<uint32_t>(uint64_t{hash(low, key)} * base_ >> 32);
      high -= high >= base_ ? base_ : 0;
      low = (low + (hash(high, key >> 32) >> (32 - low_bits_))) & mask;
    };
    round(keys_[0]), round(keys_[1]), round(keys_[2]), round(keys_[3]);
    return int64_t{high} << low_bits_ | low;
  }

  /// Given what a place was enciphered to, the number that it gets.
  LACUNA_HOST_DEVICE int64_t within_range(int64_t number) const {
    while (number >= count_) number = enciphered(number);
    return number;
  }

 private:
  LACUNA_HOST_DEVICE static uint32_t hash(uint32_t digit, uint64_t key) {
    const uint32_t x = (digit ^ static_cast<uint32_t>(key)) * 0x9e3779b1U;
    return (x ^ (x >> 15)) * 0x85ebca6bU;
  }

  int64_t count_;
  int low_bits_;
  uint32_t base_;
  std::array<uint64_t, 4> keys_{};
};

struct RandomKernels {
  /// Both are contiguous, in kernel_dtype.
  void (*dropout)(const RawArray& out, const RawArray& x, int64_t width, const DropoutMask& mask);
  /// Writes a Shuffle to an i64 list.
  void (*shuffle)(const RawArray& out, const RandomStream& stream);

  static const RandomKernels cpu, cuda;
};

}  // namespace lacuna::detail
