#include "lacuna/sparse/products/dispatch.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/ops/detail/widen.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/instruction_set.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna {
namespace detail {
namespace {

// The thresholds for sddmm and spmm, measured with the `products` benchmarks.

/// A CsrTensor's values must move to tiles and back. That pays only for well filled tiles and wide operands.
constexpr double kLeastGpuFill = 0.6;
constexpr double kLeastCpuFill = 0.8;
constexpr int64_t kLeastWidthForGpuSddmmTiles = 64;
constexpr int64_t kLeastWidthForTiles = 256;
/// A row is a hub if it alone would keep its team busy for longer than the other teams need for all the rest.
constexpr int64_t kGpuTeams = 4096;
constexpr int64_t kCpuTeams = 16;
constexpr int64_t kShortestHub = 512;
/// On a GPU, so is one so long that a single team's sum would drift.
constexpr int64_t kLongestPlainRow = 16384;
/// Below this mean length, a GPU's team spends more on starting a row than on its entries.
constexpr int64_t kShortestMeanRow = 4;
/// Up to so many entries, or for spmm rows, times the width, a GPU spends its time waiting.
constexpr double kFewProducts = 64 * 50000, kFewSums = 64 * 4096;
/// From this mean length on, cuSPARSE has the fastest float32 sddmm, if there are no hubs.
constexpr int64_t kCusparseMeanRow = 64;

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
  return has_at_most_tiles(pattern, tile, static_cast<int64_t>(static_cast<double>(pattern.nnz) / share / tile / tile));
}

DType operand_dtype(const RawProduct& call, const Tensor& x) {
  return call.kernel == ProductKernel::tiles && x.dtype() == DType::bf16 && multiplies_bf16() ? x.dtype()
                                                                                              : kernel_dtype(x);
}

Tensor aligned(const RawProduct& call, const Tensor& x) {
  const Tensor ready = packed(x, operand_dtype(call, x));
  return reinterpret_cast<std::uintptr_t>(ready.data_ptr()) % 32 == 0 ? ready : cloned(ready);
}

/// x broadcast to [batch..., own...], but with 1s for the batch if all its members would be the same.
Tensor members_of(const Tensor& x, const Shape& batch, const Shape& own) {
  const bool is_shared = leading(x.shape(), static_cast<int>(own.size())).numel() == 1;
  return broadcast(x, concatenated(is_shared ? Shape(std::vector<int64_t>(batch.size(), 1)) : batch, own));
}

/// Tiles are whole, so rows are padded with zeros to a multiple of their side, and so is the width.
Shape padded_shape(const RawProduct& call, const Shape& shape, Device device) {
  return concatenated(leading(shape, 2), {round_up(shape[-2], call.side),
                                          round_up(shape[-1], device.is_cuda() && call.side == 1 ? 8 : 16)});
}

Tensor corner(const Tensor& x, const Shape& shape) { return view(x, shape, x.strides()); }

Tensor flat_rows(const RawProduct& call, const Tensor& x) {
  const auto outer = static_cast<int>(call.batch.size());
  const int64_t rows = product(x.shape(), outer, x.dim() - 1);
  return broadcast(reshaped(x, {product(x.shape(), 0, outer), rows, x.size(-1)}),
                   {call.batch.numel(), rows, x.size(-1)});
}

Tensor dense_operand(const RawProduct& call, const Tensor& x) {
  const Tensor given = members_of(x, call.batch, concatenated(leading(call.shape, 2), {x.size(-2), x.size(-1)}));
  const Shape shape = padded_shape(call, given.shape(), x.device());
  if (shape == given.shape()) return flat_rows(call, aligned(call, given));
  const Tensor padded = zeros(shape, {operand_dtype(call, x), x.device()});
  copy(corner(padded, given.shape()), given);
  return flat_rows(call, padded);
}

void add_plan(SparseProduct& problem, ProductKernel kernel, const PatternImpl& pattern, Device device) {
  const bool is_sddmm = problem.product == PatternProduct::sddmm;
  if (kernel == ProductKernel::cusparse) {
    const auto narrow = [&] { return packed(pattern.csr(device).offsets, DType::i32); };
    problem.narrow_offsets = elements<int32_t>(pattern.plan(device, 0, narrow));
  } else if (kernel == ProductKernel::entries || (device.is_cuda() && is_sddmm && kernel != ProductKernel::rows)) {
    problem.entry_rows = elements<int64_t>(entry_rows(pattern, device));
  } else if (device.is_cuda() && kernel != ProductKernel::tiny) {
    problem.rows_by_length = elements<int64_t>(rows_by_length(pattern, device));
  }
}

void run(const RawProduct& call, PatternProduct product, const Tensor& values, const Tensor& by_row, Tensor by_column) {
  const PatternImpl& pattern = call.layout.impl();
  const Device device = values.device();
  const int64_t batch = values.size(0), width = by_row.size(2);
  if (product == PatternProduct::sddmm && call.kernel == ProductKernel::tiles && device.is_cpu() &&
      by_column.dtype() == values.dtype())
    by_column = cloned(transposed(reshaped(by_column, {batch, by_column.size(1) / call.side, call.side, width}), 2, 3));
  if (product == PatternProduct::spmm && call.kernel == ProductKernel::entries && row_lengths(pattern).shortest == 0)
    fill(by_row, 0);
  SparseProduct problem{product,
                        by_column.dtype(),
                        entries_of(pattern, device, call.side),
                        batch,
                        width,
                        {values.data_ptr(), by_row.data_ptr(), by_column.data_ptr()},
                        {values.strides()[0], by_row.strides()[0], by_column.strides()[0]}};
  problem.turned_entries = call.turned_entries, problem.present = call.present;
  add_plan(problem, call.kernel, pattern, device);
  const ProductKernels& family = kernels<ProductKernels>(device);
  const std::array by_kernel{family.rows, family.entries, family.tiles, family.cusparse, family.tiny};
  by_kernel.at(static_cast<int>(call.kernel) - static_cast<int>(ProductKernel::rows))(problem);
}

}  // namespace

int product_tile(const Pattern& pattern) {
  return pattern.impl().plan(Device::cpu(), 0, [&] { return fills_tiles(pattern.impl(), 32, 0.7) ? 32 : 16; });
}

ProductKernel choose_product_kernel(PatternProduct product, const Pattern& pattern, int block_size, const Tensor& x,
                                    ProductKernel forced) {
  const PatternImpl& self = pattern.impl();
  if (forced != ProductKernel::automatic) {
    const char* why_not = obstacle(forced, self, block_size, x);
    require(why_not == nullptr, "kernel ", forced, " cannot run here: ", why_not);
    return forced;
  }
  const bool on_gpu = x.device().is_cuda(), is_gpu_sddmm = on_gpu && product == PatternProduct::sddmm;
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
      std::max<int64_t>(leading(x.shape(), 2).numel() / std::max<int64_t>(self.matrices, 1), 1) * x.size(-1));
  if (is_gpu_sddmm ? across * static_cast<double>(self.nnz) <= kFewProducts
                   : on_gpu && !has_hubs && across * static_cast<double>(self.row_count()) <= kFewSums &&
                         across * static_cast<double>(self.nnz) <= 4 * kFewProducts)
    return ProductKernel::tiny;
  if (has_hubs) return ProductKernel::entries;
  const int64_t mean_row = self.nnz / std::max<int64_t>(self.row_count(), 1);
  if (!is_gpu_sddmm) return on_gpu && mean_row < kShortestMeanRow ? ProductKernel::entries : ProductKernel::rows;
  // It takes the members of a batch one at a time.
  const bool suits_cusparse = x.dim() == 2 && x.dtype() == DType::f32 && mean_row >= kCusparseMeanRow;
  return suits_cusparse && can_run(ProductKernel::cusparse) ? ProductKernel::cusparse : ProductKernel::entries;
}

Tensor RawProduct::sddmm(const Tensor& a, const Tensor& b) const {
  const int64_t stored = Shape(layout.nnz(), side, side).numel();
  if (batch.numel() == 0 || stored == 0 || a.size(-1) == 0) return zeros(concatenated(batch, stored), a.options());
  const Tensor values = empty(concatenated(batch, stored), {kernel_dtype(a), a.device()});
  run(*this, PatternProduct::sddmm, reshaped(values, {batch.numel(), stored}), dense_operand(*this, a),
      dense_operand(*this, b));
  return packed(values, a.dtype());
}

Tensor RawProduct::spmm(const Tensor& values, const Tensor& x) const {
  const Shape result = concatenated(concatenated(batch, leading(shape, 1)), x.size(-1));
  const int64_t stored = values.size(-1);
  if (result.numel() == 0 || stored == 0) return zeros(result, x.options());
  const Tensor out = empty(padded_shape(*this, result, x.device()), {kernel_dtype(x), x.device()});
  const Tensor weights = aligned(*this, members_of(values, batch, {stored}));
  run(*this, PatternProduct::spmm,
      broadcast(reshaped(weights, {weights.numel() / stored, stored}), {batch.numel(), stored}), flat_rows(*this, out),
      dense_operand(*this, x));
  return out.shape() == result ? packed(out, x.dtype()) : cloned(corner(out, result), x.options());
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, ProductKernel kernel) {
  constexpr std::array kNames{"automatic", "rows", "entries", "tiles", "cusparse", "tiny"};
  return stream << kNames.at(static_cast<int>(kernel));
}

}  // namespace lacuna
