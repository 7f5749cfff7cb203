#include "lacuna/sparse/detail/tile_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int32_t;
using std::int64_t;
using std::uint64_t;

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
    for (int64_t index = 0; index < layout.row_count(); ++index) {
      const int64_t top = index % layout.height * tile;
      cut(layout.runs()[index], index / layout.height * pattern.height + top,
          std::min<int64_t>(tile, pattern.height - top));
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

    words_.assign(partial_.size() * tile_, 0);
    for (int64_t row = 0; row < rows && !partial_.empty(); ++row) {
      for (const Run run : runs_[first_row + row]) mark(run, row);
    }
    for (std::size_t i = 0; i < partial_.size(); ++i)
      tiles[place_[partial_[i]]].mask = number_of({&words_[i * tile_], std::size_t(tile_)});
  }

  void find_partial(std::span<const Tile> tiles, int64_t first_row, int64_t rows) {
    // Differences of the number of rows that cover each tile.
    covered_.assign(tiles.size() + 1, 0);
    for (int64_t at = runs_.offsets()[first_row]; at < runs_.offsets()[first_row + rows]; ++at) {
      const Run run = runs_.runs()[at];
      const int64_t low = (run.first + int64_t{tile_} - 1) >> shift_, high = (run.last() + 1) >> shift_;
      if (run.step != 1 || low >= high) continue;
      ++covered_[place_[low]];
      --covered_[place_[high - 1] + 1];
    }
    std::partial_sum(covered_.begin(), covered_.end(), covered_.begin());
    partial_.clear();
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      if (covered_[i] < tile_) partial_.push_back(tiles[i].column);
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

Tiles transposed_tiles(const Tiles& source, int tile) {
  Tiles result{source.matrices,
               source.width,
               source.height,
               HostVector<int64_t>(source.matrices * source.width + 1),
               HostVector<Tile>(source.tiles.size()),
               HostVector<uint64_t>(source.masks.size())};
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

  for (int64_t word = 0; word < std::ssize(source.masks); ++word) {
    const int64_t row = word % tile;
    for (uint64_t bits = source.masks[word]; bits != 0; bits &= bits - 1) {
      result.masks[word - row + std::countr_zero(bits)] |= uint64_t{1} << row;
    }
  }
  return result;
}

struct Bands {
  int groups;
  int64_t count;  ///< In each matrix.
  HostVector<int64_t> offsets{0};
  HostVector<int32_t> steps = {};

  Bands(const Tiles& source, int group_count) : groups(group_count), count(ceil_div(source.height, groups)) {
    std::vector<std::span<const Tile>> rest(groups);
    for (int64_t band = 0; band < source.matrices * count; ++band) {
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
Bands best_bands(const Tiles& tiles, int most_groups) {
  constexpr double kLeastBusyShare = 0.75;
  for (int groups = most_groups;; groups /= 2) {
    Bands bands(tiles, groups);
    const auto slots = static_cast<double>(bands.offsets.back() * groups);
    if (groups == 1 || static_cast<double>(tiles.tiles.size()) >= kLeastBusyShare * slots) return bands;
  }
}

TileLists upload_lists(const Tiles& tiles, int most_groups, Device device, std::vector<Tensor>& memory) {
  const Bands bands = best_bands(tiles, most_groups);
  const auto keep = [&]<class T>(const HostVector<T>& values) {
    return elements<T>(memory.emplace_back(upload(values, sizeof(T) == 8 ? DType::i64 : DType::i32, device)));
  };
  return {keep(bands.offsets), keep(bands.steps), keep(bands.longest_first()),
          keep(tiles.masks),   bands.count,       bands.groups};
}

}  // namespace

const TilePlan& tile_plan(const PatternImpl& pattern, int tile, Device device) {
  return pattern.plan<TilePlan>(device, tile, [&] {
    const Tiles tiles = std::move(TileCutter(pattern, tile).result);
    TilePlan plan{};
    const int groups = device.is_cpu() ? 1 : most_tile_groups(tile), backward_groups = tile == 64 ? 1 : groups;
    plan.forward = upload_lists(tiles, groups, device, plan.memory);
    plan.by_row = plan.forward.groups <= backward_groups ? plan.forward
                                                         : upload_lists(tiles, backward_groups, device, plan.memory);
    const Tiles turned = transposed_tiles(tiles, tile);
    plan.by_column = upload_lists(turned, backward_groups, device, plan.memory);
    if (groups > backward_groups) plan.by_column_pairs = upload_lists(turned, groups, device, plan.memory);
    plan.tiles_per_matrix = static_cast<double>(tiles.tiles.size()) / static_cast<double>(tiles.matrices);
    return plan;
  });
}

}  // namespace lacuna::detail
