#include "lacuna/sparse/plan/plans.h"
#include "lacuna/tensor/detail/raw_array.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

struct Tile {
  int32_t column;
  int32_t mask;
};

/// The tiles of a stack of matrices, in row-major order.
struct Tiles {
  int64_t matrices, height, width;
  HostVector<int64_t> offsets;
  HostVector<Tile> tiles;
  HostVector<uint64_t> masks;
  int64_t most_partial = 0;  ///< In one matrix.
};

uint64_t low_bits(int64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

/// Lists the tiles of one row of tiles after another. Only those that some row does not cover get a mask.
class TileCutter {
 public:
  TileCutter(const PatternImpl& pattern, int tile)
      : runs_(pattern.runs()), tile_(tile), shift_(std::countr_zero<unsigned>(tile)) {
    const PatternImpl& layout = tile_layout(pattern, tile).impl();
    result = {layout.matrices, layout.height, layout.width, {0}, {}, {}};
    require_memory(Device::cpu(), layout.nnz, 4 * sizeof(Tile));
    result.tiles.reserve(layout.nnz);
    place_.resize(layout.width);
    for (int64_t index = 0, partial = 0; index < layout.row_count(); ++index) {
      const int64_t top = index % layout.height * tile;
      cut(layout.runs()[index], index / layout.height * pattern.height + top,
          std::min<int64_t>(tile, pattern.height - top));
      partial =
          (top == 0 ? 0 : partial) + std::count_if(result.tiles.begin() + result.offsets[index], result.tiles.end(),
                                                   [](Tile each) { return each.mask != kFullTile; });
      result.most_partial = std::max(result.most_partial, partial);
    }
  }

  Tiles result;

 private:
  void cut(RunRow present, int64_t first_row, int64_t rows) {
    const int64_t begin = std::ssize(result.tiles);
    for (const Run run : present) {
      for (int64_t i = 0; i < run.count; ++i) {
        place_[run.at(i)] = static_cast<int32_t>(std::ssize(result.tiles) - begin);
        result.tiles.push_back({static_cast<int32_t>(run.at(i)), kFullTile});
      }
    }
    result.offsets.push_back(std::ssize(result.tiles));
    const std::span<Tile> tiles(result.tiles.begin() + begin, result.tiles.end());
    find_partial(tiles, first_row, rows);
    if (rows < tile_ && partial_.size() < tiles.size()) {
      // The tiles that lack only the rows past the edge share one mask. In decoding, that is nearly all.
      words_.assign(tile_, 0);
      std::fill_n(words_.begin(), rows, low_bits(tile_));
      const int32_t number = number_of(words_);
      for (Tile& each : tiles) each.mask = number;
    }

    words_.assign(partial_.size() * tile_, 0);
    for (int64_t row = 0; row < rows && !partial_.empty(); ++row) {
      for (const Run run : runs_[first_row + row]) mark(run, row);
    }
    for (std::size_t i = 0; i < partial_.size(); ++i)
      tiles[place_[partial_[i]]].mask = number_of({&words_[i * tile_], std::size_t(tile_)});
  }

  /// How many rows from this one on are the same, as those of a block are.
  int rows_alike(int64_t row, int64_t end) const {
    int count = 1;
    while (row + count < end && same_runs(runs_[row], runs_[row + count])) ++count;
    return count;
  }

  void find_partial(std::span<const Tile> tiles, int64_t first_row, int64_t rows) {
    // Differences of the number of rows that cover each tile.
    covered_.assign(tiles.size() + 1, 0);
    for (int64_t row = first_row; row < first_row + rows;) {
      const int alike = rows_alike(row, first_row + rows);
      for (const Run run : runs_[row]) {
        const int64_t low = (run.first + int64_t{tile_} - 1) >> shift_, high = (run.last() + 1) >> shift_;
        if (run.step != 1 || low >= high) continue;
        covered_[place_[low]] += alike;
        covered_[place_[high - 1] + 1] -= alike;
      }
      row += alike;
    }
    std::partial_sum(covered_.begin(), covered_.end(), covered_.begin());
    partial_.clear();
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      if (covered_[i] < rows) partial_.push_back(tiles[i].column);
    }
  }

  void mark(Run run, int64_t row) {
    auto column = std::ranges::lower_bound(partial_, run.first >> shift_);
    for (; column != partial_.end() && *column <= run.last() >> shift_; ++column) {
      const int64_t left = int64_t{*column} << shift_;
      const Run part = run.within(left, left + tile_);
      uint64_t& word = words_[(column - partial_.begin()) * tile_ + row];
      if (part.count > 0 && part.step == 1) word |= low_bits(part.count) << (part.first - left);
      for (int64_t i = 0; part.step > 1 && i < part.count; ++i) word |= uint64_t{1} << (part.at(i) - left);
    }
  }

  int32_t number_of(std::span<const uint64_t> mask) {
    if (std::ranges::count(mask, low_bits(tile_)) == tile_) return kFullTile;
    const std::size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char*>(mask.data()), mask.size_bytes()});
    const int64_t fresh = std::ssize(result.masks) / tile_;
    require(fresh < INT32_MAX, "the pattern has too many different tiles");
    const int32_t known = by_hash_.try_emplace(hash, fresh).first->second;
    if (known != fresh && std::equal(mask.begin(), mask.end(), result.masks.begin() + int64_t{known} * tile_))
      return known;
    result.masks.insert(result.masks.end(), mask.begin(), mask.end());
    return static_cast<int32_t>(fresh);
  }

  const RunRows& runs_;
  int tile_, shift_;
  HostVector<int32_t> place_;  // A column's position in this row's list.
  HostVector<int32_t> covered_, partial_;
  HostVector<uint64_t> words_;
  std::unordered_map<std::size_t, int32_t> by_hash_;
};

/// Swaps the two corners off the diagonal, of the whole square and then of ever smaller ones.
void transpose_bits(uint64_t* rows, int side) {
  for (int half = side / 2; half > 0; half /= 2) {
    const uint64_t left_halves = ~uint64_t{0} / ((uint64_t{1} << half) + 1);
    for (int row = 0; row < side; ++row) {
      if ((row & half) != 0) continue;
      const uint64_t differences = (rows[row] >> half ^ rows[row + half]) & left_halves;
      rows[row] ^= differences << half;
      rows[row + half] ^= differences;
    }
  }
}

Tiles transposed_tiles(const Tiles& source, int tile) {
  Tiles result{source.matrices,
               source.width,
               source.height,
               HostVector<int64_t>(source.matrices * source.width + 1),
               HostVector<Tile>(source.tiles.size()),
               source.masks,
               source.most_partial};
  const auto for_tiles = [&](const auto& visit) {
    for (int64_t row = 0; row < source.matrices * source.height; ++row) {
      const int64_t base = row / source.height * source.width;
      const auto own_row = static_cast<int32_t>(row % source.height);
      for (int64_t at = source.offsets[row]; at < source.offsets[row + 1]; ++at) {
        visit(base + source.tiles[at].column, Tile{own_row, source.tiles[at].mask});
      }
    }
  };
  for_tiles([&](int64_t row, Tile /*tile*/) { ++result.offsets[row + 1]; });
  std::partial_sum(result.offsets.begin(), result.offsets.end(), result.offsets.begin());
  HostVector<int64_t> next = result.offsets;
  for_tiles([&](int64_t row, Tile turned) { result.tiles[next[row]++] = turned; });

  for (std::size_t first = 0; first < result.masks.size(); first += tile) transpose_bits(&result.masks[first], tile);
  return result;
}

struct Bands {
  int groups;
  int64_t count;  ///< In each matrix.
  HostVector<int64_t> offsets{0};
  HostVector<int32_t> steps = {};

  /// It gives up, leaving the list short, once there are more than `most_steps`.
  Bands(const Tiles& source, int group_count, int64_t most_steps)
      : groups(group_count), count(ceil_div(source.height, groups)) {
    steps.reserve(std::min(std::ssize(source.tiles), most_steps) * (groups + 1));
    std::vector<std::span<const Tile>> rest(groups);
    for (int64_t band = 0; band < source.matrices * count && offsets.back() <= most_steps; ++band) {
      const int64_t top = band % count * groups, first = band / count * source.height + top;
      for (int64_t group = 0; group < std::min<int64_t>(groups, source.height - top); ++group) {
        rest[group] = {source.tiles.data() + source.offsets[first + group],
                       source.tiles.data() + source.offsets[first + group + 1]};
      }
      while (take_step(rest)) {
      }
      offsets.push_back(std::ssize(steps) / (groups + 1));
    }
  }

  bool take_step(std::vector<std::span<const Tile>>& rest) {
    int32_t column = INT32_MAX;
    for (const auto& tiles : rest) column = tiles.empty() ? column : std::min(column, tiles[0].column);
    if (column == INT32_MAX) return false;
    steps.push_back(column);
    for (auto& tiles : rest) {
      const bool has_it = !tiles.empty() && tiles[0].column == column;
      steps.push_back(has_it ? tiles[0].mask : kAbsentTile);
      if (has_it) tiles = tiles.subspan(1);
    }
    return true;
  }

  /// Each band followed by further copies, whose columns lie `apart` beyond the last one's.
  Bands repeated(int copies, int64_t apart) && {
    if (copies == 1) return std::move(*this);
    const int64_t stride = groups + 1;
    const HostVector<int32_t> once = std::exchange(steps, {});
    steps.reserve(once.size() * copies);
    for (std::size_t band = 0; band + 1 < offsets.size(); ++band) {
      for (int copy = 0; copy < copies; ++copy) {
        for (int64_t at = offsets[band] * stride; at < offsets[band + 1] * stride; ++at)
          steps.push_back(once[at] + (at % stride == 0 ? static_cast<int32_t>(copy * apart) : 0));
      }
    }
    for (int64_t& offset : offsets) offset *= copies;
    return std::move(*this);
  }

  HostVector<int32_t> longest_first() const {
    HostVector<int32_t> order(offsets.size() - 1);
    for (int64_t first = 0; first < std::ssize(order); first += count) {
      const std::span<int32_t> own(&order[first], count);
      std::iota(own.begin(), own.end(), 0);
      std::ranges::stable_sort(own, {},
                               [&](int32_t band) { return offsets[first + band] - offsets[first + band + 1]; });
    }
    return order;
  }
};

/// As many groups as fit a block, while they mostly want the same tiles: a group idles through the others.
Bands best_bands(const Tiles& tiles, int at_most) {
  constexpr double kLeastBusyShare = 0.75;
  for (int groups = at_most;; groups /= 2) {
    const auto most_steps = static_cast<int64_t>(static_cast<double>(tiles.tiles.size()) / (kLeastBusyShare * groups));
    Bands bands(tiles, groups, most_steps);
    if (bands.offsets.back() <= most_steps) return bands;
  }
}

/// Gathers the arrays of several lists into one, since each upload has a fixed cost.
class Packer {
 public:
  void add(TileLists& lists, const Bands& bands, const Tiles& tiles) {
    lists.bands = bands.count, lists.groups = bands.groups;
    for (int64_t first = 0; first + 1 < std::ssize(bands.offsets); first += bands.count)
      lists.most_steps = std::max(lists.most_steps, bands.offsets[first + bands.count] - bands.offsets[first]);
    for (std::size_t band = 0; band + 1 < bands.offsets.size(); ++band)
      lists.longest_band = std::max(lists.longest_band, bands.offsets[band + 1] - bands.offsets[band]);
    lists.mean_band = static_cast<double>(lists.most_steps) / static_cast<double>(std::max<int64_t>(bands.count, 1));
    if (bands.offsets.back() == lists.longest_band * (std::ssize(bands.offsets) - 1))
      lists.even_length = lists.longest_band;
    lists.most_partial_tiles = tiles.most_partial;
    append(lists.offsets, bands.offsets);
    pointers_.emplace_back([&lists](const int64_t* /*words*/) { lists.ends = lists.offsets + 1; });
    append(lists.steps, bands.steps);
    append(lists.order, bands.longest_first());
    append(lists.masks, tiles.masks);
  }

  /// Points the lists into the result.
  Buffer finish(Device device) const {
    Buffer memory = Buffer::from_host(words_.data(), words_.size() * sizeof(int64_t), device);
    for (const auto& point : pointers_) point(elements<int64_t>(memory));
    return memory;
  }

 private:
  template <class T>
  void append(const T*& pointer, const HostVector<T>& values) {
    const std::size_t begin = words_.size(), bytes = values.size() * sizeof(T);
    words_.resize(begin + (bytes + sizeof(int64_t) - 1) / sizeof(int64_t));
    if (bytes > 0) std::memcpy(&words_[begin], values.data(), bytes);
    pointers_.emplace_back(
        [&pointer, begin](const int64_t* words) { pointer = reinterpret_cast<const T*>(words + begin); });
  }

  HostVector<int64_t> words_;
  std::vector<std::function<void(const int64_t*)>> pointers_;
};

struct KeptPlan : TilePlan {
  Buffer memory;
};

KeptPlan plan_passes(const PatternImpl& pattern, int tile, Device device, bool is_forward_only, int folds,
                     bool has_groups = true) {
  KeptPlan plan{};
  const Tiles tiles = std::move(TileCutter(pattern, tile).result);
  const int groups = device.is_cpu() || !has_groups ? 1 : tile == 16 ? 4 : 2, backward_groups = tile == 64 ? 1 : groups;
  Packer packer;
  packer.add(plan.forward, best_bands(tiles, groups), tiles);
  const bool rows_differ = !is_forward_only && plan.forward.groups > backward_groups;
  if (rows_differ) packer.add(plan.by_row, best_bands(tiles, backward_groups), tiles);
  if (!is_forward_only) {
    Tiles turned = transposed_tiles(tiles, tile);
    turned.most_partial *= folds;
    packer.add(plan.by_column, best_bands(turned, backward_groups).repeated(folds, tiles.height), turned);
    if (groups > backward_groups)
      packer.add(plan.by_column_pairs, best_bands(turned, groups).repeated(folds, tiles.height), turned);
  }
  plan.memory = packer.finish(device);
  if (!rows_differ) plan.by_row = plan.forward;
  return plan;
}

}  // namespace

const TilePlan& forward_tile_plan(const PatternImpl& pattern, int tile, Device device) {
  return pattern.plan(device, tile, [&] { return plan_passes(pattern, tile, device, true, 1); });
}

const TilePlan& strip_plan(const PatternImpl& pattern, Device device) {
  return pattern.plan(device, 0, [&] { return plan_passes(pattern, 16, device, false, 1, false); });
}

const TilePlan& tile_plan(const PatternImpl& pattern, int tile, Device device, int folds) {
  return pattern.plan(device, 4 * folds + tile / 32, [&] { return plan_passes(pattern, tile, device, false, folds); });
}

}  // namespace lacuna::detail
