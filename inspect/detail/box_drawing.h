#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/detail/boxes.h"

namespace lacuna::detail {

/// As SVG, from left to right, or from top to bottom if that would be too wide for a screen.
/// With `for_steps`, it holds the gradients of every step, each marked with the steps `data-from` and `data-until`.
std::string draw_boxes(const std::vector<Box>& boxes, const Lines& notices, bool for_steps);

/// The colour of a box's ground.
const char* fill_of(Box::Kind kind);

inline constexpr const char* kGradientColour = "#b3261e";

}  // namespace lacuna::detail
