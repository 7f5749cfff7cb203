// Puts the tokens of a grid into the slots of its boxes, and those of windows into the slots of their rooms.

#include <algorithm>
#include <numeric>
#include <utility>

#include "lacuna/sparse/plan/geometry.h"
#include "lacuna/sparse/plan/windows.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

constexpr int kBox = SlotOrder::kBox;

/// The axes along which a box has more than one token, from the fastest within a box. That is the grid's fastest, and
/// then the longest side, since the copy engine loads the first two together.
std::vector<const GridAxis*> box_axes(const TokenGrid& grid) {
  std::vector<const GridAxis*> found;
  for (auto axis = grid.axes.rbegin(); axis != grid.axes.rend(); ++axis) {
    if (axis->side > 1) found.push_back(&*axis);
  }
  std::stable_sort(found.begin() + 1, found.end(),
                   [](const GridAxis* a, const GridAxis* b) { return a->side > b->side; });
  return found;
}

struct HostOrder {
  HostOrder(const TokenGrid& grid, int side, int64_t count) : slots(count) {
    // Boxes that meet should be near each other, so the axes that no box spans are the slowest.
    std::vector<std::size_t> axes(grid.axes.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::stable_partition(axes, [&](std::size_t axis) { return grid.axes[axis].side == 1; });
    int64_t boxes = 1;
    for (const GridAxis& axis : grid.axes) boxes *= std::ssize(axis.cuts[side]) - 1;
    tokens.assign(boxes * kBox, -1);
    std::vector<int> steps(axes.size());  // Within a box.
    for (int volume = 1; const GridAxis* axis : box_axes(grid))
      steps[axis - grid.axes.data()] = std::exchange(volume, volume * axis->side);
    for (int64_t token = 0; token < count; ++token) {
      int64_t box = 0, within = 0;
      for (const std::size_t axis : axes) {
        const std::vector<int64_t>& cuts = grid.axes[axis].cuts[side];
        const int64_t at = grid.coordinate(token, axis), own = std::ranges::upper_bound(cuts, at) - cuts.begin() - 1;
        box = box * (std::ssize(cuts) - 1) + own, within += steps[axis] * (at - cuts[own]);
      }
      tokens[slots[token] = static_cast<int32_t>(box * kBox + within)] = static_cast<int32_t>(token);
    }
    step = box_axes(grid)[0]->stride;
    find_corners(box_axes(grid));
  }

  explicit HostOrder(const Windows& windows)
      : slots(windows.slots), tokens(windows.slot_count, -1), room(windows.room) {
    for (int32_t token = 0; token < std::ssize(slots); ++token) tokens[slots[token]] = token;
    step = std::max(tokens[1] - tokens[0], 1);
  }

  bool changes_nothing() const {
    return room == 0 && tokens.size() < slots.size() + kBox && std::ranges::is_sorted(slots) &&
           slots.back() == std::ssize(slots) - 1;
  }

  /// It leaves none unless every piece is a rectangle of whole lines.
  void find_corners(const std::vector<const GridAxis*>& axes) {
    const int count = static_cast<int>(slots.size());
    const bool is_dense = axes[0]->stride == 1;
    const GridAxis* down = !is_dense ? axes[0] : axes.size() > 1 ? axes[1] : nullptr;
    line = down == nullptr ? count : static_cast<int>(down->stride);
    width = is_dense ? axes[0]->side : 1, height = down == nullptr ? 1 : down->side;
    const int piece = width * height;
    if (piece < 8 || count % line != 0) return;
    // A block may load one box past the last. What begins past the last line arrives as zeros.
    for (std::size_t first = 0; first < tokens.size() + kBox; first += piece) {
      std::optional<std::pair<int, int>> corner;
      for (int i = 0; i < piece && first < tokens.size(); ++i) {
        const int token = tokens[first + i];
        if (token < 0) continue;
        const std::pair own(token % line - i % width, token / line - i / width);
        if (corner.value_or(own) != own) return corners.clear();
        corner = own;
      }
      const auto [column, row] = corner.value_or(std::pair(0, count / line));
      corners.insert(corners.end(), {column, row});
    }
  }

  HostVector<int32_t> slots, tokens, corners;
  int line = 0, width = 0, height = 0, room = 0;
  int64_t step = 1;  ///< The usual one between the tokens of neighbouring slots.
};

struct HostOrders {
  bool change_nothing() const { return sides[0].changes_nothing() && sides[1].changes_nothing(); }

  std::array<HostOrder, 2> sides;
};

int variant_of(int which, Packing packing) { return 2 * which + static_cast<int>(packing); }

const HostOrders& host_orders(const PatternImpl& pattern, int which, Packing packing) {
  return pattern.plan(Device::cpu(), variant_of(which, packing), [&] {
    if (packing == Packing::rooms) {
      const HostOrder order(windows_of(pattern)[which]);
      return HostOrders{{order, order}};
    }
    const TokenGrid& grid = grids_of(pattern)[which];
    return HostOrders{{HostOrder(grid, 0, pattern.height), HostOrder(grid, 1, pattern.width)}};
  });
}

Pattern between_slots(const RunRows& rows, const HostOrder& queries, const HostOrder& keys) {
  // How many keys from each one on, a step apart, take one slot after another.
  const int64_t count = std::ssize(keys.slots), step = keys.step;
  HostVector<int32_t> in_a_row(count, 1);
  for (int64_t key = count - step - 1; key >= 0; --key)
    in_a_row[key] += keys.slots[key + step] == keys.slots[key] + 1 ? in_a_row[key + step] : 0;

  std::vector<Run> pieces;
  return sized_pattern_by_rows({std::ssize(queries.tokens), std::ssize(keys.tokens)}, [&](RunRows& runs, int64_t slot) {
    if (queries.tokens[slot] < 0) return;
    pieces.clear();
    for (const Run run : rows[queries.tokens[slot]]) {
      for (int64_t i = 0; i < run.count; i += pieces.back().count) {
        const int64_t key = run.at(i);
        pieces.push_back(
            Run::of(keys.slots[key], run.step == step ? std::min<int64_t>(in_a_row[key], run.count - i) : 1));
      }
    }
    std::ranges::sort(pieces, {}, &Run::first);
    for (const Run piece : pieces) runs.add(piece);
  });
}

}  // namespace

const Pattern& pattern_of_slots(const PatternImpl& pattern, int which, Packing packing) {
  return pattern.plan(Device::cpu(), variant_of(which, packing), [&] {
    const RunRows& rows = runs_of_part(pattern, which);
    const HostOrders& orders = host_orders(pattern, which, packing);
    if (orders.change_nothing()) return make_pattern({pattern.height, pattern.width}, rows);
    return between_slots(rows, orders.sides[0], orders.sides[1]);
  });
}

const SlotOrders& slot_orders(const PatternImpl& pattern, int which, Packing packing, Device device) {
  struct KeptOrders : SlotOrders {
    std::vector<Tensor> memory;
  };
  return pattern.plan(device, variant_of(which, packing), [&] {
    KeptOrders kept;
    const HostOrders& orders = host_orders(pattern, which, packing);
    if (orders.change_nothing()) return kept;
    const auto keep = [&](const HostVector<int32_t>& list) {
      return list.empty() ? nullptr : elements<int32_t>(kept.memory.emplace_back(upload(list, DType::i32, device)));
    };
    const auto kept_order = [&](const HostOrder& order) {
      return SlotOrder{keep(order.tokens),
                       keep(order.slots),
                       std::ssize(order.slots),
                       std::ssize(order.tokens),
                       keep(order.corners),
                       order.line,
                       order.width,
                       order.height,
                       order.room};
    };
    kept.queries = kept_order(orders.sides[0]);
    kept.keys = packing == Packing::rooms ? kept.queries : kept_order(orders.sides[1]);
    return kept;
  });
}

bool has_corners(const PatternImpl& pattern) {
  for (int which = 0; which < std::ssize(grids_of(pattern)); ++which) {
    const auto& [queries, keys] = host_orders(pattern, which, Packing::boxes).sides;
    if (queries.corners.empty() || keys.corners.empty()) return false;
  }
  return true;
}

}  // namespace lacuna::detail
