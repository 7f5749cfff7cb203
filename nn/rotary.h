#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

namespace lacuna::nn {

struct RotaryOptions {
  double base = 10000;
  /// Pairs neighbouring channels, as GPT-J does, and not those half the width apart, as Hugging Face's Llama does.
  bool interleaved = false;
  /// [width / 2], in radians for each position, in place of base^(-2 i / width). In a CapturedStep, they must be on its
  /// device.
  Tensor frequencies = {};
};

/// Rotary positions (Su and others, 2021): it turns pairs of a query's or a key's channels by angles that grow with
/// the position, so that their product depends only on how far apart they are. Make one for each batch of positions,
/// and use it in every layer.
class Rotary {
 public:
  /// The positions are numbers of any dtype. They are [tokens], or have all of x's leading dimensions with 1s that
  /// broadcast, as [B, 1, tokens] does for x [B, H, tokens, channels]. `width` channels are turned.
  Rotary(const TensorArg& positions, std::int64_t width, const RotaryOptions& options = {});

  /// For x [..., tokens, channels]. Channels beyond the width stay as they are.
  Tensor operator()(const TensorArg& x) const;

 private:
  friend class MultiheadAttention;

  /// [..., width]. The first of each pair has its sine negated.
  struct Table {
    Tensor cosines, sines;
  };

  Tensor turned(const Tensor& x, const Tensor& cosines, const Tensor& sines) const;

  Table f64_, f32_;
  Tensor is_first_;  // Of its pair, for each channel, if pairs are interleaved.
};

}  // namespace lacuna::nn
