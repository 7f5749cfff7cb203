#pragma once

#include <array>

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// The arrays are contiguous and aligned. The heads are in 16 bits, and their width is a power of two from 16 to 256.
struct HeadRows {
  RawArray projected;  ///< [..., queries + 2 * keys, width]
  int queries, keys;
  std::array<RawArray, 2> weights;  ///< Of the norms of both, in one dtype. Undefined if there are none.
  std::array<double, 2> eps;
  RawArray cosines, sines;  ///< In float32. The tokens take their rows in turn. Undefined if nothing is turned.
};

struct HeadKernels {
  /// out is [..., queries + keys, width].
  void (*forward)(const HeadRows& rows, const RawArray& out);
  /// From the gradients of the queries, keys and values. Returns the parts of the weights' gradients, as [parts,
  /// width].
  std::array<Buffer, 2> (*backward)(const HeadRows& rows, const RawArray& projected_grad,
                                    const std::array<RawArray, 3>& grads);

  static const HeadKernels cuda;
};

}  // namespace lacuna::detail
