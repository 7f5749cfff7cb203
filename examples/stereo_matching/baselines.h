#pragma once

#include <algorithm>
#include <cmath>

#include "examples/stereo_matching/scenes.h"

namespace stereo_matching {

/// The share of the known pixels that are within `tolerance` of the truth.
inline double share_within(double tolerance, const Tensor& found, const Tensor& truth) {
  return sum((truth > 0) & (abs(found - truth) <= tolerance)).item<double>() / sum(truth > 0).item<double>();
}

/// That share for the best single disparity, chosen with the answers in hand. Its range can begin at a true value.
inline double best_constant_share(double tolerance, const Tensor& truth) {
  double best = 0;
  for (const double lowest : unique(truth).values.to_vector<double>())
    best = std::max(best, sum((truth > 0) & (truth >= lowest) & (truth <= lowest + 2 * tolerance)).item<double>());
  return best / sum(truth > 0).item<double>();
}

/// For each pixel, the shift of up to `most` at which the 9 x 9 squares round it differ least.
inline Tensor match_blocks(const Scene& scene, std::int64_t most) {
  const Tensor across = ones({1, 1, 1, 9}), down = ones({1, 1, 9, 1});
  Tensor least = full({1, scene.left.size(1), scene.left.size(2)}, INFINITY), found = zeros_like(least);
  for (std::int64_t shift = 0; shift <= std::min(most, scene.left.size(2)); ++shift) {
    const Tensor differences = sum(abs(scene.left - pad(scene.right, {shift, -shift})), 0, {.keepdim = true});
    const Tensor cost = conv2d(conv2d(unsqueeze(pad(differences, {4, 4, 4, 4}), 0), across), down)[0];
    found = where(cost < least, static_cast<double>(shift), found);
    least = minimum(least, cost);
  }
  return found;
}

}  // namespace stereo_matching
