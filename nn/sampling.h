#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"
#include "lacuna/tensor/random.h"

namespace lacuna::nn {

/// They apply in this order. Of equal logits, the one with the lower index counts as the likelier.
struct SamplingOptions {
  double temperature = 1;  ///< Divides the logits. 0 takes the likeliest token.
  std::int64_t top_k = 0;  ///< Keeps only so many of the likeliest tokens; 0 for all.
  double top_p = 1;        ///< Keeps the fewest of the likeliest that have this share of the probability.
};

/// i64 [...]: a token drawn from the softmax of each line of logits [..., vocabulary], and never one whose logit is
/// -inf. It does not wait for a GPU, so a CapturedStep can hold it. A line with NaN, or whose largest logit is not
/// finite, is an Error, which on a GPU comes at the next synchronisation.
Tensor sample_tokens(const TensorArg& logits, SamplingOptions options = {}, Generator& generator = default_generator());

}  // namespace lacuna::nn
