#include "lacuna/sparse/attention/fused.h"

#include <algorithm>

#include <array>
#include <cmath>

#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/sparse/attention/mixed_attention.h"
#include "lacuna/sparse/attention/problem.h"
#include "lacuna/sparse/attention/route.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

Shape output_shape(const Tensor& q, const Tensor& v) { return concatenated(leading(q.shape(), 1), v.size(-1)); }

/// [..., H, rows, width] as [B, H, rows, width].
Shape four_dimensional(const Shape& shape) {
  return {leading(shape, 3).numel(), shape.size() > 2 ? shape[-3] : 1, shape[-2], shape[-1]};
}

int64_t padded_width(int64_t width, Device device) {
  return round_up(std::max<int64_t>(width, 1), device.is_cpu() ? 16 : 8);
}

bool has_rows_outside_heads(const Tensor& x) { return x.dim() > 2 && x.strides()[-3] < x.strides()[-2]; }

bool kernel_can_read(const Tensor& x) {
  if (x.dtype() != kernel_dtype(x) || x.size(3) != padded_width(x.size(3), x.device()) || x.strides()[3] != 1)
    return false;
  if (x.device().is_cpu()) return true;
  for (int dim = 0; dim < 3; ++dim) {
    if (x.size(dim) > 1 && (x.strides()[dim] == 0 || x.strides()[dim] % 8 != 0)) return false;
  }
  return reinterpret_cast<std::uintptr_t>(x.data_ptr()) % 16 == 0;
}

bool suits_sharing(const AttentionProblem& p, const Pattern& pattern) {
  const bool is_dense = pattern.nnz() / p.k.rows == pattern.impl().row_count();
  return is_dense && p.bias.data != nullptr && p.bias.dtype == p.dtype && p.bias.row_stride != 0 &&
         p.bias.column_stride != 0 && p.bias.matrix.repeat() > 1 && !p.dropout.drops_any() &&
         std::max(p.q.width, p.v.width) <= kWidestSharing &&
         p.head_count * ceil_div(std::max(p.q.rows, p.k.rows), 64) <= INT32_MAX;
}

/// A problem, and the tensors that it points into.
class Arrangement {
 public:
  Arrangement(const FusedAttention& call, const std::vector<Tensor>& inputs) : batch_(leading(inputs[0].shape(), 2)) {
    problem.q = read(inputs[FusedAttention::kQuery]);
    problem.k = read(inputs[FusedAttention::kKey]);
    problem.v = read(inputs[FusedAttention::kValue]);
    problem.k.by_key_head = problem.v.by_key_head = true;
    problem.head_count = batch_.numel();
    problem.dtype = kernel_dtype(inputs[0]);
    problem.scale = call.scale;
    problem.pattern_matrix = BatchIndexer(leading(call.pattern.shape(), 2), batch_);
    problem.bias = read_bias(inputs[FusedAttention::kBias], 2);
    problem.entry_bias = read_bias(inputs[FusedAttention::kEntryBias], 1);
    problem.key_bias = read_bias(inputs[FusedAttention::kKeyBias], 2);
    problem.dropout = call.dropout;
    if (inputs[0].device().is_cuda() && call.kernel == AttentionKernel::tiles64 && suits_sharing(problem, call.pattern))
      problem.sharing = problem.bias.matrix.repeat();
  }

  /// In place if its strides allow, else as a copy padded with zeros.
  Heads read(const Tensor& input) {
    Tensor x = reshaped(input, four_dimensional(input.shape()));
    if (!kernel_can_read(x)) {
      const Tensor unpadded = std::exchange(x, allocate_like(x, x.shape()));
      if (x.size(3) > unpadded.size(3)) fill(x, 0);
      copy(narrowed(x, 3, 0, unpadded.size(3)), unpadded);
    }
    return describe(x);
  }

  /// Allocates a result of this shape for the kernel to write. Heads and rows lie in memory in the order that they
  /// have in `model`, so that a model that keeps [B, rows, H, D] never copies.
  Tensor write(Heads& heads, const Tensor& model, const Shape& shape) {
    const Tensor x = allocate_like(model, four_dimensional(shape));
    heads = describe(x);
    return reshaped(narrowed(x, 3, 0, shape[-1]), shape);
  }

  AttentionProblem problem;

 private:
  static Tensor allocate_like(const Tensor& model, const Shape& shape) {
    const TensorOptions options(kernel_dtype(model), model.device());
    const int64_t width = padded_width(shape[3], model.device());
    if (!has_rows_outside_heads(model)) return empty({shape[0], shape[1], shape[2], width}, options);
    return transposed(empty({shape[0], shape[2], shape[1], width}, options), 1, 2);
  }

  Heads describe(const Tensor& x) {
    kept_.push_back(x);
    const Shape strides = x.strides();
    return {x.data_ptr(), strides[0], strides[1], strides[2], x.size(0), x.size(1), x.size(2), x.size(3)};
  }

  Bias read_bias(Tensor bias, int own_dims) {
    if (!bias.defined()) return {};
    for (int dim = 0; dim < bias.dim() && !bias.requires_grad(); ++dim) {
      if (bias.strides()[dim] == 0) bias = narrowed(bias, dim, 0, 1);
    }
    const Tensor& x = kept_.emplace_back(packed(bias, kernel_dtype(bias)));
    const int64_t rows = own_dims == 2 && x.dim() > 1 ? x.size(-2) : 1, columns = x.dim() > 0 ? x.size(-1) : 1;
    return {.data = x.data_ptr(),
            .dtype = x.dtype(),
            .matrix = BatchIndexer(leading(x.shape(), own_dims), batch_),
            .matrix_stride = rows * columns,
            .row_stride = rows > 1 ? columns : 0,
            .column_stride = columns > 1 ? 1 : 0};
  }

  Shape batch_;
  std::vector<Tensor> kept_;
};

/// Drops the padding and returns to the input's dtype.
Tensor finished(const Tensor& result, DType dtype) {
  const bool padded = result.size(-1) != padded_width(result.size(-1), result.device());
  if (!padded && result.dtype() == dtype) return owning(result);
  const TensorOptions options(dtype, result.device());
  if (!has_rows_outside_heads(result)) return cloned(result, options);
  return owning(transposed(cloned(transposed(result, -3, -2), options), -3, -2));
}

/// Adds up the query heads that share each head of `input`.
Tensor summed_over_groups(const Tensor& gradient, const Tensor& input) {
  if (gradient.shape() == input.shape()) return finished(gradient, input.dtype());
  const Shape own = four_dimensional(input.shape());
  const Tensor groups = reshaped(gradient, {own[0], own[1], gradient.size(-3) / own[1], own[2], own[3]});
  return packed(reshaped(sum(groups, 2), input.shape()), input.dtype());
}

/// Allocates the gradients of the biases that need one, as [copies, ...].
void prepare_bias_gradients(AttentionProblem& problem, const RuleContext& context, std::vector<Tensor>& gradients) {
  constexpr double kBytesForCopies = 64 << 20;
  const std::array<std::pair<int, Bias*>, 3> biases{{{FusedAttention::kBias, &problem.bias},
                                                     {FusedAttention::kEntryBias, &problem.entry_bias},
                                                     {FusedAttention::kKeyBias, &problem.key_bias}}};
  const TensorOptions wide(compute_dtype(problem.dtype), context.grad.device());
  const auto needs_copies = [&](int input, const Bias& bias) {
    if (input == FusedAttention::kBias && problem.sharing > 0) return false;  // Those kernels make their own.
    return (wide.device.is_cpu() || is_deterministic()) && context.needs(input) && bias.matrix.repeats();
  };
  const auto stretch_of = [&](const Bias& bias) { return wide.device.is_cpu() ? 1 : bias.matrix.stretch(); };
  double bytes_per_head = 0;
  for (const auto& [input, bias] : biases) {
    if (needs_copies(input, *bias))
      bytes_per_head += static_cast<double>(context.saved[input].numel() * element_size(wide.dtype)) /
                        static_cast<double>(stretch_of(*bias));
  }
  if (bytes_per_head > 0) {
    problem.heads_at_once = std::clamp<int64_t>(std::llround(kBytesForCopies / bytes_per_head), 1, problem.head_count);
    problem.heads_in_turn = ceil_div(problem.head_count, std::min<int64_t>(problem.heads_at_once, num_threads()));
  }
  for (const auto& [input, bias] : biases) {
    if (!context.needs(input)) continue;
    if (needs_copies(input, *bias)) {
      bias->stretch = wide.device.is_cpu() ? problem.heads_in_turn : stretch_of(*bias);
      bias->copies = std::min(wide.device.is_cpu() ? INT64_MAX : ceil_div(problem.heads_at_once - 1, bias->stretch) + 1,
                              ceil_div(problem.head_count, bias->stretch));
    }
    bias->copy_stride = context.saved[input].numel();
    gradients[input] = zeros({bias->copies, bias->copy_stride}, wide);
    // A bias that is the same along a row leaves the softmax as it is.
    if (bias->column_stride != 0) bias->grad = gradients[input].data_ptr();
  }
}

}  // namespace

FusedAttention::Forward FusedAttention::forward(const std::vector<Tensor>& inputs) const {
  if (kernel == AttentionKernel::mixed) return mixed_forward(*this, inputs);
  const Tensor& q = inputs[kQuery];
  const Shape shape = output_shape(q, inputs[kValue]);
  if (shape.numel() == 0 || pattern.nnz() == 0) return {zeros(shape, q.options()), {}};

  Arrangement arranged(*this, inputs);
  AttentionProblem& problem = arranged.problem;
  const Tensor out = arranged.write(problem.out, q, shape);
  const Tensor statistics = empty({problem.head_count, q.size(-2), 2}, {compute_dtype(q.dtype()), q.device()});
  problem.statistics = statistics.data_ptr();

  if (const int tile = tile_size(kernel); tile > 0) {
    const TilePlan& plan = tile_plan(pattern.impl(), tile, q.device());
    kernels<TileAttentionKernels>(q.device()).forward(problem, plan, tile);
  } else {
    const RowLists& rows = row_lists(pattern.impl(), Along::rows, false, q.device());
    kernels<RowAttentionKernels>(q.device()).forward(problem, rows);
  }
  const bool scales_late = q.device().is_cuda() && tile_size(kernel) > 0 && !problem.has_extras();
  return {finished(out, q.dtype()), statistics, scales_late ? scale : 1};
}

std::vector<Tensor> FusedAttention::backward(const RuleContext& context) const {
  if (kernel == AttentionKernel::mixed) return mixed_backward(*this, context);
  const std::vector<Tensor>& saved = context.saved;
  const Tensor &q = saved[kQuery], &k = saved[kKey], &v = saved[kValue], &statistics = saved[kInputCount + 1];
  std::vector<Tensor> gradients(kInputCount);
  if (!statistics.defined()) {
    for (int i = 0; i < kInputCount; ++i) gradients[i] = context.needs(i) ? zeros_like(saved[i]) : Tensor();
    return gradients;
  }

  Arrangement arranged(*this, saved);
  AttentionProblem& problem = arranged.problem;
  problem.out = arranged.read(saved[kInputCount]);
  problem.out_grad = arranged.read(context.grad);
  problem.statistics = statistics.data_ptr();
  const auto per_query_head = [&](const Tensor& x) {
    return concatenated(leading(q.shape(), 2), {x.size(-2), x.size(-1)});
  };
  const Tensor q_grad = arranged.write(problem.q_grad, q, q.shape());
  const Tensor k_grad = arranged.write(problem.k_grad, k, per_query_head(k));
  const Tensor v_grad = arranged.write(problem.v_grad, v, per_query_head(v));
  prepare_bias_gradients(problem, context, gradients);

  if (const int tile = tile_size(kernel); tile > 0) {
    const TilePlan& plan = tile_plan(pattern.impl(), tile, q.device());
    kernels<TileAttentionKernels>(q.device()).backward(problem, plan, tile);
  } else {
    const RowLists& rows = row_lists(pattern.impl(), Along::rows, false, q.device());
    const RowLists& columns = row_lists(pattern.impl(), Along::columns, saved[kEntryBias].defined(), q.device());
    kernels<RowAttentionKernels>(q.device()).backward(problem, rows, columns);
  }

  gradients[kQuery] = finished(q_grad, q.dtype());
  gradients[kKey] = summed_over_groups(k_grad, k);
  gradients[kValue] = summed_over_groups(v_grad, v);
  for (const int bias : {kBias, kEntryBias, kKeyBias}) {
    if (!gradients[bias].defined()) continue;
    const Tensor total = gradients[bias].size(0) == 1 ? gradients[bias] : sum(gradients[bias], 0);
    gradients[bias] = packed(reshaped(total, saved[bias].shape()), saved[bias].dtype());
  }
  return gradients;
}

}  // namespace lacuna::detail
