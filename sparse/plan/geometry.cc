#include "lacuna/sparse/plan/geometry.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

namespace lacuna::detail {
namespace {

/// The row of a sample that has the most runs, and so is the least cut off by the grid's edges.
int64_t typical_row(const RunRows& rows) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  const auto richness = [&](int64_t row) { return std::pair(rows[row].size(), entry_count(rows[row])); };
  int64_t best = rows.size() / 2;
  for (int i = 1; i <= 32; ++i) {
    const auto row = static_cast<int64_t>(std::fmod(i * kGoldenRatio, 1) * static_cast<double>(rows.size()));
    if (richness(row) > richness(best)) best = row;
  }
  return best;
}

/// The steps with which a row takes more than a few entries, from the longest down.
std::vector<int64_t> steps_of(RunRow row) {
  std::map<int64_t, int64_t, std::greater<>> entries;
  for (const Run run : row) entries[run.step] += run.count > 1 ? run.count : 0;
  std::vector<int64_t> steps;
  for (const auto& [step, count] : entries) {
    if (count >= 4) steps.push_back(step);
  }
  return steps;
}

/// The middles of a row's runs lie a line of the grid apart, and the middles of such series a plane apart.
std::vector<int64_t> strides_of(RunRow row) {
  const std::vector<int64_t> steps = steps_of(row);
  std::vector<int64_t> strides{1}, middles;  // The middles are doubled, to be whole.
  if (!steps.empty() && steps[0] > 1) strides.push_back(steps[0]);
  for (const Run run : row) middles.push_back(run.first + run.last());
  while (middles.size() > 2) {
    std::map<int64_t, std::size_t> counts;
    for (std::size_t i = 1; i < middles.size(); ++i) ++counts[middles[i] - middles[i - 1]];
    const auto [gap, count] = *std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; });
    if (2 * count < middles.size() || gap % 2 != 0 || gap / 2 <= strides.back()) break;
    strides.push_back(gap / 2);
    std::vector<int64_t> series;
    for (std::size_t first = 0, last = 0; first < middles.size(); first = ++last) {
      while (last + 1 < middles.size() && middles[last + 1] - middles[last] == gap) ++last;
      series.push_back((middles[first] + middles[last]) / 2);
    }
    middles = std::move(series);
  }
  return strides;
}

/// What the queries on one line through the grid attend to, as seen along that line.
class Line {
 public:
  Line(const RunRows& rows, const TokenGrid& grid, std::size_t axis, int64_t through) {
    const int64_t stride = grid.axes[axis].stride, size = grid.axes[axis].size;
    for (int64_t at = 0, token = through - grid.coordinate(through, axis) * stride; at < size; ++at, token += stride) {
      auto& [low, high] = reach_.emplace_back(at, at);
      for (const Run run : token < rows.size() && grid.coordinate(token, axis) == at ? rows[token] : RunRow()) {
        const int64_t first = grid.coordinate(run.first, axis), last = grid.coordinate(run.last(), axis);
        const bool wraps = run.step == stride && last - first != run.count - 1;
        low = wraps ? 0 : std::min({low, first, last}), high = wraps ? size - 1 : std::max({high, first, last});
      }
    }
    std::vector<int64_t> lowest_after(size + 1, size);
    for (int64_t at = size - 1; at >= 0; --at) lowest_after[at] = std::min(lowest_after[at + 1], reach_[at].first);
    for (int64_t end = 1, highest = 0; end <= size; ++end) {
      highest = std::max(highest, reach_[end - 1].second);
      if (highest < end && lowest_after[end] == end) windows_.push_back(end);
    }
  }

  /// The boxes of the keys may be shifted against those of the queries. This returns how many pairs of them meet.
  double cut(GridAxis& axis, int side) const {
    axis.side = side;
    const std::vector<int64_t>& queries = axis.cuts[0] = cuts(side, 0);
    std::vector<std::pair<int64_t, int64_t>> reaches(queries.size() - 1, {axis.size, 0});
    for (std::size_t box = 0; box < reaches.size(); ++box) {
      for (int64_t at = queries[box]; at < queries[box + 1]; ++at)
        reaches[box] = {std::min(reaches[box].first, reach_[at].first),
                        std::max(reaches[box].second, reach_[at].second)};
    }
    int64_t fewest = INT64_MAX;
    for (int shift = 0; shift < side; ++shift) {
      std::vector<int64_t> keys = cuts(side, shift);
      int64_t pairs = 0;
      for (const auto& [low, high] : reaches)
        pairs += std::ranges::upper_bound(keys, high) - std::ranges::upper_bound(keys, low) + 1;
      if (shift > 0 && pairs + std::ssize(keys) >= fewest + std::ssize(axis.cuts[1])) continue;
      fewest = pairs, axis.cuts[1] = std::move(keys);
    }
    return static_cast<double>(fewest);
  }

 private:
  /// A box takes whole windows for as long as they fit.
  std::vector<int64_t> cuts(int side, int shift) const {
    std::vector<int64_t> found{0};
    for (int64_t begin = 0; const int64_t end : windows_) {
      if (end - found.back() > side && begin > found.back()) found.push_back(begin);
      for (int64_t at = begin + (shift > 0 ? shift : side); end - begin > side && at < end; at += side)
        found.push_back(at);
      begin = end;
    }
    found.push_back(windows_.back());
    return found;
  }

  std::vector<std::pair<int64_t, int64_t>> reach_;  // The first and the last key of each query.
  std::vector<int64_t> windows_;                    // Where each stretch ends that nothing reaches into or out of.
};

TokenGrid fitted_grid(const RunRows& rows, int64_t typical, const std::vector<int64_t>& strides) {
  constexpr int kSides = std::countr_zero<unsigned>(SlotOrder::kBox) + 1;
  TokenGrid grid;
  for (auto stride = strides.rbegin(); stride != strides.rend(); ++stride)
    grid.axes.push_back({*stride, ceil_div(grid.axes.empty() ? rows.size() : grid.axes.back().stride, *stride)});

  // The best grid over the axes so far, for each volume of a box. A box costs about as much to begin as a tile does.
  struct Fit {
    double cost() const { return tiles + boxes[0] + boxes[1]; }

    std::vector<GridAxis> axes = {};
    double tiles = 1;
    std::array<double, 2> boxes = {1, 1};
  };
  std::array<std::optional<Fit>, kSides> best{Fit()};
  for (std::size_t which = 0; which < grid.axes.size(); ++which) {
    const Line line(rows, grid, which, typical);
    const auto before = std::exchange(best, {});
    for (int power = 0; power < kSides; ++power) {
      GridAxis axis = grid.axes[which];
      const double pairs = line.cut(axis, 1 << power);
      for (int rest = 0; rest + power < kSides; ++rest) {
        const std::optional<Fit>& so_far = before[rest];
        if (!so_far) continue;
        Fit fit = *so_far;
        fit.tiles *= pairs;
        for (const int side : {0, 1}) fit.boxes[side] *= static_cast<double>(axis.cuts[side].size() - 1);
        fit.axes.push_back(axis);
        if (std::optional<Fit>& kept = best[rest + power]; !kept || fit.cost() <= kept->cost()) kept = std::move(fit);
      }
    }
  }
  const Fit fit = best.back().value_or(Fit());
  return {fit.axes, fit.tiles, (fit.boxes[0] + fit.boxes[1]) / 2 * SlotOrder::kBox};
}

/// The entries that go with one of several steps. A lone one goes with the longest that leads to it from its query.
/// So does either end of a run, which may be such an entry that happens to touch it.
Pattern part_with_step(const PatternImpl& pattern, const std::vector<int64_t>& steps, int64_t wanted) {
  const RunRows& rows = pattern.runs();
  const auto longest = [&](const auto& fits) {
    const auto step = std::ranges::find_if(steps, fits);
    return step == steps.end() ? steps.back() : *step;
  };
  return pattern_by_rows({pattern.height, pattern.width}, [&](RunRows& runs, int64_t row) {
    for (const Run run : rows[row]) {
      const int64_t own = longest([&](int64_t step) { return step == run.step; });
      const auto step_of_end = [&](int64_t key) {
        if (key == row && run.count > 1) return own;
        return std::max(own, longest([&](int64_t step) { return (key - row) % step == 0; }));
      };
      const bool has_first = step_of_end(run.first) == wanted, has_last = step_of_end(run.last()) == wanted;
      if (own == wanted) {
        runs.add(run.within(run.first + (has_first ? 0 : 1), run.last() + (has_last ? 1 : 0)));
      } else {
        if (has_first) runs.add(Run::of(run.first, 1));
        if (has_last && run.count > 1) runs.add(Run::of(run.last(), 1));
      }
    }
  });
}

std::vector<TokenGrid> find_grids(const PatternImpl& pattern) {
  constexpr std::size_t kMostAxes = 4;
  if (!pattern.is_structured() || pattern.matrices != 1 || pattern.height != pattern.width || pattern.height < 2)
    return {};
  const int64_t typical = typical_row(pattern.runs());
  const std::vector<int64_t> steps = steps_of(pattern.runs()[typical]);
  std::vector<TokenGrid> grids;
  for (std::size_t i = 0; i < steps.size() && steps.size() <= kMostGrids; ++i) {
    const bool is_part = steps.size() > 1;
    std::vector<Pattern> part;
    if (is_part) part.push_back(part_with_step(pattern, steps, steps[i]));
    const RunRows& rows = is_part ? part[0].impl().runs() : pattern.runs();
    const std::vector<int64_t> strides = strides_of(rows[typical]);
    if (strides.size() > kMostAxes || (!is_part && strides.size() == 1)) return {};
    grids.push_back(fitted_grid(rows, typical, strides));
    if (is_part) grids.back().part = part[0];
    if (grids.back().slots > std::min(0x1p29, 8.0 * static_cast<double>(pattern.height))) return {};
  }
  return grids;
}

}  // namespace

const std::vector<TokenGrid>& grids_of(const PatternImpl& pattern) {
  return pattern.plan(Device::cpu(), 0, [&] { return find_grids(pattern); });
}

int part_count(const PatternImpl& pattern) { return std::max(static_cast<int>(grids_of(pattern).size()), 1); }

const RunRows& runs_of_part(const PatternImpl& pattern, int which) {
  if (grids_of(pattern).empty()) return pattern.runs();
  const std::optional<Pattern>& part = grids_of(pattern)[which].part;
  return part ? part->impl().runs() : pattern.runs();
}

}  // namespace lacuna::detail
