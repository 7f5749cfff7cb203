#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

/// 0 to count - 1 in a random order.
Tensor randperm(std::int64_t count, TensorOptions options = DType::i64);
Tensor randperm(std::int64_t count, Generator& generator, TensorOptions options = DType::i64);

struct MultinomialOptions {
  bool replacement = false;
};

/// i64 [..., count]: positions along the last dimension, drawn in proportion to the weights. These must be finite and
/// not negative, and each line needs enough that are positive. Checking that waits for a GPU.
Tensor multinomial(const TensorArg& weights, std::int64_t count, MultinomialOptions options = {},
                   Generator& generator = default_generator());

}  // namespace lacuna
