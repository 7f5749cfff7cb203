#include "lacuna/sparse/attention/choose_kernel.h"

#include <algorithm>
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
  double merging;  ///< For each row of a pattern that two kernels share.
};
constexpr Costs kCpuCosts{.tiles64 = 1, .tiles32 = 1.1, .tiles16 = 1.5, .rows = 8, .merging = 100};
constexpr Costs kGpuCosts{.tiles64 = 1, .tiles32 = 2.3, .tiles16 = 3.4, .rows = 80, .merging = 350};

const Costs& costs_on(Device device) { return device.is_cpu() ? kCpuCosts : kGpuCosts; }

struct Choice {
  AttentionKernel kernel;
  double cost;
};

/// The best tile kernel, if one costs less than the choice so far.
Choice with_tiles(Choice best, const PatternImpl& pattern, Device device) {
  const Costs& costs = costs_on(device);
  for (const auto& [kernel, cost] :
       {Choice{AttentionKernel::tiles64, costs.tiles64}, Choice{AttentionKernel::tiles32, costs.tiles32},
        Choice{AttentionKernel::tiles16, costs.tiles16}}) {
    // Even full tiles may not be enough to win.
    if ((kernel == AttentionKernel::tiles64 && !has_tiles64(device)) ||
        static_cast<double>(pattern.nnz) * cost >= best.cost)
      continue;
    const int tile = tile_size(kernel);
    const double tile_cost = cost * tile * tile;
    if (!has_at_most_tiles(pattern, tile, static_cast<std::int64_t>(std::min(best.cost / tile_cost, 0x1p62)))) continue;
    best = {kernel, tile_cost * static_cast<double>(tile_layout(pattern, tile).nnz())};
  }
  return best;
}

PatternParts split(const PatternImpl& pattern, Device device) {
  const Costs& costs = costs_on(device);
  const int tile = has_tiles64(device) ? 64 : 32;
  const double tile_cost = (tile == 64 ? costs.tiles64 : costs.tiles32) * tile * tile;
  const auto [tiled, scattered] = split_by_tiles(pattern, tile, static_cast<std::int64_t>(tile_cost / costs.rows));
  const Choice best = with_tiles({AttentionKernel::tiles16, kInfinity<double>}, tiled.impl(), device);
  return {tiled, scattered, best.kernel,
          best.cost + costs.rows * static_cast<double>(scattered.nnz()) +
              costs.merging * static_cast<double>(pattern.row_count())};
}

AttentionKernel cheapest(const Pattern& pattern, Device device) {
  // Splitting takes time and memory, so it is tried only where tiles would be mostly empty.
  constexpr double kLeastWaste = 3.5, kLeastGain = 0.9;
  const Costs& costs = costs_on(device);
  const auto entries = static_cast<double>(pattern.nnz());
  const Choice whole = with_tiles({AttentionKernel::rows, entries * costs.rows}, pattern.impl(), device);
  const double least_split = kLeastWaste * entries + costs.merging * static_cast<double>(pattern.impl().row_count());
  if (whole.cost <= least_split ||
      (!pattern.impl().is_structured() && entries < 32 * static_cast<double>(pattern.impl().row_count())))
    return whole.kernel;
  return split(pattern.impl(), device).cost < kLeastGain * whole.cost ? AttentionKernel::mixed : whole.kernel;
}

}  // namespace

bool has_tiles64(Device device) { return device.is_cpu() || gpu::architecture(device.index()) == 90; }

int tile_size(AttentionKernel kernel) {
  if (kernel == AttentionKernel::tiles64) return 64;
  if (kernel == AttentionKernel::tiles32) return 32;
  return kernel == AttentionKernel::tiles16 ? 16 : 0;
}

const char* obstacle(AttentionKernel kernel, DType dtype, Device device, std::int64_t width, bool has_entry_bias) {
  if (kernel == AttentionKernel::rows) return nullptr;
  if (has_entry_bias) return "only the row kernel takes an entry_bias";
  if (device.is_cpu()) return dtype == DType::f64 ? "on the CPU it does not take f64" : nullptr;
  if (element_size(dtype) != 2) return "on a GPU it takes only f16 and bf16";
  if (width > kWidestTile) return "on a GPU it takes widths up to 128";
  return kernel == AttentionKernel::tiles64 && !has_tiles64(device) ? "it needs a Hopper GPU" : nullptr;
}

AttentionKernel choose_kernel(const AttentionInputs& inputs, const Pattern& pattern, AttentionKernel forced) {
  const Tensor& q = inputs.q;
  const char* why_not = obstacle(forced == AttentionKernel::automatic ? AttentionKernel::tiles16 : forced, q.dtype(),
                                 q.device(), std::max(q.size(-1), inputs.v.size(-1)), inputs.entry_bias.defined());
  if (forced != AttentionKernel::automatic) {
    require(why_not == nullptr, "kernel ", forced, " cannot run here: ", why_not);
    return forced;
  }
  if (why_not != nullptr) return AttentionKernel::rows;
  return pattern.impl().plan<AttentionKernel>(q.device(), 0, [&] { return cheapest(pattern, q.device()); });
}

const PatternParts& pattern_parts(const Pattern& pattern, Device device) {
  return pattern.impl().plan<PatternParts>(device, 0, [&] { return split(pattern.impl(), device); });
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, AttentionKernel kernel) {
  if (const int tile = detail::tile_size(kernel); tile > 0) return stream << "tiles" << tile;
  return stream << (kernel == AttentionKernel::rows    ? "rows"
                    : kernel == AttentionKernel::mixed ? "mixed"
                                                       : "automatic");
}

}  // namespace lacuna
