#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/detail/tape_view.h"

// What a tape's picture says, and its drawing.

namespace lacuna::detail {

using Lines = std::vector<std::string>;

struct Box {
  enum class Kind {
    learnable,
    result,
    constant,
    op,
    module,
    product,  ///< On the way from a tensor to an op: upstream times local.
  };

  /// What a box shows of the backward pass, from one step until the next that changes it. Steps count from 1.
  struct Gradient {
    std::size_t step;
    Lines lines;
  };

  Kind kind;
  std::string title = {};
  Lines lines = {};
  std::vector<Gradient> gradients = {};  ///< Their lines stand below the box's own, or beside a module's.
  std::vector<std::size_t> inputs = {};  ///< The boxes that an arrow comes from. They come earlier in the list.
  std::size_t step = 0;                  ///< Of an op, a module or a product.
  std::string tooltip = {};
  Trouble trouble = Trouble::none;
};

std::vector<Box> boxes_of(const TapeView& view);

/// The module's name, or the op's with its kernel.
std::string title_of(const TapeView& view, const TapeView::Step& step);
/// The name, and the shape unless it is a scalar.
std::string title_of(const TapeTensor& tensor);

/// As SVG, from left to right, or from top to bottom if that would be too wide for a screen.
/// With `for_steps`, it holds the gradients of every step, each marked with the steps `data-from` and `data-until`.
std::string draw_boxes(const std::vector<Box>& boxes, const Lines& notices, bool for_steps);

/// The colour of a box's ground.
const char* fill_of(const Box& box);

inline constexpr const char* kGradientColour = "#b3261e";

}  // namespace lacuna::detail
