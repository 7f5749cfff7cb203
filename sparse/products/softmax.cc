#include "lacuna/sparse/softmax.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/products/kernels.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// The rows of values [..., nnz] (side 0) or [..., T, side, side].
struct SparseRows {
  Pattern layout;
  int side;

  Tensor run(const Tensor& x, const Tensor& grad) const {
    const Tensor out = empty(x.shape(), {kernel_dtype(x), x.device()});
    if (x.numel() > 0) {
      const Entries entries = entries_of(layout.impl(), x.device(), std::max(side, 1));
      kernels<RowReductionKernels>(x.device()).softmax(out, packed(x, out.dtype()), packed(grad, out.dtype()), entries);
    }
    return packed(out, x.dtype());
  }

  /// The sum of each entry's row, in differentiable ops.
  Tensor row_sums(const Tensor& x) const {
    const Tensor& rows = entry_rows(layout.impl(), x.device());
    const Tensor by_entry = side == 0 ? x : transpose(sum(x, -1), -2, -1);
    const Tensor sums = index_select(spread(by_entry, rows, layout.impl().row_count()), -1, rows);
    return side == 0 ? sums : unsqueeze(transpose(sums, -2, -1), -1);
  }

  Tensor softmax(const Tensor& x) const {
    const Tensor out = run(x, {});
    return record("softmax", out, {x}, {out}, [*this](const RuleContext& c) {
      if (!is_grad_enabled()) return Gradients{run(c.saved[0], c.grad)};
      const Tensor y = widened(c.saved[0]), grad = widened(c.grad);
      return Gradients{to(y * (grad - row_sums(grad * y)), c.grad.dtype())};
    });
  }
};

void check_arguments(const Tensor& values, const Shape& shape, int dim) {
  require_float(values, "the sparse tensor");
  require(wrap_dim(dim, shape) == wrap_dim(-1, shape), "a sparse softmax runs along the last dimension of ", shape,
          ", not along ", dim);
}

}  // namespace

CsrTensor softmax(const CsrArg& x, int dim) {
  const OpScope scope("softmax", x);
  check_arguments(x.values(), x.shape(), dim);
  const auto weights = [pattern = x.pattern()](const std::vector<Tensor>& saved) {
    return CsrTensor(pattern, saved[0]);
  };
  return x.with_values(annotated(SparseRows{x.pattern(), 0}.softmax(x.values()), "rows", x.pattern(), weights));
}

BlockSparseTensor softmax(const BlockSparseArg& x, int dim) {
  const OpScope scope("softmax", x);
  check_arguments(x.values(), x.shape(), dim);
  const BlockPattern pattern = x.pattern();
  const Tensor scores = with_absent_slots(pattern, x.values(), -kInfinity<double>);
  return x.with_values(
      with_absent_slots(pattern, SparseRows{pattern.layout(), pattern.block_size()}.softmax(scores), 0));
}

}  // namespace lacuna
