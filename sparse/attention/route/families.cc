#include "lacuna/sparse/attention/route/families.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ostream>

#include "lacuna/sparse/attention/route/route.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/plan/geometry.h"
#include "lacuna/sparse/plan/windows.h"
#include "lacuna/tensor/detail/gpu.h"

namespace lacuna {
namespace detail {
namespace {

using enum AttentionKernel;

/// The time that a kernel takes for one pair, forward and backward, in units of the fastest kernel's. Tile kernels pay
/// for every pair in a tile that they visit. Measured at width 64 with the `dispatch` benchmarks.
struct Costs {
  double tiles64, tiles32, tiles16, rows;
  /// With fewer rows than this, tiles cost their reads of the keys. So a tall tile then costs no more for its height.
  int least_rows;
  double merging;     ///< For each row of a pattern that two kernels share.
  double reordering;  ///< For each slot of a grid's boxes.
};
constexpr double kAbsent = kInfinity<double>;
constexpr std::array kCosts{
    Costs{1, 1.1, 1.5, 8, 64, 100, 40},           // The CPU
    Costs{1, 2.3, 3.4, 80, 32, 350, 150},         // Hopper
    Costs{kAbsent, 2.3, 3.4, 80, 32, 350, 500},   // Other GPUs
    Costs{kAbsent, 1, kAbsent, 10, 32, 60, 100},  // Float32 on a GPU
    Costs{1, kAbsent, kAbsent, 30, 32, 200, 60},  // Wide heads on Hopper
};

bool is_hopper(Device device) { return gpu::architecture(device.index()) == 90; }
int64_t width_of(const AttentionInputs& inputs) { return std::max(inputs.q.size(-1), inputs.v.size(-1)); }

/// Which of the costs apply.
int costs_index(const AttentionInputs& inputs) {
  if (inputs.q.device().is_cpu()) return 0;
  return inputs.q.dtype() == DType::f32 ? 3 : width_of(inputs) > kWidestTile ? 4 : is_hopper(inputs.q.device()) ? 1 : 2;
}

struct Choice {
  AttentionKernel kernel;
  double cost;
  bool is_reordered = false;
};

/// The best tile kernel, if one costs less than the choice so far.
Choice with_tiles(Choice best, const PatternImpl& pattern, const Costs& costs) {
  for (const auto& [kernel, cost] :
       {std::pair(tiles64, costs.tiles64), std::pair(tiles32, costs.tiles32), std::pair(tiles16, costs.tiles16)}) {
    // Even full tiles may not be enough to win.
    if (cost == kAbsent || static_cast<double>(pattern.nnz) * cost >= best.cost) continue;
    const int tile = tile_size(kernel);
    const double tile_cost =
        cost * tile * (pattern.height <= costs.least_rows ? std::min(tile, costs.least_rows) : tile);
    if (!has_at_most_tiles(pattern, tile, static_cast<int64_t>(std::min(best.cost / tile_cost, 0x1p62)))) continue;
    best = {kernel, tile_cost * static_cast<double>(tile_layout(pattern, tile).nnz())};
  }
  return best;
}

PatternParts split(const PatternImpl& pattern, const Costs& costs) {
  const int tile = costs.tiles64 == kAbsent ? 32 : 64;
  const double tile_cost = (tile == 64 ? costs.tiles64 : costs.tiles32) * tile * tile;
  const auto [tiled, scattered] = split_by_tiles(pattern, tile, static_cast<int64_t>(tile_cost / costs.rows));
  const Choice best = with_tiles({tiles16, kInfinity<double>}, tiled.impl(), costs);
  return {tiled, scattered, tile_size(best.kernel),
          best.cost + costs.rows * static_cast<double>(scattered.nnz()) +
              costs.merging * static_cast<double>(pattern.row_count())};
}

/// Tiles on the boxes of the pattern's grids, if they cost clearly less than the choice so far.
Choice with_reordering(Choice best, const PatternImpl& pattern, const Costs& costs) {
  constexpr double kLeastGain = 0.9, kLeastShareOfEstimate = 0.4;
  const std::vector<TokenGrid>& grids = grids_of(pattern);
  Choice reordered{rows, 0, true};
  double estimate = 0;
  for (const TokenGrid& grid : grids) {
    reordered.cost += (costs.reordering + (grids.size() > 1 ? costs.merging / 2 : 0)) * grid.slots;
    estimate += grid.tiles * SlotOrder::kBox * SlotOrder::kBox * std::min(costs.tiles64, costs.tiles32);
  }
  // Reordering the pattern takes time and memory, so the estimate must show some hope.
  if (reordered.cost + kLeastShareOfEstimate * estimate >= kLeastGain * best.cost) return best;
  for (int grid = 0; grid < std::ssize(grids); ++grid) {
    const Choice own = with_tiles({tiles32, kInfinity<double>}, pattern_of_slots(pattern, grid).impl(), costs);
    reordered.kernel = own.kernel, reordered.cost += own.cost;
  }
  return reordered.cost < kLeastGain * best.cost ? reordered : best;
}

Choice cheapest(const Pattern& pattern, const Costs& costs, bool may_be_reordered) {
  // Splitting takes time and memory, so it is tried only where tiles would be mostly empty.
  constexpr double kLeastWaste = 3.5, kLeastGain = 0.9;
  const auto entries = static_cast<double>(pattern.nnz());
  Choice whole = with_tiles({rows, entries * costs.rows}, pattern.impl(), costs);
  if (may_be_reordered) whole = with_reordering(whole, pattern.impl(), costs);
  const double least_split = kLeastWaste * entries + costs.merging * static_cast<double>(pattern.impl().row_count());
  if (whole.is_reordered || whole.cost <= least_split || pattern.impl().height <= costs.least_rows ||
      (!pattern.impl().is_structured() && entries < 32 * static_cast<double>(pattern.impl().row_count())))
    return whole;
  const double cost = split(pattern.impl(), costs).cost;
  return cost < kLeastGain * whole.cost ? Choice{mixed, cost} : whole;
}

bool may_reorder(const AttentionCall& call, const AttentionInputs& inputs) {
  const Tensor& mask = inputs.mask;
  const bool masks_pairs = mask.defined() && mask.dim() > 1 && mask.size(-1) > 1 && mask.size(-2) > 1;
  return call.selection() == nullptr && !masks_pairs && !inputs.has_biases() && !inputs.alibi_slopes.defined() &&
         !inputs.relative_bias.defined() && !call.dropout.drops_any();
}

Choice choice_for_pattern(const AttentionCall& call, const AttentionInputs& inputs) {
  if (obstacle(mixed, call, inputs) != nullptr || reads_few_keys(inputs, call)) return {rows, 0};
  const int index = costs_index(inputs);
  const bool may_be_reordered = has_boxes(call, inputs);
  return call.pattern().impl().plan(inputs.q.device(), 2 * index + int{may_be_reordered},
                                    [&] { return cheapest(call.pattern(), kCosts[index], may_be_reordered); });
}

double pairs_in_tiles(const PatternImpl& pattern, int tile) {
  return static_cast<double>(tile_layout(pattern, tile).nnz()) * tile * tile;
}

/// With so many pairs in the tiles of its rooms, a pattern's windows take as long as Hopper's tiles of 64.
double pairs_worth_gathering(const PatternImpl& pattern, int64_t width) {
  // The bands are so short that their starts and ends count too.
  constexpr double kSlotInRoom = 120, kSlotInOrder = 220, kSlotInBox = 250;
  double in_boxes = grids_of(pattern).empty() ? kAbsent : 0;
  for (const TokenGrid& grid : grids_of(pattern))
    in_boxes += grid.tiles * SlotOrder::kBox * SlotOrder::kBox + kSlotInBox * grid.slots;
  const double in_order =
      pairs_in_tiles(pattern, 64) + kSlotInOrder * static_cast<double>(round_up(pattern.height, 64));
  double left = std::min(in_order, in_boxes);
  for (const Windows& part : windows_of(pattern)) left -= kSlotInRoom * static_cast<double>(part.slot_count);
  return left / (width <= 32 ? 1.75 : 2.8);
}

/// A gathered tile costs as much however few keys it has.
bool pays_to_gather(const AttentionCall& call, const AttentionInputs& inputs) {
  return call.selection()->options.block_size >= 8 && obstacle(tiles64, call, inputs) == nullptr;
}

/// A query's own tiles read each key once for all its heads. Gathering a block's queries reads each head of a query
/// once for the whole block, and a GPU's row kernel needs no atomics.
bool pays_to_list(const AttentionCall& call, const AttentionInputs& inputs) {
  if (obstacle(tiles16, call, inputs) != nullptr) return false;
  const int64_t heads = heads_sharing_lists(call, inputs);
  return pays_to_gather(call, inputs) ? call.selection()->options.block_size <= std::min<int64_t>(heads, 16)
                                      : heads > 1 || inputs.q.device().is_cpu();
}

/// For tiles of 16 that hold the keys of one query.
const char* obstacle_to_listing(const AttentionCall& call, const AttentionInputs& inputs) {
  if (!call.numbers.is_plain || inputs.mask.defined() || call.dropout.drops_any())
    return "for a selection that does not fill its tiles, it takes no option but sinks and a positive scale";
  if (inputs.q.device().is_cpu()) return nullptr;
  if (is_deterministic()) return "for a selection that does not fill its tiles, a GPU adds up gradients in any order";
  return element_size(inputs.q.dtype()) > 2 || width_of(inputs) > kWidestOnHopper
             ? "on a GPU it takes only f16 and bf16, and for this selection widths up to 256"
             : nullptr;
}

}  // namespace

int64_t heads_sharing_lists(const AttentionCall& call, const AttentionInputs& inputs) {
  const Shape lists = call.selection()->matrices();
  const auto sharing = [&](int64_t count) { return heads_of(inputs.q) / std::max<int64_t>(count, 1); };
  return std::gcd(sharing(heads_of(inputs.k)), sharing(lists.empty() ? 1 : lists[-1]));
}

int tile_size(AttentionKernel kernel) {
  return kernel == tiles64 ? 64 : kernel == tiles32 ? 32 : kernel == tiles16 ? 16 : 0;
}

bool is_too_wide_for_a_warp(const AttentionInputs& inputs) {
  return inputs.q.device().is_cuda() && round_up(width_of(inputs), 8) * element_size(inputs.q.dtype()) > 512;
}

const char* obstacle(AttentionKernel kernel, const AttentionCall& call, const AttentionInputs& inputs) {
  const SelectionImpl* selection = call.selection();
  const Tensor& q = inputs.q;
  const int tile = tile_size(kernel);
  if (selection != nullptr && q.device().is_cpu() && tile != 64 && tile != 16)
    return "on the CPU it takes only patterns";
  if (kernel == rows) return nullptr;
  if (inputs.entry_bias.defined()) return "only the row kernel takes an entry_bias";
  if (call.product != nullptr) return "only the row kernel takes a product function";
  if (q.dtype() == DType::f64) return "only the row kernel takes f64";
  if (selection != nullptr && tile == 16 && !selection->fills_tiles(tile)) return obstacle_to_listing(call, inputs);
  if (q.device().is_cpu()) return nullptr;
  if (selection != nullptr && kernel == mixed) return "on a GPU it takes no selection";
  if (selection != nullptr && !selection->fills_tiles(tile) && (tile != 64 || width_of(inputs) > kWidestTile))
    return "the selection's block_size and queries are not multiples of its tile; tiles16 can do without that, and so "
           "can tiles64 up to width 128";
  const bool is_float32 = q.dtype() == DType::f32;
  if (is_float32 && (tile == 16 || tile == 64)) return "on a GPU it takes only f16 and bf16; tiles32 takes f32";
  if (tile == 64 && !is_hopper(q.device())) return "it needs a Hopper GPU";
  const bool can_be_wide = is_hopper(q.device()) && (is_float32 || (tile != 16 && tile != 32));
  return width_of(inputs) > (can_be_wide ? kWidestOnHopper : kWidestTile)
             ? "on Hopper, tiles64 takes widths up to 256, as tiles32 does in f32; otherwise a GPU's tiles take 128"
             : nullptr;
}

AttentionKernel cheapest_family(const AttentionCall& call, const AttentionInputs& inputs) {
  if (const SelectionImpl* selection = call.selection()) {
    for (const AttentionKernel kernel : {tiles64, tiles32, tiles16}) {
      if (selection->fills_tiles(tile_size(kernel)) && obstacle(kernel, call, inputs) == nullptr) return kernel;
    }
    return pays_to_list(call, inputs) ? tiles16 : pays_to_gather(call, inputs) ? tiles64 : rows;
  }
  return pays_to_gather_windows(call, inputs) ? tiles16 : choice_for_pattern(call, inputs).kernel;
}

bool has_boxes(const AttentionCall& call, const AttentionInputs& inputs) {
  return may_reorder(call, inputs) && !grids_of(call.pattern().impl()).empty();
}

bool pays_to_reorder(const AttentionCall& call, const AttentionInputs& inputs, AttentionKernel kernel) {
  const Choice choice = choice_for_pattern(call, inputs);
  return choice.is_reordered && choice.kernel == kernel;
}

bool has_room_for_windows(const AttentionCall& call, const AttentionInputs& inputs) {
  constexpr int kMostElements = 160 * 64;  // Four such matrices fit every GPU's shared memory.
  const int64_t width = width_of(inputs);
  if (inputs.q.device().is_cpu() || width > kWidestWindows || !may_reorder(call, inputs) ||
      obstacle(tiles16, call, inputs) != nullptr)
    return false;
  const std::vector<Windows>& parts = windows_of(call.pattern().impl());
  const auto fits = [&](const Windows& part) { return part.room * round_up(width, 32) <= kMostElements; };
  return !parts.empty() && std::ranges::all_of(parts, fits);
}

bool pays_to_gather_windows(const AttentionCall& call, const AttentionInputs& inputs) {
  if (!has_room_for_windows(call, inputs)) return false;
  const PatternImpl& pattern = call.pattern().impl();
  // Tiles in the tokens' own order would have folds.
  if (heads_of(inputs.k) < heads_of(inputs.q) && grids_of(pattern).empty()) return false;
  const Costs& costs = kCosts[costs_index(inputs)];
  const auto entries = static_cast<double>(pattern.nnz);
  double most_pairs = entries * costs.rows / costs.tiles16;
  if (costs.tiles64 != kAbsent) most_pairs = std::min(most_pairs, pairs_worth_gathering(pattern, width_of(inputs)));
  if (entries >= most_pairs) return false;  // That spares the plan.
  double pairs = 0;
  for (int part = 0; part < part_count(pattern); ++part)
    pairs += pairs_in_tiles(pattern_of_slots(pattern, part, Packing::rooms).impl(), SlotOrder::kStrip);
  return pairs < most_pairs;
}

bool reads_few_keys(const AttentionInputs& inputs, const AttentionCall& call) {
  const Tensor &q = inputs.q, &k = inputs.k;
  if (k.device().is_cuda() || element_size(k.dtype()) != 2) return false;
  const SelectionImpl* selection = call.selection();
  const double pairs = selection != nullptr
                           ? static_cast<double>(q.size(-2) * selection->given.size(-1)) * selection->options.block_size
                           : static_cast<double>(call.pattern().nnz()) /
                                 static_cast<double>(std::max<int64_t>(call.pattern().impl().matrices, 1));
  // Widening a key and a value for each pair takes about twice as long as doing so for each of a whole array's.
  return 2 * pairs * static_cast<double>(heads_of(q)) < static_cast<double>(heads_of(k) * k.size(-2));
}

bool needs_a_pattern(const AttentionCall& call, const AttentionInputs& inputs) {
  const SelectionImpl* selection = call.selection();
  if (selection == nullptr || inputs.q.device().is_cuda()) return false;
  if (selection->fills_tiles(16)) return true;
  if (call.kernel == automatic) return reads_few_keys(inputs, call) || cheapest_family(call, inputs) == rows;
  return call.kernel == tiles64 ? !pays_to_gather(call, inputs) : obstacle(call.kernel, call, inputs) != nullptr;
}

const PatternParts& pattern_parts(const Pattern& pattern, const AttentionInputs& inputs) {
  const int index = costs_index(inputs);
  return pattern.impl().plan<PatternParts>(inputs.q.device(), index,
                                           [&] { return split(pattern.impl(), kCosts[index]); });
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, AttentionKernel kernel) {
  if (const int tile = detail::tile_size(kernel); tile > 0) return stream << "tiles" << tile;
  return stream << (kernel == AttentionKernel::rows    ? "rows"
                    : kernel == AttentionKernel::mixed ? "mixed"
                                                       : "automatic");
}

}  // namespace lacuna
