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
  const std::int64_t* index;
  bool by_slice;  ///< The index is [count] rather than [outer, count, inner].
  std::int64_t outer, size, count, inner;
  DType dtype;
};

/// Calls `body.operator()<Word>()` with the unsigned type of that size.
template <class Body>
void with_word(std::int64_t bytes, const Body& body) {
  if (bytes == 8) return body.template operator()<std::uint64_t>();
  if (bytes == 4) return body.template operator()<std::uint32_t>();
  bytes == 2 ? body.template operator()<std::uint16_t>() : body.template operator()<std::uint8_t>();
}

struct IndexKernels {
  void (*gather)(const Lookup& lookup);
  /// The dtype is a compute dtype.
  void (*scatter_add)(const Lookup& lookup);
  /// Writes each picked element to the table, or zeros if `picked` is null. Of several for one place the last stays,
  /// and unless it is null, `stays` gets for each whether it did.
  void (*replace)(const Lookup& lookup, bool* stays);

  [[gnu::weak]] static const IndexKernels cpu, cuda;
};

struct SortKernels {
  /// Writes the positions of the best elements of each row of x [rows, length], a compute dtype, to `out` [rows, k].
  void (*best_positions)(const RawArray& out, const RawArray& x, bool largest);
  /// Writes a Shuffle to an i64 list.
  void (*shuffle)(const RawArray& out, const RandomStream& stream);

  [[gnu::weak]] static const SortKernels cpu, cuda;
};

}  // namespace lacuna::detail
