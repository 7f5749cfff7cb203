// The sums of a sparse tensor's rows and columns, and spmm's mean, max and min.

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/kernels.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor row_means(const CsrTensor& sparse, const Tensor& x) {
  const Tensor& offsets = sparse.pattern().impl().csr(x.device()).offsets;
  const Tensor totals = spmm(to(sparse, compute_dtype(x.dtype())), widened(x));
  const Tensor lengths = clamp(offsets[{1, INT64_MAX}] - offsets[{0, -1}], 1, kInfinity<double>);
  return to(totals / to(reshape(lengths, concatenated(leading(sparse.pattern().shape(), 1), 1)), totals.dtype()),
            x.dtype());
}

/// A kernel finds which products win. Only those are then formed on the tape, so no other takes memory.
Tensor row_extremes(const CsrTensor& sparse, const Tensor& x, bool largest) {
  const Pattern pattern = sparse.pattern();
  const Shape outer = broadcast_shapes(leading(sparse.shape(), 2), leading(x.shape(), 2));
  const Shape batch = leading(outer, static_cast<int>(pattern.shape().size()) - 2);
  const int64_t members = batch.numel(), rows = pattern.impl().row_count(), channels = x.size(-1);
  const int64_t columns = pattern.impl().matrices * x.size(-2);
  // The zeros in front are the factors of an empty row.
  const Tensor values = pad(
      reshape(expand(widened(sparse.values()), concatenated(batch, sparse.nnz())), {members, sparse.nnz()}), {1, 0});
  const Tensor table =
      pad(reshape(expand(widened(x), concatenated(outer, {x.size(-2), channels})), {members, columns, channels}),
          {0, 0, 1, 0});
  const Tensor best_entries = empty({members, rows * channels}, {DType::i64, x.device()});
  const Tensor best_columns = empty({members, rows, channels}, best_entries.options());
  if (best_entries.numel() > 0) {
    kernels<RowReductionKernels>(x.device())
        .winners({entries_of(pattern.impl(), x.device()), members, channels, columns, largest ? 1.0 : -1.0,
                  table.dtype(), values.data_ptr(), table.data_ptr(), elements<int64_t>(best_entries),
                  elements<int64_t>(best_columns)});
  }
  const Shape shape = concatenated(outer, {pattern.shape()[-2], channels});
  return to(reshape(gather(values, 1, best_entries), shape) * reshape(gather(table, 1, best_columns), shape),
            x.dtype());
}

}  // namespace

Tensor spmm(const CsrArg& sparse, const Tensor& x, Aggregation how) {
  const OpScope scope("spmm", sparse);
  if (how == Aggregation::sum) return spmm(sparse, x);
  spmm_kernel(sparse, x);  // For its checks.
  return how == Aggregation::mean ? row_means(sparse, x) : row_extremes(sparse, x, how == Aggregation::max);
}

Tensor spmm(const BlockSparseArg& sparse, const Tensor& x, Aggregation how) {
  const OpScope scope("spmm", sparse);
  return how == Aggregation::sum ? spmm(sparse, x) : spmm(to_csr(sparse), x, how);
}

Tensor spmm(const Pattern& pattern, const TensorArg& x, Aggregation how) {
  const OpScope scope("spmm", x);
  return spmm(CsrTensor(pattern, broadcast(ones({}, x.options()), {pattern.nnz()})), x, how);
}

Tensor sum(const CsrArg& x, int dim) {
  const OpScope scope("sum", x);
  const int from_end = wrap_dim(dim, x.shape()) - static_cast<int>(x.shape().size());
  require(from_end >= -2, "dim ", dim, " of shape ", x.shape(), " is neither the rows nor the columns");
  if (from_end == -2) return sum(transpose(x), -1);
  const Pattern pattern = x.pattern();
  const Tensor terms = is_floating_point(x.dtype()) ? x.values() : to(x.values(), DType::i64);
  const Tensor sums = spread(terms, entry_rows(pattern.impl(), x.device()), pattern.impl().row_count());
  return owning(reshape(sums, leading(x.shape(), 1)));
}

Tensor sum(const BlockSparseArg& x, int dim) {
  const OpScope scope("sum", x);
  return sum(to_csr(x), dim);
}

}  // namespace lacuna
