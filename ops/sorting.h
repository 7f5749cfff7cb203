#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

// Ties go to the lower index, and NaN counts as the largest.

namespace lacuna {

struct TopKOptions {
  int dim = -1;
  bool largest = true;
};

struct TopK {
  Tensor values = {};
  Tensor indices = {};
};

/// The k largest or smallest elements, best first.
TopK topk(const TensorArg& x, std::int64_t k, TopKOptions options = {});

struct SortOptions {
  int dim = -1;
  bool descending = false;
};

/// The values in order, and the positions that they came from.
TopK sort(const TensorArg& x, SortOptions options = {});
Tensor argsort(const TensorArg& x, SortOptions options = {});

struct Unique {
  Tensor values = {};   ///< In ascending order. No two NaNs are the same.
  Tensor inverse = {};  ///< For each element of x, its place among them.
  Tensor counts = {};
};

/// The different values among all of x's, as constants. Their number is not known before, so this waits for a GPU.
Unique unique(const TensorArg& x);

}  // namespace lacuna
