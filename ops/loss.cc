#include "lacuna/ops/loss.h"

#include <span>

#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/losses.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

/// log(p), or log(1 - p), but at least -100. No infinity arises on the way, to upset a gradient or DetectAnomaly.
Tensor limited_log(const Tensor& p, bool of_complement) {
  const Tensor is_impossible = eq(p, of_complement ? 1 : 0), safe = where(is_impossible, 0.5, p);
  return where(is_impossible, -100, clamp(of_complement ? log1p(-safe) : log(safe), -100, 0));
}

}  // namespace

void detail::require_pair(const Tensor& input, const Tensor& targets) {
  require_float(input, "the input");
  require_alike(input, "the input", targets, "targets");
  require(input.shape() == targets.shape(), "the input has shape ", input.shape(), " but targets has ",
          targets.shape());
}

void detail::require_probabilities(const Tensor& x, const char* op, const char* name) {
  const Tensor values = packed(x, kernel_dtype(x));
  if (x.device().is_cuda()) {
    if (x.numel() > 0) kernels<LossKernels>(x.device()).check_probabilities(values, op, name);
  } else if (!is_known_within(values, 0, 1)) {
    with_real_type(values.dtype(), [&]<class T>() {
      for (const T value : std::span(elements<T>(values), values.numel())) {
        if (value < 0 || value > 1) fail(name, " must be from 0 to 1, but one is ", T{value});
      }
    });
  }
}

Tensor detail::reduce_elements(const Tensor& losses, Reduction reduction, DType dtype) {
  if (reduction == Reduction::none) return to(losses, dtype);
  return to(reduction == Reduction::sum || losses.numel() == 0 ? sum(losses) : mean(losses), dtype);
}

Tensor mse_loss(const TensorArg& input, const Tensor& targets, LossOptions options) {
  const OpScope scope("mse_loss", input);
  require_pair(input, targets);
  return fuse_over(input, [&] {
    const Tensor errors = widened(input) - widened(targets);
    if (options.reduction != Reduction::mean || errors.numel() == 0)
      return reduce_elements(pow(errors, 2), options.reduction, input.dtype());
    const double count = static_cast<double>(errors.numel()), unit = headroom(count);
    return to(sum(pow(errors * unit, 2)) / (count * unit * unit), input.dtype());
  });
}

Tensor binary_cross_entropy(const TensorArg& probabilities, const Tensor& targets, LossOptions options) {
  constexpr const char* kName = "binary_cross_entropy";
  const OpScope scope(kName, probabilities);
  require_pair(probabilities, targets);
  require_probabilities(probabilities, kName, "probabilities");
  require_probabilities(targets, kName, "targets");
  return fuse_over(targets, [&] {
    const Tensor input = widened(probabilities), wanted = widened(targets);
    const Tensor out = evaluate(Formula::log_loss, {input, wanted});
    constexpr double kLeast = 1e-12;
    // In place of a divisor of 0. The first keeps the gradient finite in f16, and the second is PyTorch's.
    const double least = targets.dtype() == DType::f16 ? 0x1p-14 : kLeast;
    const Tensor losses = record(kName, out, {input, wanted}, {input, wanted}, [least](const RuleContext& c) {
      const Tensor &p = c.saved[0], &y = c.saved[1];
      if (!is_grad_enabled() && !c.needs(1) && least == kLeast)
        return Gradients{evaluate(Formula::log_loss_backward, {c.grad, p, y}), {}};
      const auto divisor = [&](const Tensor& x) { return where(eq(x, 0), least, x); };
      return Gradients{c.needs(0) ? c.grad * (1 - y) / divisor(1 - p) - c.grad * y / divisor(p) : Tensor(),
                       c.needs(1) ? c.grad * (limited_log(p, true) - limited_log(p, false)) : Tensor()};
    });
    return reduce_elements(losses, options.reduction, targets.dtype());
  });
}

Tensor binary_cross_entropy_with_logits(const TensorArg& logits, const Tensor& targets, LossOptions options) {
  constexpr const char* kName = "binary_cross_entropy_with_logits";
  const OpScope scope(kName, logits);
  require_pair(logits, targets);
  require_probabilities(targets, kName, "targets");
  return fuse_over(targets, [&] {
    const Tensor input = widened(logits), wanted = widened(targets);
    const Tensor out = evaluate(Formula::logistic_loss, {input, wanted});
    const Tensor losses = record(kName, out, {input, wanted}, {input, wanted}, [](const RuleContext& c) {
      const Tensor &x = c.saved[0], &y = c.saved[1];
      // sigmoid(x) - y, without the cancellation near 1.
      return Gradients{c.needs(0) ? c.grad * ((1 - y) * sigmoid(x) - y * sigmoid(-x)) : Tensor(),
                       c.needs(1) ? -c.grad * x : Tensor()};
    });
    return reduce_elements(losses, options.reduction, targets.dtype());
  });
}

Tensor kl_div(const TensorArg& log_probabilities, const Tensor& targets, KLDivOptions options) {
  const OpScope scope("kl_div", log_probabilities);
  require_pair(log_probabilities, targets);
  if (!options.log_target) require_probabilities(targets, "kl_div", "targets");
  return fuse_over(targets, [&] {
    const Tensor given = widened(targets);
    const Tensor weights = options.log_target ? exp(given) : given, is_impossible = eq(weights, 0);
    const Tensor logs = options.log_target ? where(is_impossible, 0, given) : log(where(is_impossible, 1, given));
    const Tensor ratios = where(is_impossible, 0, logs - widened(log_probabilities));
    return reduce_elements(weights * ratios, options.reduction, targets.dtype());
  });
}

}  // namespace lacuna
