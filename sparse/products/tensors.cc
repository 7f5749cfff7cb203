#include "lacuna/sparse/tensors.h"

#include <algorithm>
#include <ostream>

#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Shape checked_shape(const char* type, const Tensor& values, const Shape& stored, const Shape& pattern) {
  const OpScope scope(type);
  require_defined(values, "values");
  const Shape batch = leading(values.shape(), static_cast<int>(stored.size()));
  require(values.shape() == concatenated(batch, stored), "values has shape ", values.shape(),
          ", but for this pattern it must end with ", stored);
  return concatenated(batch, pattern);
}

void require_last_two(const Shape& shape, int a, int b) {
  const int first = wrap_dim(a, shape), second = wrap_dim(b, shape), last = static_cast<int>(shape.size()) - 1;
  require(std::min(first, second) == last - 1 && std::max(first, second) == last,
          "a sparse tensor swaps only its last two dimensions, not ", a, " and ", b);
}

}  // namespace

CsrTensor::CsrTensor(const Pattern& pattern, const Tensor& values)
    : SparseTensor(pattern, values, checked_shape("CsrTensor", values, {pattern.nnz()}, pattern.shape())) {}

CsrTensor CsrTensor::from_coo(const Tensor& rows, const Tensor& columns, const Tensor& values, const Shape& shape) {
  const OpScope scope("CsrTensor::from_coo");
  const Pattern pattern = Pattern::from_coo(rows, columns, shape);
  require_same_device(rows, "rows", values, "values");
  require(values.dim() > 0 && values.size(-1) == rows.numel(), "values has shape ", values.shape(), ", but there are ",
          rows.numel(), " places");
  return {pattern, spread(values, entries_at(pattern.impl(), rows, columns), pattern.nnz())};
}

BlockSparseTensor::BlockSparseTensor(const BlockPattern& pattern, const Tensor& values)
    : SparseTensor(pattern, values,
                   checked_shape("BlockSparseTensor", values,
                                 {pattern.tile_count(), pattern.block_size(), pattern.block_size()}, pattern.shape())) {
}

CsrTensor transpose(const CsrArg& x, int a, int b) {
  const OpScope scope("transpose", x);
  require_last_two(x.shape(), a, b);
  return {transpose(x.pattern()), index_select(x.values(), -1, transposed_csr(x.pattern().impl(), x.device()).entries)};
}

BlockSparseTensor transpose(const BlockSparseArg& x, int a, int b) {
  const OpScope scope("transpose", x);
  require_last_two(x.shape(), a, b);
  const Tensor& order = transposed_csr(x.pattern().layout().impl(), x.device()).entries;
  return {transpose(x.pattern()), transpose(index_select(present_values(x), -3, order), -2, -1)};
}

std::ostream& operator<<(std::ostream& stream, const CsrTensor& x) {
  return stream << "CsrTensor " << x.shape() << "\nrow_offsets " << x.pattern().row_offsets() << "\ncolumns "
                << x.pattern().columns() << "\nvalues " << x.values();
}

std::ostream& operator<<(std::ostream& stream, const BlockSparseTensor& x) {
  const Pattern layout = x.pattern().layout();
  return stream << "BlockSparseTensor " << x.shape() << "\ntile rows " << layout.rows() << "\ntile columns "
                << layout.columns() << "\nvalues\n"
                << x.values();
}

}  // namespace lacuna
