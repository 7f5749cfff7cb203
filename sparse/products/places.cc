#include "lacuna/sparse/products/places.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// Calls visit(slot) for each entry in order.
template <class Visit>
void for_slots(const BlockPattern& blocks, const Visit& visit) {
  const Pattern pattern = blocks.pattern(), layout = blocks.layout();
  const RunRows& runs = pattern.impl().runs();
  const Csr& tiles = layout.impl().csr(Device::cpu());
  const auto* offsets = elements<int64_t>(tiles.offsets);
  const auto* columns = elements<int32_t>(tiles.columns);
  const int64_t side = blocks.block_size(), height = pattern.impl().height;
  for (int64_t row = 0; row < runs.size(); ++row) {
    const int64_t own_row = row % height, inner_row = own_row % side;
    int64_t tile = offsets[row / height * layout.impl().height + own_row / side];
    for (const Run run : runs[row]) {
      for (int64_t i = 0; i < run.count; ++i) {
        while (run.at(i) >= (columns[tile] + 1) * side) ++tile;
        visit((tile * side + inner_row) * side + run.at(i) - columns[tile] * side);
      }
    }
  }
}

}  // namespace

Tensor spread(const Tensor& values, const Tensor& positions, int64_t size) {
  const Tensor blank = broadcast(zeros({}, values.options()), concatenated(leading(values.shape(), 1), size));
  return index_add(blank, -1, positions, values);
}

Tensor values_at(const Tensor& dense, const Pattern& pattern) {
  const Shape shape = pattern.shape();
  const auto rank = static_cast<int>(shape.size());
  Shape own;
  for (int dim = -rank; dim < 0; ++dim) own.push_back(dim < -dense.dim() ? 1 : dense.size(dim));
  const TensorOptions options(DType::i64, dense.device());
  const Shape own_rows = leading(own, 1);
  const Tensor row_starts = reshaped(arange(own_rows.numel(), options) * static_cast<double>(own[-1]), own_rows);
  Tensor positions = index_select(reshaped(broadcast(row_starts, leading(shape, 1)), pattern.impl().row_count()), 0,
                                  entry_rows(pattern.impl(), options.device));
  if (own[-1] > 1) positions = positions + packed(pattern.impl().csr(options.device).columns, options);
  return index_select(reshape(dense, concatenated(leading(dense.shape(), rank), own.numel())), -1, positions);
}

const Tensor& entry_slots(const BlockPattern& pattern, Device device) {
  const auto build = [&] {
    const Tensor positions = empty({pattern.nnz()}, DType::i64);
    auto* next = elements<int64_t>(positions);
    for_slots(pattern, [&](int64_t slot) { *next++ = slot; });
    return packed(positions, {DType::i64, device});
  };
  return pattern.pattern().impl().plan(device, pattern.block_size(), build);
}

Tensor present_slots(const BlockPattern& pattern, Device device) {
  const Shape slots(pattern.tile_count(), pattern.block_size(), pattern.block_size());
  if (slots.numel() == pattern.nnz()) return {};
  const auto build = [&] {
    const Tensor mask = zeros(slots, DType::boolean);
    bool* present = elements<bool>(mask);
    for_slots(pattern, [&](int64_t slot) { present[slot] = true; });
    return packed(mask, {DType::boolean, device});
  };
  return pattern.pattern().impl().plan(device, pattern.block_size(), build);
}

Tensor with_absent_slots(const BlockPattern& pattern, const Tensor& values, double fill) {
  const Tensor present = present_slots(pattern, values.device());
  return present.defined() ? where(present, values, fill) : values;
}

}  // namespace lacuna::detail
