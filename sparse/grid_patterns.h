#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/sparse/pattern.h"

// Patterns over the points of a grid with these sizes, such as an image's {height, width}, numbered in row-major order.

namespace lacuna::patterns {

struct DistanceOptions {
  double p = 2;  ///< The norm: 0 counts the coordinates that differ, and infinity takes the largest.
  std::vector<double> weights = {};  ///< One factor for each coordinate's difference; 1s if empty.
};

/// The distance between every two points, as f64 [points, points].
Tensor grid_distances(const Shape& sizes, const DistanceOptions& options = {});
/// exp(-distance^2 / (2 sigma^2)), likewise: weights for random_weighted.
Tensor grid_gaussian(const Shape& sizes, double sigma = 1);

/// Points strictly closer than `distance`.
Pattern local(const Shape& sizes, double distance, const DistanceOptions& options = {});
/// Points that differ in at most one coordinate.
Pattern axial(const Shape& sizes);
/// Points whose coordinates all differ by multiples of `dilation`.
Pattern dilated_grid(const Shape& sizes, std::int64_t dilation = 2);
/// Points in the same window of a Swin transformer. The windows' edges move by `shift`, and nothing wraps round;
/// those at the grid's edges may be smaller.
Pattern swin(const Shape& sizes, std::int64_t window, std::int64_t shift = 0);

struct NeighbourhoodOptions {
  Shape dilation = 1;             ///< One number, or one for each axis.
  std::vector<bool> causal = {};  ///< For each axis, whether the window ends at the query; none if empty.
};

/// NATTEN's neighbourhoods: a box of so many points along each axis, round the query. At the grid's edges the box moves
/// inwards and keeps its size. `window` is one number, or one for each axis.
Pattern neighbourhood(const Shape& sizes, const Shape& window, const NeighbourhoodOptions& options = {});

}  // namespace lacuna::patterns
