#include "lacuna/ops/loss.h"

#include <span>

#include "lacuna/engine/detail/fused.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/range_kernels.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/capture.h"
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
  return to(reduction == Reduction::sum ? sum(losses) : sum(losses / count), dtype);
}

Tensor row_losses(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const Tensor counts = counted(targets, options);
  // An ignored row may hold anything, and a gradient of 0 times its NaN would not be 0.
  const Tensor logs = log_softmax(widened(logits.requires_grad() ? where(unsqueeze(counts, -1), logits, 0) : logits));
  Tensor picked = squeeze(gather(logs, -1, unsqueeze(where(counts, targets, 0), -1)), -1);
  if (const double share = options.label_smoothing; share > 0)
    picked = share == 1 ? mean(logs, -1) : (1 - share) * picked + share * mean(logs, -1);
  return where(counts, -picked, 0);
}

Tensor run_rows(SoftmaxResult result, const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options,
                const Tensor& row_weights = {}) {
  const Tensor positions = checked_positions(targets, logits.size(-1), options.ignore_index);
  Tensor out = result == SoftmaxResult::target_loss
                   ? empty(targets.shape(), {compute_dtype(logits.dtype()), logits.device()})
                   : empty(logits.shape(), {kernel_dtype(logits), logits.device()});
  if (out.numel() == 0) return out;
  kernels<SoftmaxKernels>(out.device())
      .forward({result, out, packed(logits, kernel_dtype(logits)), positions, options.ignore_index, row_weights,
                options.label_smoothing});
  return out;
}

void require_pair(const Tensor& input, const Tensor& targets) {
  require_float(input, "the input");
  require_alike(input, "the input", targets, "targets");
  require(input.shape() == targets.shape(), "the input has shape ", input.shape(), " but targets has ",
          targets.shape());
}

/// widened(x), which must be from 0 to 1. A NaN passes, and shows in the loss.
Tensor checked_probabilities(const Tensor& x, const char* op, const char* name) {
  Tensor wide = widened(x);
  const Tensor values = packed(wide);
  if (x.device().is_cpu()) {
    with_real_type(values.dtype(), [&]<class T>() {
      for (const T value : std::span(elements<T>(values), values.numel())) {
        if (value < 0 || value > 1) fail(name, " must be from 0 to 1, but one is ", T{value});
      }
    });
  } else if (x.numel() > 0) {
    gpu::select(x.device().index());
    RangeKernels::cuda.check_probabilities(values, op, name);
  }
  return wide;
}

Tensor reduce_elements(const Tensor& losses, Reduction reduction, DType dtype) {
  if (reduction == Reduction::none) return to(losses, dtype);
  return to(reduction == Reduction::sum || losses.numel() == 0 ? sum(losses) : mean(losses), dtype);
}

/// log(p), or log(1 - p), but at least -100. No infinity arises on the way, to upset a gradient or DetectAnomaly.
Tensor limited_log(const Tensor& p, bool of_complement) {
  const Tensor is_impossible = eq(p, of_complement ? 1 : 0), safe = where(is_impossible, 0.5, p);
  return where(is_impossible, -100, clamp(of_complement ? log1p(-safe) : log(safe), -100, 0));
}

Tensor soft_cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  require_pair(logits, targets);
  require(logits.dim() > 0 && logits.size(-1) > 0, "logits must be [..., classes], not ", logits.shape());
  require(options.ignore_index == CrossEntropyOptions().ignore_index, "ignore_index needs targets that are classes");
  const double share = options.label_smoothing;
  Tensor wanted = checked_probabilities(targets, "cross_entropy", "targets");
  if (share > 0) wanted = (1 - share) * wanted + share / static_cast<double>(logits.size(-1));
  const Tensor logs = log_softmax(widened(logits));
  // A class that is not wanted costs nothing, even if it is impossible.
  const Tensor terms = wanted * where(eq(wanted, 0) & eq(logs, -kInfinity<double>), 0, logs);
  return reduce_elements(-sum(terms, -1), options.reduction, logits.dtype());
}

}  // namespace

Tensor cross_entropy(const TensorArg& logits, const Tensor& targets, CrossEntropyOptions options) {
  const OpScope scope("cross_entropy", logits);
  require_float(logits, "logits");
  require_probability(options.label_smoothing, "label_smoothing");
  mark_numbers({options.label_smoothing});
  if (targets.defined() && is_floating_point(targets.dtype()) && targets.dim() == logits.dim())
    return soft_cross_entropy(logits, targets, options);
  require_index(targets, "targets");
  require_same_device(logits, "logits", targets, "targets");
  require(logits.dim() > 0 && logits.size(-1) > 0 && leading(logits.shape(), 1) == targets.shape(), "logits has shape ",
          logits.shape(), " and targets ", targets.shape(), ", but they must be [..., classes] and [...]");
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  require(options.ignore_index > -kExact && options.ignore_index < kExact,
          "ignore_index must be within 2^53 of 0, not ", options.ignore_index);

  const Tensor losses = options.label_smoothing > 0 ? row_losses(alias(logits), targets, options)
                                                    : run_rows(SoftmaxResult::target_loss, logits, targets, options);
  const Tensor count = denominator(targets, options, losses.dtype());
  const Tensor out = reduce_rows(losses, options.reduction, count, logits.dtype());

  return record("cross_entropy", out, {logits}, {logits, targets, count}, [options](const RuleContext& c) {
    const Tensor& x = c.saved[0];
    if (is_grad_enabled()) {
      return differentiate_definition(c, 1, [&](const auto& in) {
        return reduce_rows(row_losses(in[0], c.saved[1], options), options.reduction, c.saved[2], x.dtype());
      });
    }
    const Tensor weights = packed(c.saved[2].defined() ? widened(c.grad) / c.saved[2] : widened(c.grad));
    return Gradients{packed(run_rows(SoftmaxResult::target_gradient, x, c.saved[1], options, weights), x.dtype())};
  });
}

Tensor mse_loss(const TensorArg& input, const Tensor& targets, LossOptions options) {
  const OpScope scope("mse_loss", input);
  require_pair(input, targets);
  const Tensor errors = widened(input) - widened(targets);
  if (options.reduction != Reduction::mean || errors.numel() == 0)
    return reduce_elements(pow(errors, 2), options.reduction, input.dtype());
  const double count = static_cast<double>(errors.numel()), unit = headroom(count);
  return to(sum(pow(errors * unit, 2)) / (count * unit * unit), input.dtype());
}

Tensor binary_cross_entropy(const TensorArg& probabilities, const Tensor& targets, LossOptions options) {
  constexpr const char* kName = "binary_cross_entropy";
  const OpScope scope(kName, probabilities);
  require_pair(probabilities, targets);
  const Tensor input = checked_probabilities(probabilities, kName, "probabilities"),
               wanted = checked_probabilities(targets, kName, "targets");
  const Tensor out =
      (alias(wanted) - 1) * limited_log(alias(input), true) - alias(wanted) * limited_log(alias(input), false);
  // In place of a divisor of 0. The first keeps the gradient finite in f16, and the second is PyTorch's.
  const double least = targets.dtype() == DType::f16 ? 0x1p-14 : 1e-12;
  const Tensor losses = record(kName, out, {input, wanted}, {input, wanted}, [least](const RuleContext& c) {
    const Tensor &p = c.saved[0], &y = c.saved[1];
    const auto divisor = [&](const Tensor& x) { return where(eq(x, 0), least, x); };
    return Gradients{c.needs(0) ? c.grad * (1 - y) / divisor(1 - p) - c.grad * y / divisor(p) : Tensor(),
                     c.needs(1) ? c.grad * (limited_log(p, true) - limited_log(p, false)) : Tensor()};
  });
  return reduce_elements(losses, options.reduction, targets.dtype());
}

Tensor binary_cross_entropy_with_logits(const TensorArg& logits, const Tensor& targets, LossOptions options) {
  constexpr const char* kName = "binary_cross_entropy_with_logits";
  const OpScope scope(kName, logits);
  require_pair(logits, targets);
  const Tensor input = widened(logits), wanted = checked_probabilities(targets, kName, "targets");
  const Tensor out = evaluate(Formula::logistic_loss, {input, wanted});
  const Tensor losses = record(kName, out, {input, wanted}, {input, wanted}, [](const RuleContext& c) {
    const Tensor &x = c.saved[0], &y = c.saved[1];
    // sigmoid(x) - y, without the cancellation near 1.
    return Gradients{c.needs(0) ? c.grad * ((1 - y) * sigmoid(x) - y * sigmoid(-x)) : Tensor(),
                     c.needs(1) ? -c.grad * x : Tensor()};
  });
  return reduce_elements(losses, options.reduction, targets.dtype());
}

Tensor kl_div(const TensorArg& log_probabilities, const Tensor& targets, KLDivOptions options) {
  const OpScope scope("kl_div", log_probabilities);
  require_pair(log_probabilities, targets);
  const Tensor given = options.log_target ? widened(targets) : checked_probabilities(targets, "kl_div", "targets");
  const Tensor weights = options.log_target ? exp(given) : given, is_impossible = eq(weights, 0);
  const Tensor logs = options.log_target ? where(is_impossible, 0, given) : log(where(is_impossible, 1, given));
  const Tensor ratios = where(is_impossible, 0, logs - widened(log_probabilities));
  return reduce_elements(weights * ratios, options.reduction, targets.dtype());
}

}  // namespace lacuna
