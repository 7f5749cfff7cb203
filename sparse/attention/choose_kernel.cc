#include "lacuna/sparse/attention/choose_kernel.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/sparse/attention/route.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/plan/tile_split.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {
namespace detail {
namespace {

/// The time that a kernel takes for one pair, forward and backward, in units of the fastest kernel's. Tile kernels pay
/// for every pair in a tile that they visit. Measured at width 64 with the `dispatch` benchmarks.
struct Costs {
  double tiles64, tiles32, tiles16, rows;
  /// With fewer rows than this, tiles cost their reads of the keys. So a tall tile then costs no more for its height.
  int least_rows;
  double merging;  ///< For each row of a pattern that two kernels share.
};
constexpr double kAbsent = kInfinity<double>;
constexpr std::array kCosts{
    Costs{.tiles64 = 1, .tiles32 = 1.1, .tiles16 = 1.5, .rows = 8, .least_rows = 64, .merging = 100},         // CPU
    Costs{.tiles64 = 1, .tiles32 = 2.3, .tiles16 = 3.4, .rows = 80, .least_rows = 32, .merging = 350},        // Hopper
    Costs{.tiles64 = kAbsent, .tiles32 = 2.3, .tiles16 = 3.4, .rows = 80, .least_rows = 32, .merging = 350},  // Other
                                                                                                              // GPUs
    Costs{.tiles64 = kAbsent,
          .tiles32 = 1,
          .tiles16 = kAbsent,
          .rows = 10,
          .least_rows = 32,
          .merging = 60},  // Float32 on a GPU
    Costs{.tiles64 = 1, .tiles32 = kAbsent, .tiles16 = kAbsent, .rows = 30, .least_rows = 32, .merging = 200},  // Wide
                                                                                                                // heads
};

bool is_hopper(Device device) { return gpu::architecture(device.index()) == 90; }

/// Which of the costs apply.
int costs_index(const Operands& x) {
  if (x.device.is_cpu()) return 0;
  return x.dtype == DType::f32 ? 3 : x.width > kWidestTile ? 4 : is_hopper(x.device) ? 1 : 2;
}

struct Choice {
  AttentionKernel kernel;
  double cost;
};

/// The best tile kernel, if one costs less than the choice so far.
Choice with_tiles(Choice best, const PatternImpl& pattern, const Costs& costs) {
  for (const auto& [kernel, cost] :
       {Choice{AttentionKernel::tiles64, costs.tiles64}, Choice{AttentionKernel::tiles32, costs.tiles32},
        Choice{AttentionKernel::tiles16, costs.tiles16}}) {
    // Even full tiles may not be enough to win.
    if (cost == kAbsent || static_cast<double>(pattern.nnz) * cost >= best.cost) continue;
    const int tile = tile_size(kernel);
    const double tile_cost =
        cost * tile * (pattern.height <= costs.least_rows ? std::min(tile, costs.least_rows) : tile);
    if (!has_at_most_tiles(pattern, tile, static_cast<std::int64_t>(std::min(best.cost / tile_cost, 0x1p62)))) continue;
    best = {kernel, tile_cost * static_cast<double>(tile_layout(pattern, tile).nnz())};
  }
  return best;
}

PatternParts split(const PatternImpl& pattern, const Costs& costs) {
  const int tile = costs.tiles64 == kAbsent ? 32 : 64;
  const double tile_cost = (tile == 64 ? costs.tiles64 : costs.tiles32) * tile * tile;
  const auto [tiled, scattered] = split_by_tiles(pattern, tile, static_cast<std::int64_t>(tile_cost / costs.rows));
  const Choice best = with_tiles({AttentionKernel::tiles16, kInfinity<double>}, tiled.impl(), costs);
  return {tiled, scattered, best.kernel,
          best.cost + costs.rows * static_cast<double>(scattered.nnz()) +
              costs.merging * static_cast<double>(pattern.row_count())};
}

AttentionKernel cheapest(const Pattern& pattern, const Costs& costs) {
  // Splitting takes time and memory, so it is tried only where tiles would be mostly empty.
  constexpr double kLeastWaste = 3.5, kLeastGain = 0.9;
  const auto entries = static_cast<double>(pattern.nnz());
  const Choice whole = with_tiles({AttentionKernel::rows, entries * costs.rows}, pattern.impl(), costs);
  const double least_split = kLeastWaste * entries + costs.merging * static_cast<double>(pattern.impl().row_count());
  if (whole.cost <= least_split || pattern.impl().height <= costs.least_rows ||
      (!pattern.impl().is_structured() && entries < 32 * static_cast<double>(pattern.impl().row_count())))
    return whole.kernel;
  return split(pattern.impl(), costs).cost < kLeastGain * whole.cost ? AttentionKernel::mixed : whole.kernel;
}

/// Widening a key and a value for each pair takes about twice as long as doing so for each of a whole array's.
bool are_few_of_the_keys(const AttentionInputs& inputs, double pairs_per_head) {
  const Tensor& k = inputs.k;
  return k.device().is_cpu() && element_size(k.dtype()) == 2 &&
         2 * pairs_per_head * static_cast<double>(heads_of(inputs.q)) < static_cast<double>(heads_of(k) * k.size(-2));
}

}  // namespace

bool reads_few_keys(const AttentionInputs& inputs, const Pattern& pattern) {
  return are_few_of_the_keys(inputs, static_cast<double>(pattern.nnz()) /
                                         static_cast<double>(std::max<std::int64_t>(pattern.impl().matrices, 1)));
}

Operands operands_of(const AttentionProblem& problem, Device device, const SelectionImpl* selection) {
  return {device, problem.dtype, std::max(problem.q.width, problem.v.width), problem.rule.entry_bias.defined(),
          selection};
}

int tile_size(AttentionKernel kernel) {
  if (kernel == AttentionKernel::tiles64) return 64;
  if (kernel == AttentionKernel::tiles32) return 32;
  return kernel == AttentionKernel::tiles16 ? 16 : 0;
}

const char* obstacle(AttentionKernel kernel, const Operands& operands) {
  if (operands.selection != nullptr && operands.device.is_cpu() && kernel != AttentionKernel::tiles64)
    return "on the CPU it takes only patterns";
  if (kernel == AttentionKernel::rows) return nullptr;
  if (operands.has_entry_bias) return "only the row kernel takes an entry_bias";
  if (operands.dtype == DType::f64) return "only the row kernel takes f64";
  if (operands.device.is_cpu()) return nullptr;
  const int tile = tile_size(kernel);
  if (operands.selection != nullptr && kernel != AttentionKernel::automatic) {
    if (kernel == AttentionKernel::mixed) return "on a GPU it takes no selection";
    if (!operands.selection->fills_tiles(tile) && (tile != 64 || operands.width > kWidestTile))
      return "the selection's block_size and queries are not multiples of its tile; only tiles64 can do without that, "
             "up to width 128";
  }
  if (operands.dtype == DType::f32) {
    if (tile == 16 || tile == 64) return "on a GPU it takes only f16 and bf16; tiles32 takes f32";
    return operands.width > (is_hopper(operands.device) ? kWidestOnHopper : kWidestTile)
               ? "in f32 it takes widths up to 256 on Hopper, and 128 on other GPUs"
               : nullptr;
  }
  if (tile == 64 && !is_hopper(operands.device)) return "it needs a Hopper GPU";
  const bool can_be_wide = is_hopper(operands.device) && tile != 16 && tile != 32;
  return operands.width > (can_be_wide ? kWidestOnHopper : kWidestTile)
             ? "on a GPU tiles64 takes widths up to 256, and the other tiles 128"
             : nullptr;
}

AttentionKernel choose_kernel(const AttentionInputs& inputs, const Pattern& pattern, AttentionKernel forced) {
  const Tensor& q = inputs.q;
  const Operands operands{q.device(), q.dtype(), std::max(q.size(-1), inputs.v.size(-1)), inputs.entry_bias.defined()};
  const char* why_not = obstacle(forced, operands);
  if (forced != AttentionKernel::automatic) {
    require(why_not == nullptr, "kernel ", forced, " cannot run here: ", why_not);
    return forced;
  }
  if (why_not != nullptr || reads_few_keys(inputs, pattern)) return AttentionKernel::rows;
  const int index = costs_index(operands);
  return pattern.impl().plan<AttentionKernel>(q.device(), index, [&] { return cheapest(pattern, kCosts[index]); });
}

std::optional<AttentionKernel> choose_kernel(const AttentionInputs& inputs, const SelectionImpl& selection,
                                             AttentionKernel forced) {
  using enum AttentionKernel;
  const Tensor& q = inputs.q;
  const Operands operands{q.device(), q.dtype(), std::max(q.size(-1), inputs.v.size(-1)), false, &selection};
  const auto can_run = [&](AttentionKernel kernel) { return obstacle(kernel, operands) == nullptr; };
  // A gathered tile costs as much however few keys it has.
  constexpr int kLeastGathered = 8;
  const bool pays_to_gather = selection.options.block_size >= kLeastGathered && can_run(tiles64);
  if (q.device().is_cpu()) {
    const double pairs = static_cast<double>(q.size(-2) * selection.given.size(-1)) * selection.options.block_size;
    const bool gathers = pays_to_gather && !selection.fills_tiles(16) &&
                         (forced == automatic ? !are_few_of_the_keys(inputs, pairs) : forced == tiles64);
    return gathers ? std::optional(tiles64) : std::nullopt;
  }
  if (forced != automatic) {
    if (const char* why_not = obstacle(forced, operands)) fail("kernel ", forced, " cannot run here: ", why_not);
    return forced;
  }
  for (const AttentionKernel kernel : {tiles64, tiles32, tiles16}) {
    if (selection.fills_tiles(tile_size(kernel)) && can_run(kernel)) return kernel;
  }
  return pays_to_gather ? tiles64 : rows;
}

const PatternParts& pattern_parts(const Pattern& pattern, const Operands& operands) {
  const int index = costs_index(operands);
  return pattern.impl().plan<PatternParts>(operands.device, index,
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
