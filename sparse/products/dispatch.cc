#include "lacuna/sparse/products/dispatch.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna {
namespace detail {
namespace {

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
/// On a GPU, so is one so long that a single team's sum would drift.
constexpr std::int64_t kLongestPlainRow = 16384;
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

}  // namespace

int product_tile(const Pattern& pattern) {
  return pattern.impl().plan(Device::cpu(), 0, [&] { return fills_tiles(pattern.impl(), 32, 0.7) ? 32 : 16; });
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
    const auto judge = [&] { return fills_tiles(self, 16, on_gpu ? kLeastGpuFill : kLeastCpuFill); };
    const bool is_wide = x.size(-1) >= (is_gpu_sddmm ? kLeastWidthForGpuSddmmTiles : kLeastWidthForTiles);
    if (is_wide && self.plan(x.device(), 0, judge)) return ProductKernel::tiles;
  }
  const bool has_hubs =
      row_lengths(self).longest > (on_gpu ? std::clamp(self.nnz / kGpuTeams, kShortestHub, kLongestPlainRow)
                                          : std::max(kShortestHub, self.nnz / kCpuTeams));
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

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, ProductKernel kernel) {
  constexpr std::array kNames{"automatic", "rows", "entries", "tiles", "cusparse", "tiny"};
  return stream << kNames.at(static_cast<int>(kernel));
}

}  // namespace lacuna
