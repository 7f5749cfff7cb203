#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Pairs each element of `picked` [outer, count, inner] with one of `table` [outer, size, inner]. Both are contiguous.
struct Lookup {
  const char* op;
  void* table;
  void* picked;
  const int64_t* index;
  bool by_slice;  ///< The index is [count] rather than [outer, count, inner].
  int64_t outer, size, count, inner;
  DType dtype;
};

/// Calls `body.operator()<Word>()` with the unsigned type of that size.
template <class Body>
void with_word(int64_t bytes, const Body& body) {
  if (bytes == 8) return body.template operator()<uint64_t>();
  if (bytes == 4) return body.template operator()<uint32_t>();
  bytes == 2 ? body.template operator()<std::uint16_t>() : body.template operator()<std::uint8_t>();
}

// A pile is a place to which an index sends so many terms that their sum would drift in float32.
inline constexpr int64_t kMostTerms = 4096;

/// One term of each stretch of an index is enough to find the piles.
inline constexpr int64_t kStretch = 256;

/// That term is picked by a hash, so that no period in the index can hide a pile.
LACUNA_HOST_DEVICE int64_t sampled_term(int64_t stretch) {
  return stretch * kStretch + static_cast<int64_t>(split_mix(0, stretch) % kStretch);
}

struct IndexKernels {
  void (*gather)(const Lookup& lookup);
  /// The dtype is a compute dtype.
  void (*scatter_add)(const Lookup& lookup);
  /// Writes each picked element to the table, or zeros if `picked` is null. Of several for one place the last stays,
  /// and unless it is null, `stays` gets for each whether it did.
  void (*replace)(const Lookup& lookup, bool* stays);
  /// Each element of the table becomes the best of itself and those paired with it. The dtype is a compute dtype.
  void (*scatter_extremes)(const Lookup& lookup, bool largest);
  /// Copies the elements of a contiguous x [..., M, N] with `low` <= column - row <= `high`, and zeroes the others.
  void (*keep_diagonals)(const RawArray& out, const RawArray& x, int64_t low, int64_t high);

  static const IndexKernels cpu, cuda;
};

}  // namespace lacuna::detail
