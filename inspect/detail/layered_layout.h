#pragma once

#include <cstddef>
#include <optional>
#include <vector>

// Places a graph without cycles in layers, so that every arrow points one way and none runs through a box.

namespace lacuna::detail {

/// Along the arrows, and across them.
struct Span {
  double along = 0, across = 0;
};

struct LayoutNode {
  Span size;
  std::size_t layer;  ///< Counted from the arrows' end, so it is greater than that of any node that reads this one.
  std::vector<std::size_t> inputs;
};

struct Layout {
  /// It leaves a box or a lane in a straight line, bends in the gap between two layers, and goes straight on.
  struct Link {
    Span from, to;
    double bend_begin, bend_end;
    std::optional<std::size_t> node;  ///< Where it ends, unless that is a lane.
  };

  Span size;
  std::vector<Span> centres;
  std::vector<Link> links;
};

Layout layered_layout(const std::vector<LayoutNode>& nodes);

}  // namespace lacuna::detail
