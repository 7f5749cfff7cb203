#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/random_stream.h"

// A pile is a place to which an index sends so many terms that their sum would drift in float32.

namespace lacuna::detail {

inline constexpr std::int64_t kMostTerms = 4096;

/// One term of each stretch of an index is enough to find the piles.
inline constexpr std::int64_t kStretch = 256;

/// That term is picked by a hash, so that no period in the index can hide a pile.
LACUNA_HOST_DEVICE std::int64_t sampled_term(std::int64_t stretch) {
  return stretch * kStretch + static_cast<std::int64_t>(split_mix(0, stretch) % kStretch);
}

}  // namespace lacuna::detail
