#include "lacuna/sparse/detail/dispatch.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/sparse/detail/row_plan.h"
#include "lacuna/sparse/detail/tile_plan.h"
#include "lacuna/sparse/detail/tile_split.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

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
constexpr std::int64_t kWidestGpuTile = 128;

const Costs& costs_on(Device device) { return device.is_cpu() ? kCpuCosts : kGpuCosts; }
bool has_tiles64(Device device) { return device.is_cpu() || gpu::architecture(device.index()) == 90; }

/// Why a tile kernel cannot run; null if it can.
const char* obstacle(AttentionKernel kernel, const Tensor& q, const Tensor& v, const AttentionOptions& options) {
  if (options.entry_bias.defined()) return "only the row kernel takes an entry_bias";
  if (q.device().is_cpu()) return q.dtype() == DType::f64 ? "on the CPU it does not take f64" : nullptr;
  if (element_size(q.dtype()) != 2) return "on a GPU it takes only f16 and bf16";
  if (std::max(q.size(-1), v.size(-1)) > kWidestGpuTile) return "on a GPU it takes widths up to 128";
  return kernel == AttentionKernel::tiles64 && !has_tiles64(q.device()) ? "it needs a Hopper GPU" : nullptr;
}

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

// The thresholds for sddmm and spmm, measured with the `products` benchmarks.

/// A CsrTensor's values must move to tiles and back. That pays only for well filled tiles and wide operands.
constexpr double kLeastGpuFill = 0.6;
constexpr double kLeastCpuFill = 0.8;
constexpr std::int64_t kLeastWidthForGpuSddmmTiles = 64;
constexpr std::int64_t kLeastWidthForTiles = 256;
/// A row is a hub if it alone would keep its team busy for longer than the other teams need for all the rest.
constexpr std::int64_t kGpuTeams = 4096;
constexpr std::int64_t kCpuTeams = 16;
constexpr std::int64_t kShortestHub = 512;
/// Below this mean length, a GPU's team spends more on starting a row than on its entries.
constexpr std::int64_t kShortestMeanRow = 4;
/// Up to so many entries, or for spmm rows, times the width, a GPU spends its time waiting.
constexpr double kFewProducts = 64 * 50000, kFewSums = 64 * 4096;
/// From this mean length on, cuSPARSE has the fastest float32 sddmm, if there are no hubs.
constexpr std::int64_t kCusparseMeanRow = 64;

const char* obstacle(ProductKernel kernel, const PatternImpl& pattern, int block_size, const Tensor& x) {
  const bool is_half = element_size(x.dtype()) == 2;
  if (kernel == ProductKernel::tiles) {
    if (block_size % 16 != 0) return "the block size must be a multiple of 16";
    return x.device().is_cuda() && !is_half ? "on a GPU it takes only f16 and bf16" : nullptr;
  }
  if (kernel == ProductKernel::tiny && x.device().is_cpu()) return "it needs a GPU";
  if (kernel != ProductKernel::cusparse) return nullptr;
  if (x.device().is_cpu() || is_half) return "it takes only f32 and f64 on a GPU";
  if (pattern.matrices != 1 || pattern.nnz > INT32_MAX) return "it takes one matrix of fewer than 2^31 entries";
  return is_deterministic() ? "it is not deterministic" : nullptr;
}

bool fills_tiles(const PatternImpl& pattern, int tile, double share) {
  return has_at_most_tiles(pattern, tile,
                           static_cast<std::int64_t>(static_cast<double>(pattern.nnz) / share / tile / tile));
}

struct TileVerdict {
  bool wins;
};

}  // namespace

int product_tile(const Pattern& pattern) {
  return pattern.impl().plan<int>(Device::cpu(), 0, [&] { return fills_tiles(pattern.impl(), 32, 0.7) ? 32 : 16; });
}

ProductKernel choose_product_kernel(Product product, const Pattern& pattern, int block_size, const Tensor& x,
                                    ProductKernel forced) {
  const PatternImpl& self = pattern.impl();
  if (forced != ProductKernel::automatic) {
    const char* why_not = obstacle(forced, self, block_size, x);
    require(why_not == nullptr, "kernel ", forced, " cannot run here: ", why_not);
    return forced;
  }
  const bool on_gpu = x.device().is_cuda(), is_gpu_sddmm = on_gpu && product == Product::sddmm;
  const auto can_run = [&](ProductKernel kernel) { return obstacle(kernel, self, block_size, x) == nullptr; };
  if (can_run(ProductKernel::tiles)) {
    if (block_size > 0) return ProductKernel::tiles;
    const auto judge = [&] { return TileVerdict{fills_tiles(self, 16, on_gpu ? kLeastGpuFill : kLeastCpuFill)}; };
    const bool is_wide = x.size(-1) >= (is_gpu_sddmm ? kLeastWidthForGpuSddmmTiles : kLeastWidthForTiles);
    if (is_wide && self.plan<TileVerdict>(x.device(), 0, judge).wins) return ProductKernel::tiles;
  }
  const bool has_hubs = row_lengths(self).longest > std::max(kShortestHub, self.nnz / (on_gpu ? kGpuTeams : kCpuTeams));
  const auto across = static_cast<double>(
      std::max<std::int64_t>(leading(x.shape(), 2).numel() / std::max<std::int64_t>(self.matrices, 1), 1) * x.size(-1));
  if (is_gpu_sddmm ? across * static_cast<double>(self.nnz) <= kFewProducts
                   : on_gpu && !has_hubs && across * static_cast<double>(self.row_count()) <= kFewSums &&
                         across * static_cast<double>(self.nnz) <= 4 * kFewProducts)
    return ProductKernel::tiny;
  if (has_hubs) return ProductKernel::entries;
  const std::int64_t mean_row = self.nnz / std::max<std::int64_t>(self.row_count(), 1);
  if (!is_gpu_sddmm) return on_gpu && mean_row < kShortestMeanRow ? ProductKernel::entries : ProductKernel::rows;
  // It takes the members of a batch one at a time.
  const bool suits_cusparse = x.dim() == 2 && x.dtype() == DType::f32 && mean_row >= kCusparseMeanRow;
  return suits_cusparse && can_run(ProductKernel::cusparse) ? ProductKernel::cusparse : ProductKernel::entries;
}

int tile_size(AttentionKernel kernel) {
  if (kernel == AttentionKernel::tiles64) return 64;
  if (kernel == AttentionKernel::tiles32) return 32;
  return kernel == AttentionKernel::tiles16 ? 16 : 0;
}

AttentionKernel choose_attention_kernel(const Tensor& q, const Tensor& v, const Pattern& pattern,
                                        const AttentionOptions& options) {
  if (options.kernel != AttentionKernel::automatic) {
    const char* why_not = options.kernel == AttentionKernel::rows ? nullptr : obstacle(options.kernel, q, v, options);
    require(why_not == nullptr, "kernel ", options.kernel, " cannot run here: ", why_not);
    return options.kernel;
  }
  if (obstacle(AttentionKernel::tiles16, q, v, options) != nullptr) return AttentionKernel::rows;
  return pattern.impl().plan<AttentionKernel>(q.device(), 0, [&] { return cheapest(pattern, q.device()); });
}

const PatternParts& pattern_parts(const Pattern& pattern, Device device) {
  return pattern.impl().plan<PatternParts>(device, 0, [&] { return split(pattern.impl(), device); });
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, ProductKernel kernel) {
  constexpr std::array kNames{"automatic", "rows", "entries", "tiles", "cusparse", "tiny"};
  return stream << kNames.at(static_cast<int>(kernel));
}

std::ostream& operator<<(std::ostream& stream, AttentionKernel kernel) {
  if (const int tile = detail::tile_size(kernel); tile > 0) return stream << "tiles" << tile;
  return stream << (kernel == AttentionKernel::rows    ? "rows"
                    : kernel == AttentionKernel::mixed ? "mixed"
                                                       : "automatic");
}

}  // namespace lacuna
