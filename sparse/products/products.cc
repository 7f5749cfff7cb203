// sddmm and spmm are each other's gradient:
//   s = sddmm(a, b):  a_grad = spmm(s_grad, b)       b_grad = spmm(transpose(s_grad), a)
//   y = spmm(s, x):   s_grad = sddmm(y_grad, x)      x_grad = spmm(transpose(s), y_grad)

#include "lacuna/sparse/products.h"

#include "lacuna/engine/modes.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/products/dispatch.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// The dimensions that the operands' common batch has before the pattern's.
Shape batch_before(const Shape& pattern, const Shape& common) {
  const Shape own = leading(pattern, 2), whole = broadcast_shapes(common, own);
  const Shape batch = leading(whole, static_cast<int>(own.size()));
  require(whole == concatenated(batch, own), "the operands' leading dimensions ", common,
          " do not end with those of the pattern, ", pattern, "; expand() the pattern");
  return batch;
}

/// Whether x [..., Hk, rows, width] has a head for each group of the heads of `shape`. One head simply broadcasts.
bool has_grouped_heads(const Tensor& x, const Shape& shape) {
  return x.dim() > 2 && shape.size() > 2 && x.size(-3) > 1 && shape[-3] != x.size(-3) && shape[-3] % x.size(-3) == 0;
}

/// The shape that x has once each such head is repeated for its group.
Shape ungrouped_shape(const Tensor& x, const Shape& shape) {
  Shape own = x.shape();
  if (has_grouped_heads(x, shape)) own[-3] = shape[-3];
  return own;
}

Tensor ungrouped(const Tensor& x, const Shape& shape) {
  Shape repeated = x.shape();
  repeated.insert(-3, shape[-3] / x.size(-3));
  return flatten(expand(unsqueeze(x, -3), repeated), -4, -3);
}

Shape checked_batch(const Tensor& a, const Tensor& b, const Shape& pattern) {
  require_float(a, "a");
  require_alike(a, "a", b, "b");
  require(a.dim() >= 2 && b.dim() >= 2 && a.size(-1) == b.size(-1) && a.size(-2) == pattern[-2] &&
              b.size(-2) == pattern[-1],
          "a pattern of shape ", pattern, " calls for [..., ", pattern[-2], ", K] and [..., ", pattern[-1],
          ", K], not ", a.shape(), " and ", b.shape());
  return batch_before(pattern, broadcast_shapes(leading(a.shape(), 2), leading(ungrouped_shape(b, a.shape()), 2)));
}

template <class Sparse>
Shape checked_batch(const Sparse& sparse, const Tensor& x) {
  require_float(x, "x");
  require_alike(sparse.values(), "the sparse tensor", x, "x");
  require(x.dim() >= 2 && x.size(-2) == sparse.shape()[-1], "shapes ", sparse.shape(), " and ", x.shape(),
          " cannot be multiplied");
  return batch_before(sparse.pattern().shape(),
                      broadcast_shapes(leading(sparse.shape(), 2), leading(ungrouped_shape(x, sparse.shape()), 2)));
}

Tensor transposed_times(const CsrTensor& sparse, const Tensor& x, ProductOptions options) {
  return spmm(transpose(sparse), x, options);
}

/// Moving the tiles would take four times the product's own traffic, so a GPU reads them where they are.
Tensor transposed_times(const BlockSparseTensor& sparse, const Tensor& x, ProductOptions options) {
  if (is_grad_enabled() || x.device().is_cpu()) return spmm(transpose(sparse), x, options);
  const BlockSparseTensor shuffled(transpose(sparse.pattern()), present_values(sparse));
  if (spmm_kernel(shuffled, x, options) != ProductKernel::tiles) return spmm(transpose(sparse), x, options);
  const BlockPattern turned = shuffled.pattern();
  const Tensor& places = transposed_csr(sparse.pattern().layout().impl(), x.device()).entries;
  const bool* present = elements<bool>(present_slots(sparse.pattern(), x.device()));
  return RawProduct{ProductKernel::tiles, turned.layout(), turned.block_size(),      checked_batch(shuffled, x),
                    turned.shape(),       present,         elements<int64_t>(places)}
      .spmm(flatten(shuffled.values(), -3), x);
}

template <class Sparse, class Structure>
Tensor record_sddmm(const Tensor& values, const Tensor& a, const Tensor& b, const Structure& pattern,
                    ProductOptions options) {
  return record("sddmm", values, {a, b}, {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b)},
                [pattern, options, a_shape = a.shape(), b_shape = b.shape()](const RuleContext& c) {
                  const Sparse grad(pattern, c.grad);
                  return Gradients{
                      c.needs(0) ? sum_to(spmm(grad, c.saved[1], options), a_shape) : Tensor(),
                      c.needs(1) ? sum_to(transposed_times(grad, c.saved[0], options), b_shape) : Tensor()};
                });
}

template <class Sparse>
Tensor record_spmm(const Tensor& out, const Sparse& sparse, const Tensor& x, ProductOptions options) {
  const Tensor values = sparse.values();
  return record(
      "spmm", out, {values, x}, {only_if(x.requires_grad(), values), only_if(values.requires_grad(), x)},
      [pattern = sparse.pattern(), options, values_shape = values.shape(), x_shape = x.shape()](const RuleContext& c) {
        return Gradients{
            c.needs(0) ? sum_to(sddmm(c.grad, c.saved[1], pattern, options).values(), values_shape) : Tensor(),
            c.needs(1) ? sum_to(transposed_times(Sparse(pattern, c.saved[0]), c.grad, options), x_shape) : Tensor()};
      });
}

bool are_mixed(const Tensor& a, const Tensor& b) { return is_float32_beside(a, b) || is_float32_beside(b, a); }
Tensor rounded_for(const Tensor& x, const Tensor& other) {
  return is_float32_beside(x, other) ? to(x, other.dtype()) : x;
}

Tensor turned(const Tensor& b) {
  require_defined(b, "b");
  require(b.dim() >= 2, "b must be [..., K, N], not ", b.shape());
  return transpose(b, -2, -1);
}

template <class Sparse>
Tensor times(const Located<Sparse>& sparse, const Tensor& x) {
  const OpScope scope("matmul", sparse);
  require_defined(x, "x");
  return x.dim() == 1 ? clone(squeeze(spmm(sparse, unsqueeze(x, -1)), -1)) : spmm(sparse, x);
}

template <class Sparse>
Tensor times(const TensorArg& x, const Sparse& sparse) {
  const OpScope scope("matmul", x);
  require(x.dim() > 0 && x.size(-1) == sparse.shape()[-2], "shapes ", x.shape(), " and ", sparse.shape(),
          " cannot be multiplied");
  if (x.dim() == 1) return matmul(transpose(sparse), x);
  return owning(transpose(spmm(transpose(sparse), transpose(x, -2, -1)), -2, -1));
}

}  // namespace

ProductKernel sddmm_kernel(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options) {
  const OpScope scope("sddmm_kernel", a);
  checked_batch(a, b, pattern.shape());
  return choose_product_kernel(PatternProduct::sddmm, pattern, 0, a, options.kernel);
}

ProductKernel sddmm_kernel(const TensorArg& a, const Tensor& b, const BlockPattern& pattern, ProductOptions options) {
  const OpScope scope("sddmm_kernel", a);
  checked_batch(a, b, pattern.shape());
  return choose_product_kernel(PatternProduct::sddmm, pattern.pattern(), pattern.block_size(), a, options.kernel);
}

ProductKernel spmm_kernel(const CsrArg& sparse, const Tensor& x, ProductOptions options) {
  const OpScope scope("spmm_kernel", sparse);
  checked_batch(sparse, x);
  return choose_product_kernel(PatternProduct::spmm, sparse.pattern(), 0, x, options.kernel);
}

ProductKernel spmm_kernel(const BlockSparseArg& sparse, const Tensor& x, ProductOptions options) {
  const OpScope scope("spmm_kernel", sparse);
  checked_batch(sparse, x);
  return choose_product_kernel(PatternProduct::spmm, sparse.pattern().pattern(), sparse.pattern().block_size(), x,
                               options.kernel);
}

// The tile kernels work on blocks and the others on CSR, so each format turns into the other where its kernel says so.

CsrTensor sddmm(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options) {
  const OpScope scope("sddmm", a);
  if (are_mixed(a, b)) return sddmm(rounded_for(a, b), rounded_for(b, a), pattern, options);
  const ProductKernel kernel = sddmm_kernel(a, b, pattern, options);
  if (has_grouped_heads(b, a.shape())) return sddmm(a, ungrouped(b, a.shape()), pattern, options);
  if (kernel == ProductKernel::tiles)
    return to_csr(sddmm(a, b, BlockPattern(pattern, product_tile(pattern)), {kernel}));
  const Tensor values =
      RawProduct{kernel, pattern, 1, checked_batch(a, b, pattern.shape()), pattern.shape()}.sddmm(a, b);
  return {pattern, annotated(record_sddmm<CsrTensor>(values, a, b, pattern, options), kernel, pattern)};
}

BlockSparseTensor sddmm(const TensorArg& a, const Tensor& b, const BlockPattern& pattern, ProductOptions options) {
  const OpScope scope("sddmm", a);
  if (are_mixed(a, b)) return sddmm(rounded_for(a, b), rounded_for(b, a), pattern, options);
  const ProductKernel kernel = sddmm_kernel(a, b, pattern, options);
  if (has_grouped_heads(b, a.shape())) return sddmm(a, ungrouped(b, a.shape()), pattern, options);
  const int side = pattern.block_size();
  if (kernel != ProductKernel::tiles) return to_blocks(sddmm(a, b, pattern.pattern(), {kernel}), side);
  const Shape batch = checked_batch(a, b, pattern.shape());
  const Tensor flat = RawProduct{kernel, pattern.layout(), side, batch, pattern.shape()}.sddmm(a, b);
  const Tensor values =
      with_absent_slots(pattern, owning(reshaped(flat, concatenated(batch, {pattern.tile_count(), side, side}))), 0);
  return {pattern,
          annotated(record_sddmm<BlockSparseTensor>(values, a, b, pattern, options), kernel, pattern.pattern())};
}

Tensor spmm(const CsrArg& sparse, const Tensor& x, ProductOptions options) {
  const OpScope scope("spmm", sparse);
  if (const Tensor values = sparse.values(); are_mixed(values, x))
    return spmm(sparse.with_values(rounded_for(values, x)), rounded_for(x, values), options);
  const ProductKernel kernel = spmm_kernel(sparse, x, options);
  if (has_grouped_heads(x, sparse.shape())) return spmm(sparse, ungrouped(x, sparse.shape()), options);
  const Pattern pattern = sparse.pattern();
  if (kernel == ProductKernel::tiles) return spmm(to_blocks(sparse, product_tile(pattern)), x, {kernel});
  const Tensor out = RawProduct{kernel, pattern, 1, checked_batch(sparse, x), pattern.shape()}.spmm(sparse.values(), x);
  return annotated(record_spmm<CsrTensor>(out, sparse, x, options), kernel, pattern);
}

Tensor spmm(const BlockSparseArg& sparse, const Tensor& x, ProductOptions options) {
  const OpScope scope("spmm", sparse);
  if (const Tensor values = sparse.values(); are_mixed(values, x))
    return spmm(sparse.with_values(rounded_for(values, x)), rounded_for(x, values), options);
  const ProductKernel kernel = spmm_kernel(sparse, x, options);
  if (has_grouped_heads(x, sparse.shape())) return spmm(sparse, ungrouped(x, sparse.shape()), options);
  if (kernel != ProductKernel::tiles) return spmm(to_csr(sparse), x, {kernel});
  const BlockPattern pattern = sparse.pattern();
  const Tensor values = flatten(with_absent_slots(pattern, detach(sparse.values()), 0), -3);
  const RawProduct product{kernel,
                           pattern.layout(),
                           pattern.block_size(),
                           checked_batch(sparse, x),
                           pattern.shape(),
                           elements<bool>(present_slots(pattern, x.device()))};
  const Tensor out = product.spmm(values, x);
  return annotated(record_spmm<BlockSparseTensor>(out, sparse, x, options), kernel, pattern.pattern());
}

CsrTensor masked_matmul(const TensorArg& a, const Tensor& b, const Pattern& pattern, ProductOptions options) {
  const OpScope scope("masked_matmul", a);
  return sddmm(a, turned(b), pattern, options);
}

BlockSparseTensor masked_matmul(const TensorArg& a, const Tensor& b, const BlockPattern& pattern,
                                ProductOptions options) {
  const OpScope scope("masked_matmul", a);
  return sddmm(a, turned(b), pattern, options);
}

Tensor matmul(const CsrArg& sparse, const Tensor& x) { return times(sparse, x); }
Tensor matmul(const BlockSparseArg& sparse, const Tensor& x) { return times(sparse, x); }
Tensor matmul(const TensorArg& x, const CsrTensor& sparse) { return times(x, sparse); }
Tensor matmul(const TensorArg& x, const BlockSparseTensor& sparse) { return times(x, sparse); }

}  // namespace lacuna
