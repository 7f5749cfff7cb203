// The product of two sparse tensors.

#include <array>
#include <memory>
#include <optional>

#include "lacuna/engine/modes.h"
#include "lacuna/engine/record.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/index.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/sparse_product_kernels.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/settings.h"

namespace lacuna {

using namespace detail;

namespace {

using Matrix = SparseProductSums::Matrix;

Segments pairs_by_entry(const Pattern& a, const Pattern& b, Device device) {
  const Tensor met = packed(a.impl().csr(device).columns, DType::i64);
  return row_segments(device, {entries_of(b.impl(), device), elements<int64_t>(met)}, a.nnz());
}

/// The patterns of c = a b, and the pairs of entries that meet.
struct Factorisation {
  Factorisation(const Pattern& first, const Pattern& second, Device home, const std::optional<Pattern>& product = {})
      : device(home),
        a(first),
        b(second),
        by_entry(pairs_by_entry(a, b, device)),
        by_row(by_entry.grouped(a.impl().csr(device).offsets)),
        c(product ? *product : find_pattern()) {}

  Meetings meetings() const {
    return {entries_of(a.impl(), device), entries_of(b.impl(), device), by_entry.raw(), by_row.raw()};
  }

  Pattern find_pattern() const {
    if (by_row.total == 0) return by_row.pattern(by_row.array(DType::i32), b.impl().width);
    const CsrBuffers found = kernels<SparseProductKernels>(device).find_pattern(meetings());
    return make_pattern({a.impl().height, b.impl().width}, {found.offsets.tensor(), found.columns.tensor()});
  }

  int64_t nnz(int operand) const { return (operand == Matrix::kA ? a : operand == Matrix::kB ? b : c).nnz(); }

  Device device;
  Pattern a, b;
  Segments by_entry, by_row;
  Pattern c;
};

/// The values of one matrix, from those of the other two, unless they are `known`. Their gradients are sums of the same
/// kind.
Tensor sums_of_products(const std::shared_ptr<const Factorisation>& f, Matrix result, const Tensor& x, const Tensor& y,
                        const Tensor& known = {}) {
  const auto of_x = static_cast<Matrix>((result + 1) % 3), of_y = static_cast<Matrix>((result + 2) % 3);
  const Shape batch = broadcast_shapes(leading(x.shape(), 1), leading(y.shape(), 1));
  const auto shape_of = [&](Matrix operand) { return concatenated(batch, f->nnz(operand)); };
  std::array<Tensor, 3> values;
  values[of_x] = packed(broadcast(x, shape_of(of_x))), values[of_y] = packed(broadcast(y, shape_of(of_y)));
  values[result] = known.defined() ? known : empty(shape_of(result), x.options());
  if (f->c.nnz() == 0) fill(values[result], 0);
  for (int64_t member = 0; member < batch.numel() && f->c.nnz() > 0 && !known.defined(); ++member) {
    SparseProductSums sums{f->meetings(), entries_of(f->c.impl(), f->device), result, x.dtype()};
    if (f->device.is_cuda()) {
      sums.a_rows = elements<int64_t>(entry_rows(f->a.impl(), f->device));
      sums.most_terms = result == Matrix::kC   ? row_lengths(f->a.impl()).longest
                        : result == Matrix::kA ? f->by_entry.lengths.longest
                                               : f->a.impl().height;
    }
    for (int i = 0; i < 3; ++i)
      sums.values[i] = elements<std::byte>(values[i]) + member * f->nnz(i) * element_size(x.dtype());
    kernels<SparseProductKernels>(f->device).find_sums(sums);
  }
  return record("sparse_matmul", values[result], {x, y}, {only_if(y.requires_grad(), x), only_if(x.requires_grad(), y)},
                [f, of_x, of_y, x_shape = x.shape(), y_shape = y.shape()](const RuleContext& c) {
                  return Gradients{
                      c.needs(0) ? sum_to(sums_of_products(f, of_x, c.saved[1], c.grad), x_shape) : Tensor(),
                      c.needs(1) ? sum_to(sums_of_products(f, of_y, c.grad, c.saved[0]), y_shape) : Tensor()};
                });
}

/// cuSPARSE takes longer to start, but is up to 1.6 times as fast on many short rows. It counts in 32 bits.
bool suits_cusparse(const PatternImpl& a, const PatternImpl& b) {
  constexpr double kLeastWork = 15e6, kWorkOfAnEntry = 4, kMostPairsInARow = 128;
  const auto entries = static_cast<double>(a.nnz);
  const double pairs = entries * static_cast<double>(b.nnz) / static_cast<double>(std::max<int64_t>(b.height, 1));
  return pairs + kWorkOfAnEntry * entries >= kLeastWork && pairs <= kMostPairsInARow * static_cast<double>(a.height) &&
         b.nnz > 0 && b.nnz <= INT32_MAX && entries * static_cast<double>(row_lengths(b).longest) <= INT32_MAX;
}

std::optional<CsrTensor> product_by_cusparse(const CsrTensor& a, const CsrTensor& b) {
  const Device device = a.device();
  if (device.is_cpu() || is_deterministic() || a.values().dim() > 1 || b.values().dim() > 1 ||
      !suits_cusparse(a.pattern().impl(), b.pattern().impl()))
    return {};
  std::vector<Tensor> kept;
  const auto narrow = [&](const CsrTensor& x) {
    const Csr& csr = x.pattern().impl().csr(device);
    return NarrowCsr{kept.emplace_back(packed(csr.offsets, DType::i32)), csr.columns,
                     kept.emplace_back(packed(x.values())), x.shape()[1]};
  };
  const std::optional<WholeProduct> c = kernels<SparseProductKernels>(device).cusparse(narrow(a), narrow(b));
  if (!c) return {};
  const Csr csr{packed(c->offsets.tensor(), DType::i64), c->columns.tensor()};
  return CsrTensor(make_pattern({a.shape()[0], b.shape()[1]}, csr), c->values.tensor());
}

}  // namespace

CsrTensor matmul(const CsrArg& a, const CsrTensor& b) {
  const OpScope scope("matmul", a);
  require_float(a.values(), "a");
  require_alike(a.values(), "a", b.values(), "b");
  require_one_matrix(a.pattern());
  require_one_matrix(b.pattern());
  require(a.shape()[-1] == b.shape()[-2], "shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  const Device device = a.device();
  // The CPU's kernels take memory for each column.
  if (constexpr int64_t kMostColumnsPerEntry = 8; device.is_cpu() && b.shape()[-1] / kMostColumnsPerEntry > b.nnz()) {
    const CompactColumns used = compact_columns(to(b.pattern(), device));
    const CsrTensor narrow = matmul(a, CsrTensor(used.pattern, b.values()));
    const Csr& csr = narrow.pattern().impl().csr(device);
    const Tensor columns = packed(index_select(used.columns, 0, csr.columns), DType::i32);
    return {make_pattern({a.shape()[-2], b.shape()[-1]}, {csr.offsets, columns}), narrow.values()};
  }
  const Tensor x = widened(a.values()), y = widened(b.values());
  const std::optional<CsrTensor> known = product_by_cusparse(a.with_values(x), b.with_values(y));
  if (known && !(is_grad_enabled() && (x.requires_grad() || y.requires_grad())))
    return known->with_values(to(known->values(), a.dtype()));
  const auto f = std::make_shared<const Factorisation>(a.pattern(), b.pattern(), device,
                                                       known ? std::optional(known->pattern()) : std::nullopt);
  return {f->c, to(sums_of_products(f, Matrix::kC, x, y, known ? known->values() : Tensor()), a.dtype())};
}

}  // namespace lacuna
