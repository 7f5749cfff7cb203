#pragma once

#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"

// The queries' records, in a form that the tensor cores add to a product.
//
// Shared memory bounds the one-pass kernel, and handing each thread its columns' shifts and deltas takes a tenth of its
// bandwidth. One more step of each product takes a quarter as much, and spares the subtraction too.

namespace lacuna::detail::cuda {

/// A float32 as three bfloat16 that add up to it, and then five zeros.
struct alignas(16) Addend {
  __device__ static Addend of(float x) {
    const auto upper = [](float y) { return __float_as_uint(y) & 0xffff0000; };
    const float rest = isfinite(x) ? x - __uint_as_float(upper(x)) : 0;
    return {upper(x) | upper(rest) >> 16, upper(rest - __uint_as_float(upper(rest))), 0, 0};
  }
  __device__ float value() const {
    return __uint_as_float(pieces[0] & 0xffff0000) + __uint_as_float(pieces[0] << 16) + __uint_as_float(pieces[1]);
  }

  uint32_t pieces[2];
  /// The record's. It spoils the sum, but a head with any such score does not let the tensor cores add its shifts.
  float top;
  uint32_t zeros;
};

/// Those of 8 queries.
struct Addends {
  __device__ void set(int query, const QueryRecord& record, float to_log2) {
    Addend shift = Addend::of(__fdividef(-record.shift, to_log2));
    shift.top = record.top;
    to_scores[query] = shift, to_slopes[query] = Addend::of(-record.delta);
  }

  Addend to_scores[8], to_slopes[8];
};

/// Does for a tile with tops what the tensor cores do for the others.
__device__ inline void shift_scores(Fragment<64>& scores, const Addends* addends) {
  scores.for_each([&](float& x, int, int offset, int) {
    const Addend shift = addends[offset / 8].to_scores[Fragment<64>::first_column() + offset % 8];
    x = x - shift.top + shift.value();
  });
}

}  // namespace lacuna::detail::cuda
