#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// An output layer on Hopper in bf16, which never stores its logits. It stores their exponentials, which are their
/// gradient but for one factor in each row, so no further pass has to read them. The arrays are as for a BentProduct.
struct OutputProduct {
  RawArray x, weight;
  std::int64_t classes;  ///< The weight's other rows are padding.
  RawArray targets;
  std::int64_t ignored;
  RawArray target_logits;  ///< In float32, as are the next two.
  RawArray losses;
  RawArray factors;   ///< 0 for an ignored row.
  RawArray gradient;  ///< [rows, the weight's rows]. Times its factor, a row is the gradient of its loss.
};

struct OutputProductKernels {
  void (*multiply)(const OutputProduct& product);

  [[gnu::weak]] static const OutputProductKernels cuda;
};

}  // namespace lacuna::detail
