#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

namespace lacuna {

enum class Reduction { mean, sum, none };

struct CrossEntropyOptions {
  /// Positions with this target add nothing, whatever their logits hold, and do not count in the mean. If all have it,
  /// the loss is 0.
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;  ///< This share of each target is spread evenly over all the classes.
};

/// -log softmax(logits)[target], for logits [..., classes] and i64 or i32 targets [...]. The classes come last.
/// Floating-point targets [..., classes] are the classes' probabilities instead. The loss of 16-bit logits is float32.
Tensor cross_entropy(const TensorArg& logits, const Tensor& targets, CrossEntropyOptions options = {});

struct LinearCrossEntropyOptions {
  std::int64_t ignore_index = -100;  ///< These three are cross_entropy's.
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
  double softcap = 0;  ///< Each logit becomes softcap * tanh(logit / softcap); 0 for no cap.
};

/// cross_entropy(linear(x, weight), targets) for i64 or i32 targets, holding the logits of only some tokens at a time.
/// If a mean or a sum is recorded, the call also does most of the backward pass's work, so evaluate under NoGrad.
Tensor linear_cross_entropy(const TensorArg& x, const Tensor& weight, const Tensor& targets,
                            LinearCrossEntropyOptions options = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

// These take targets of exactly the input's shape, since broadcasting there is almost always a mistake.

Tensor mse_loss(const TensorArg& input, const Tensor& targets, LossOptions options = {});

// Probabilities and these targets must be from 0 to 1. On a GPU, the Error comes at the next synchronisation.

/// The logarithms are limited to -100, so a probability of 0 or 1 gives a finite loss. Its gradient is finite too.
Tensor binary_cross_entropy(const TensorArg& probabilities, const Tensor& targets, LossOptions options = {});
Tensor binary_cross_entropy_with_logits(const TensorArg& logits, const Tensor& targets, LossOptions options = {});

struct KLDivOptions {
  Reduction reduction = Reduction::mean;  ///< The mean is over all the elements, so classes count too.
  bool log_target = false;                ///< The targets are logarithms, as the input is.
};

/// targets * (log(targets) - log_probabilities), which is 0 for a target of 0, whatever the input holds there.
Tensor kl_div(const TensorArg& log_probabilities, const Tensor& targets, KLDivOptions options = {});

}  // namespace lacuna
