#include "lacuna/sparse/conversions.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

Tensor to_dense(const CsrArg& x) {
  const OpScope scope("to_dense", x);
  const auto [rows, columns, values] = to_coo(x);
  const Shape own = x.pattern().shape();
  return owning(reshape(spread(values, rows * static_cast<double>(own[-1]) + columns, own.numel()), x.shape()));
}

Tensor to_dense(const BlockSparseArg& x) {
  const OpScope scope("to_dense", x);
  return to_dense(to_csr(x));
}

CsrTensor to_csr(const TensorArg& x) {
  const OpScope scope("to_csr", x);
  const int64_t rows = checked_pattern_shape(x.shape()), width = std::max<int64_t>(x.size(-1), 1);
  const Tensor flat = flatten(x), places = packed(flatten(nonzero(flat))),
               offsets = empty({rows + 1}, places.options());
  for_items(x.device(), rows + 1,
            steps::Bound{elements<int64_t>(places), places.numel(), width, elements<int64_t>(offsets)});
  const Tensor columns = packed(remainder(places, static_cast<double>(width)), DType::i32);
  return {make_pattern(x.shape(), {offsets, columns}), index_select(flat, 0, places)};
}

CsrTensor to_csr(const TensorArg& x, const Pattern& pattern) {
  const OpScope scope("to_csr", x);
  const Shape own = pattern.shape();
  require(x.shape() == concatenated(leading(x.shape(), static_cast<int>(own.size())), own), "x has shape ", x.shape(),
          ", which does not end with the pattern's ", own);
  return {pattern, values_at(x, pattern)};
}

CsrTensor to_csr(const CsrArg& x, const Pattern& pattern) {
  const OpScope scope("to_csr", x);
  require(pattern.shape() == x.pattern().shape(), "the patterns have shapes ", x.pattern().shape(), " and ",
          pattern.shape());
  if (&pattern.impl() == &x.pattern().impl()) return x;
  // A zero in front of the values stands for the entries that are not found.
  const Tensor found = to(x.pattern().find(pattern.rows(), pattern.columns()), x.device());
  return {pattern, index_select(pad(x.values(), {1, 0}), -1, found + 1)};
}

CsrTensor to_csr(const BlockSparseArg& x) {
  const OpScope scope("to_csr", x);
  return {x.pattern().pattern(), index_select(flatten(x.values(), -3), -1, entry_slots(x.pattern(), x.device()))};
}

BlockSparseTensor to_blocks(const TensorArg& x, const BlockPattern& pattern) {
  const OpScope scope("to_blocks", x);
  return to_blocks(to_csr(x, pattern.pattern()), pattern.block_size());
}

BlockSparseTensor to_blocks(const CsrArg& x, int block_size) {
  const OpScope scope("to_blocks", x);
  const BlockPattern blocks(x.pattern(), block_size);
  const Shape slots(blocks.tile_count(), block_size, block_size);
  const Tensor flat = spread(x.values(), entry_slots(blocks, x.device()), slots.numel());
  return {blocks, owning(reshape(flat, concatenated(leading(flat.shape(), 1), slots)))};
}

Coo to_coo(const CsrArg& x) {
  const OpScope scope("to_coo", x);
  return {to(x.pattern().rows(), x.device()), to(x.pattern().columns(), x.device()), x.values()};
}

}  // namespace lacuna
