#include "lacuna/sparse/grid_patterns.h"

#include <algorithm>
#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/functions.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::patterns {

using namespace detail;

namespace {

int64_t point_count(const Shape& sizes) {
  require(!sizes.empty(), "a grid needs a dimension");
  return sizes.numel();
}

void check_options(const Shape& sizes, const DistanceOptions& options) {
  require(options.p >= 0, "p must not be negative, but is ", options.p);
  require(options.weights.empty() || options.weights.size() == sizes.size(), options.weights.size(),
          " weights do not suit a grid of sizes ", sizes);
  for (const double weight : options.weights) require(std::isfinite(weight), "a weight is ", weight);
}

double distance_between(const Shape& a, const Shape& b, const DistanceOptions& options) {
  const double p = options.p;
  double total = 0;
  for (int dim = 0; dim < static_cast<int>(a.size()); ++dim) {
    const double difference =
        std::abs(static_cast<double>(a[dim] - b[dim]) * (options.weights.empty() ? 1 : options.weights[dim]));
    if (std::isinf(p))
      total = std::max(total, difference);
    else if (difference != 0)
      total += p == 2 ? difference * difference : std::pow(difference, p);
  }
  if (p == 0 || std::isinf(p)) return total;
  return p == 2 ? std::sqrt(total) : std::pow(total, 1 / p);
}

/// `choices(query, key, dim)` gives the values that a key's coordinate `dim` may take. The key's earlier coordinates
/// are fixed by then, and its later ones equal the query's.
template <class Choices>
Pattern grid_pattern(const Shape& sizes, const Choices& choices) {
  const int64_t points = point_count(sizes);
  const int last = static_cast<int>(sizes.size()) - 1;
  return sized_pattern_by_rows({points, points}, [&](RunRows& runs, int64_t point) {
    const Shape query = coordinates(point, sizes);
    const auto descend = [&](const auto& self, Shape key, int dim, int64_t before) -> void {
      const Run allowed = choices(query, key, dim);
      if (dim == last) return runs.add(Run::of(before * sizes[dim] + allowed.first, allowed.count, allowed.step));
      for (int64_t i = 0; i < allowed.count; ++i) {
        key[dim] = allowed.at(i);
        self(self, key, dim + 1, before * sizes[dim] + key[dim]);
      }
    };
    descend(descend, query, 0, 0);
  });
}

}  // namespace

Tensor grid_distances(const Shape& sizes, const DistanceOptions& options) {
  const OpScope scope("patterns::grid_distances");
  check_options(sizes, options);
  const int64_t points = point_count(sizes);
  Tensor distances = empty({points, points}, DType::f64);
  auto* next = distances.data<double>();
  for (int64_t i = 0; i < points; ++i) {
    const Shape from = coordinates(i, sizes);
    for (int64_t j = 0; j < points; ++j) *next++ = distance_between(from, coordinates(j, sizes), options);
  }
  return distances;
}

Tensor grid_gaussian(const Shape& sizes, double sigma) {
  const OpScope scope("patterns::grid_gaussian");
  require(sigma > 0, "sigma must be positive, not ", sigma);
  return exp(pow(grid_distances(sizes) / sigma, 2) / -2);
}

Pattern local(const Shape& sizes, double distance, const DistanceOptions& options) {
  const OpScope scope("patterns::local");
  check_options(sizes, options);
  require(!std::isnan(distance), "distance is NaN");
  return grid_pattern(sizes, [&](const Shape& query, Shape key, int dim) {
    // Distance never falls as one coordinate moves away, so bisection finds the first step that is too far.
    int64_t near = 0, far = sizes[dim];
    while (near < far) {
      const int64_t middle = (near + far) / 2;
      key[dim] = query[dim] + middle;
      if (distance_between(query, key, options) < distance)
        near = middle + 1;
      else
        far = middle;
    }
    return Run::of(0, sizes[dim]).within(query[dim] - far + 1, query[dim] + far);
  });
}

Pattern axial(const Shape& sizes) {
  const OpScope scope("patterns::axial");
  const int64_t points = point_count(sizes);
  const int last = static_cast<int>(sizes.size()) - 1;
  return pattern_by_rows({points, points}, [&](RunRows& runs, int64_t point) {
    // Along each axis the points are evenly spaced: first those before the query, from the slowest axis on.
    const Shape query = coordinates(point, sizes);
    int64_t stride = points;
    for (int dim = 0; dim < last; ++dim) {
      stride /= sizes[dim];
      runs.add(Run::of(point - query[dim] * stride, query[dim], stride));
    }
    runs.add(Run::of(point - query[last], sizes[last]));
    for (int dim = last - 1; dim >= 0; stride *= sizes[dim--])
      runs.add(Run::of(point + stride, sizes[dim] - 1 - query[dim], stride));
  });
}

Pattern dilated_grid(const Shape& sizes, int64_t dilation) {
  const OpScope scope("patterns::dilated_grid");
  require(dilation > 0, "dilation must be positive, not ", dilation);
  return grid_pattern(sizes, [&](const Shape& query, const Shape& /*key*/, int dim) {
    const int64_t first = query[dim] % dilation;
    return Run::of(first, (sizes[dim] - 1 - first) / dilation + 1, dilation);
  });
}

Pattern swin(const Shape& sizes, int64_t window, int64_t shift) {
  const OpScope scope("patterns::swin");
  require(window <= INT32_MAX && shift >= 0 && shift < window,
          "shift must be at least 0 and below the window, but they are ", shift, " and ", window);
  return grid_pattern(sizes, [&](const Shape& query, const Shape& /*key*/, int dim) {
    const int64_t begin = query[dim] - (query[dim] + window - shift) % window;
    return Run::of(0, sizes[dim]).within(begin, begin + window);
  });
}

Pattern neighbourhood(const Shape& sizes, const Shape& window, const NeighbourhoodOptions& options) {
  const OpScope scope("patterns::neighbourhood");
  const auto by_axis = [&](const Shape& given, const char* name) {
    require(given.size() == 1 || given.size() == sizes.size(), name, ' ', given, " does not suit a grid of sizes ",
            sizes);
    Shape all = sizes;
    for (int dim = 0; dim < std::ssize(sizes); ++dim) all[dim] = given[given.size() == 1 ? 0 : dim];
    return all;
  };
  const Shape sides = by_axis(window, "window"), steps = by_axis(options.dilation, "dilation");
  require(options.causal.empty() || options.causal.size() == sizes.size(), "causal has ", options.causal.size(),
          " values, but the grid has sizes ", sizes);
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    require(sides[dim] > 0 && steps[dim] > 0 && sides[dim] <= sizes[dim] / steps[dim], "a window of ", sides,
            " with dilation ", steps, " must be positive, and fit in the grid of sizes ", sizes);
  }
  return grid_pattern(sizes, [&](const Shape& query, const Shape& /*key*/, int dim) {
    // These count among the points that the dilation lets the query see.
    const int64_t side = sides[dim], step = steps[dim], first = query[dim] % step, own = query[dim] / step;
    const bool is_causal = !options.causal.empty() && options.causal[dim];
    const int64_t begin = is_causal ? std::max<int64_t>(own - side + 1, 0)
                                    : std::clamp<int64_t>(own - side / 2, 0, ceil_div(sizes[dim] - first, step) - side);
    return Run::of(first + begin * step, is_causal ? own - begin + 1 : side, step);
  });
}

}  // namespace lacuna::patterns
