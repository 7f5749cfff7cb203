#include "lacuna/ops/loss.h"

#include "lacuna/engine/detail/fused.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor counted(const Tensor& targets, const CrossEntropyOptions& options) {
  return ne(to(targets, DType::i64), static_cast<double>(options.ignore_index));
}

/// What the sum of the rows' losses is divided by; undefined unless the reduction is the mean.
Tensor denominator(const Tensor& targets, const CrossEntropyOptions& options, DType dtype) {
  if (options.reduction != Reduction::mean) return {};
  const Tensor count = sum(counted(targets, options));
  return evaluate(Formula::maximum, {count, 1.0}, dtype);
}

Tensor reduce_rows(const Tensor& losses, Reduction reduction, const Tensor& count, DType dtype) {
  if (reduction == Reduction::none) return to(losses, dtype);
  return to(reduction == Reduction::sum ? sum(losses) : sum(losses) / count, dtype);
}

Tensor cross_entropy_definition(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const Tensor counts = counted(targets, options);
  const Tensor picked = gather(log_softmax(widened(logits)), -1, unsqueeze(where(counts, targets, 0), -1));
  const Tensor losses = where(counts, -squeeze(picked, -1), 0);
  return reduce_rows(losses, options.reduction, denominator(targets, options, losses.dtype()), logits.dtype());
}

void run_rows(SoftmaxResult result, const Tensor& out, const Tensor& logits, const Tensor& targets,
              std::int64_t ignored, const Tensor& row_weights = {}) {
  const Tensor positions = checked_positions(targets, logits.size(-1), ignored);
  if (out.numel() == 0) return;
  kernels<SoftmaxKernels>(out.device())
      .forward({result, out, packed(logits, kernel_dtype(logits)), positions, ignored, row_weights});
}

/// Applies `loss` to each pair of elements, in the compute dtype, and reduces.
template <class Loss>
Tensor elementwise_loss(std::string_view name, const TensorArg& input, const Tensor& targets, LossOptions options,
                        Loss loss) {
  const OpScope scope(name, input);
  require_float(input, "the input");
  require_alike(input, "the input", targets, "targets");
  require(input.shape() == targets.shape(), "the input has shape ", input.shape(), " but targets has ",
          targets.shape());
  const Tensor losses = loss(widened(input), widened(targets));
  if (options.reduction == Reduction::none) return to(losses, input.dtype());
  return to(options.reduction == Reduction::sum || losses.numel() == 0 ? sum(losses) : mean(losses), input.dtype());
}

}  // namespace

Tensor cross_entropy(const TensorArg& logits, const Tensor& targets, CrossEntropyOptions options) {
  const OpScope scope("cross_entropy", logits);
  require_float(logits, "logits");
  require_index(targets, "targets");
  require_same_device(logits, "logits", targets, "targets");
  require(logits.dim() > 0 && logits.size(-1) > 0 && leading(logits.shape(), 1) == targets.shape(), "logits has shape ",
          logits.shape(), " and targets ", targets.shape(), ", but they must be [..., classes] and [...]");
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  require(options.ignore_index >= -kExact && options.ignore_index <= kExact,
          "ignore_index must be within 2^53 of 0, not ", options.ignore_index);

  const Tensor losses = empty(targets.shape(), {compute_dtype(logits.dtype()), logits.device()});
  run_rows(SoftmaxResult::target_loss, losses, logits, targets, options.ignore_index);
  const Tensor count = denominator(targets, options, losses.dtype());
  const Tensor out = reduce_rows(losses, options.reduction, count, logits.dtype());

  return record("cross_entropy", out, {logits}, {logits, targets, count}, [options](const RuleContext& c) {
    const Tensor& x = c.saved[0];
    if (is_grad_enabled()) {
      return differentiate_definition(
          c, 1, [&](const auto& in) { return cross_entropy_definition(in[0], c.saved[1], options); });
    }
    const Tensor weights = packed(c.saved[2].defined() ? widened(c.grad) / c.saved[2] : widened(c.grad));
    const Tensor x_grad = empty(x.shape(), {kernel_dtype(x), x.device()});
    run_rows(SoftmaxResult::target_gradient, x_grad, x, c.saved[1], options.ignore_index, weights);
    return Gradients{packed(x_grad, x.dtype())};
  });
}

Tensor mse_loss(const TensorArg& input, const Tensor& targets, LossOptions options) {
  return elementwise_loss("mse_loss", input, targets, options,
                          [](const Tensor& x, const Tensor& y) { return pow(x - y, 2); });
}

Tensor binary_cross_entropy(const TensorArg& probabilities, const Tensor& targets, LossOptions options) {
  return elementwise_loss("binary_cross_entropy", probabilities, targets, options,
                          [](const Tensor& p, const Tensor& y) {
                            // The inner selection keeps 0 * inf out of the gradient.
                            const auto limited_log = [](const Tensor& x) {
                              const Tensor is_zero = eq(x, 0);
                              return clamp(where(is_zero, -100, log(where(is_zero, 1, x))), -100, kInfinity<double>);
                            };
                            return (y - 1) * limited_log(1 - p) - y * limited_log(p);
                          });
}

Tensor binary_cross_entropy_with_logits(const TensorArg& logits, const Tensor& targets, LossOptions options) {
  return elementwise_loss("binary_cross_entropy_with_logits", logits, targets, options,
                          [](const Tensor& x, const Tensor& y) { return y * softplus(-x) + (1 - y) * softplus(x); });
}

}  // namespace lacuna
