#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/hopper_products.h"
#include "lacuna/ops/detail/losses.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/early_casts.h"
#include "lacuna/tensor/repeats.h"

// Cross-entropy, by itself and with the output layer that makes its logits.

namespace lacuna {

using namespace detail;

namespace {

Tensor counted(const Tensor& targets, const CrossEntropyOptions& options) {
  return ne(to(targets, DType::i64), static_cast<double>(options.ignore_index));
}

Tensor reduce_rows(const Tensor& losses, Reduction reduction, const Tensor& count) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? sum(losses) : sum(losses / count);
}

/// The loss, and what the sum of the rows' losses was divided by, which is undefined unless the reduction is the mean.
std::pair<Tensor, Tensor> loss_and_count(const Tensor& losses, const Tensor& targets,
                                         const CrossEntropyOptions& options) {
  if (options.reduction != Reduction::mean) return {reduce_rows(losses, options.reduction, {}), {}};
  const auto as_line = [](const Tensor& x) { return reshaped(x, {x.numel()}); };
  const auto both = [&] {
    const Tensor count = evaluate(Formula::maximum, {sum(counted(as_line(targets), options)), 1.0}, losses.dtype());
    return std::vector{reduce_rows(as_line(losses), options.reduction, count), count};
  };
  // Tracing so few numbers would cost the CPU more than it saves.
  const std::vector<Tensor> found = losses.device().is_cpu() ? both() : fuse(both);
  return {found[0], found[1]};
}

/// The gradient of each row's loss, or one for all.
Tensor row_weights(const Tensor& grad, const Tensor& count) { return count.defined() ? grad / count : grad; }

Tensor row_losses(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const Tensor counts = counted(targets, options);
  // An ignored row may hold anything, and a gradient of 0 times its NaN would not be 0.
  const Tensor logs = log_softmax(widened(logits.requires_grad() ? where(unsqueeze(counts, -1), logits, 0) : logits));
  Tensor picked = squeeze(gather(logs, -1, unsqueeze(where(counts, targets, 0), -1)), -1);
  if (const double share = options.label_smoothing; share > 0)
    picked = share == 1 ? mean(logs, -1) : (1 - share) * picked + share * mean(logs, -1);
  return where(counts, -picked, 0);
}

void require_classes(const Tensor& targets, const Shape& logits, const CrossEntropyOptions& options) {
  require_index(targets, "targets");
  require(!logits.empty() && logits[-1] > 0 && leading(logits, 1) == targets.shape(), "logits has shape ", logits,
          " and targets ", targets.shape(), ", but they must be [..., classes] and [...]");
  constexpr int64_t kExact = int64_t{1} << 53;
  require(options.ignore_index > -kExact && options.ignore_index < kExact,
          "ignore_index must be within 2^53 of 0, not ", options.ignore_index);
}

/// Each row's loss or, given the gradients of those, that of the logits.
Tensor run_rows(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options,
                const Tensor& weights = {}) {
  const Tensor positions = checked_positions(targets, logits.size(-1), options.ignore_index);
  Tensor out = weights.defined() ? empty(logits.shape(), {kernel_dtype(logits), logits.device()})
                                 : empty(targets.shape(), {compute_dtype(logits.dtype()), logits.device()});
  if (out.numel() == 0) return out;
  kernels<LossKernels>(out.device())
      .cross_entropy({packed(logits, kernel_dtype(logits)), logits.size(-1), positions, options.ignore_index,
                      options.label_smoothing, 0, only_if(!weights.defined(), out), only_if(weights.defined(), out), 1,
                      packed(weights)});
  return out;
}

/// An output layer and its loss, on the tokens of one chunk after another. Nothing is recorded.
struct Head {
  /// The gradients are those of the sum of the losses, in the compute dtype, and `gain` times too large.
  struct Pass {
    Tensor losses, x_grad, weight_grad;
    Tensor x_factors;  ///< [..., 1]. If they are defined, x_grad is still to be multiplied by them.
  };

  /// The logits' gradient lies within 1 of 0, and most of it would underflow in f16.
  static double gain(const Tensor& x) { return kernel_dtype(x) == DType::f16 ? 0x1p15 : 1; }

  /// So many that adding to the weight's gradient takes little time beside the products.
  static int64_t chunk_length(int64_t tokens, int64_t classes, Device device) {
    constexpr int64_t kMultiple = 128;
    const int64_t most =
        device.is_cpu() ? std::max<int64_t>(1024, (1 << 22) / classes) : std::max<int64_t>(4096, (1 << 26) / classes);
    return std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), kMultiple));
  }

  /// The weight, rounded as `linear` does it. A GPU's fast products need rows of logits that start on 16 bytes.
  static Tensor padded(const Tensor& weight, const Tensor& x) {
    const int64_t extra = x.device().is_cpu() ? 0 : -weight.size(0) & 7;
    const Tensor rounded = cast_weights({weight}, x.dtype());
    return extra == 0 ? packed(rounded) : pad(alias(rounded), {0, 0, 0, extra});
  }

  /// If `shares` [..., 1] is defined, it weighs each token in the weight's gradient.
  Pass run(const Tensor& x, const Tensor& weight, const Tensor& targets, bool for_x, bool for_weight,
           const Tensor& shares = {}) const {
    const int64_t tokens = targets.numel(), classes = weight.size(0), width = weight.size(1);
    const TensorOptions wide(compute_dtype(x.dtype()), x.device());
    const Tensor positions = reshaped(checked_positions(targets, classes, options.ignore_index), {tokens});
    const Tensor table = padded(weight, x), losses = empty({tokens}, wide);
    const auto as_rows = [&](const Tensor& of) { return packed(reshaped(of, {tokens, width}), table.dtype()); };
    const Tensor rows = as_rows(x);
    const bool skips_logits = x.dtype() == DType::bf16 && !shares.defined() && options.label_smoothing == 0 &&
                              softcap == 0 && can_overlap_epilogue(rows, table, table.size(0));
    Tensor terms, target_logits;
    // An ignored token may hold anything, and a gradient of 0 times its NaN would not be 0.
    const auto prepare = [&] {
      const Tensor counts = counted(positions, options), own = alias(rows);
      const Tensor kept = shares.defined() ? widened(own) * reshaped(shares, {tokens, 1}) : own;
      terms = to(where(unsqueeze(counts, -1), kept, 0), table.dtype());
      if (skips_logits)
        target_logits = sum(
            widened(terms) * widened(index_select(narrowed(table, 0, 0, classes), 0, where(counts, positions, 0))), -1);
      return terms;
    };
    if (for_weight || skips_logits) fuse(prepare);
    const Tensor factors = skips_logits ? empty({tokens, 1}, wide) : Tensor();
    const Tensor x_grad = for_x ? empty({tokens, width}, wide) : Tensor();
    const Tensor weight_grad = for_weight ? empty(table.shape(), wide) : Tensor();
    if (for_weight && tokens == 0) fill(weight_grad, 0);

    const int64_t length = tokens == 0 ? 0 : chunk_length(tokens, table.size(0), x.device());
    const Tensor buffer = empty({length, table.size(0)}, {kernel_dtype(x), x.device()});
    for (int64_t begin = 0; begin < tokens; begin += length) {
      const int64_t count = std::min(length, tokens - begin);
      const auto chunk = [&](const Tensor& of) { return narrowed(of, 0, begin, count); };
      const Tensor logits = narrowed(buffer, 0, 0, count);
      Tensor own_terms = for_weight ? chunk(terms) : Tensor();
      if (skips_logits) {
        gpu::select(x.device().index());
        OutputProductKernels::cuda.multiply({chunk(terms), table, classes, chunk(positions), options.ignore_index,
                                             chunk(target_logits), chunk(losses), chunk(factors), logits});
      } else {
        multiply_into(logits, chunk(rows), transposed(table, 0, 1));
        kernels<LossKernels>(x.device())
            .cross_entropy({logits, classes, chunk(positions), options.ignore_index, options.label_smoothing, softcap,
                            chunk(losses), only_if(for_x || for_weight, logits), gain(x)});
      }
      if (skips_logits && for_weight)
        own_terms = fuse([&] { return to(widened(own_terms) * chunk(factors), x.dtype()); });
      const auto add_to_weight_grad = [&] {
        if (for_weight)
          multiply_into(weight_grad, transposed(logits, 0, 1), own_terms, {.addend = only_if(begin > 0, weight_grad)});
      };
      beside(add_to_weight_grad, [&] {
        if (for_x) multiply_into(chunk(x_grad), logits, table);
      });
    }
    return {owning(reshaped(losses, targets.shape())), for_x ? reshaped(x_grad, x.shape()) : Tensor(),
            for_weight ? narrowed(weight_grad, 0, 0, classes) : Tensor(),
            skips_logits ? reshaped(factors, concatenated(targets.shape(), 1)) : Tensor()};
  }

  /// The rule. It has saved x, the weight, the targets, the count, and the gradients of a pass if the loss is one
  /// number.
  Gradients operator()(const RuleContext& c) const {
    const Tensor &x = c.saved[0], &weight = c.saved[1], &targets = c.saved[2], &count = c.saved[3];
    if (is_grad_enabled()) {
      return differentiate_definition(c, 2, [&](const auto& in) {
        const Tensor logits =
            linear(where(unsqueeze(counted(targets, options), -1), widened(in[0]), 0), widened(in[1]));
        const Tensor scores = softcap > 0 ? softcap * tanh(logits / softcap) : logits;
        return reduce_rows(row_losses(scores, targets, options), options.reduction, count);
      });
    }
    Pass pass{{}, c.saved[4], c.saved[5], c.saved[6]};
    Tensor of_x = c.grad, of_weight = c.grad;
    if (options.reduction == Reduction::none) {
      // Shares of the largest keep x within the range of its dtype.
      of_x = unsqueeze(where(counted(targets, options), c.grad, 0), -1);
      of_weight = of_x.numel() == 0 ? sum(of_x) : amax(abs(of_x));
      pass = run(x, weight, targets, c.needs(0), c.needs(1), of_x / where(eq(of_weight, 0), 1, of_weight));
    }
    const auto scaled = [&](const Tensor& gradient, const Tensor& factor, DType dtype, const Tensor& by_row = {}) {
      return fuse([&] {
        const Tensor whole = by_row.defined() ? gradient * by_row : gradient * (1 / gain(x));
        return to(whole * row_weights(factor, count), dtype);
      });
    };
    Gradients gradients(2);
    const auto for_weight = [&] {
      if (c.needs(1)) gradients[1] = scaled(pass.weight_grad, of_weight, weight.dtype());
    };
    beside(for_weight, [&] {
      if (c.needs(0)) gradients[0] = scaled(pass.x_grad, of_x, x.dtype(), pass.x_factors);
    });
    return gradients;
  }

  CrossEntropyOptions options;
  double softcap;
};

Tensor soft_cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  require_pair(logits, targets);
  require(logits.dim() > 0 && logits.size(-1) > 0, "logits must be [..., classes], not ", logits.shape());
  require(options.ignore_index == CrossEntropyOptions().ignore_index, "ignore_index needs targets that are classes");
  const double share = options.label_smoothing;
  require_probabilities(targets, "cross_entropy", "targets");
  const Tensor logs = log_softmax(widened(logits));
  return fuse_over(logs, [&] {
    Tensor wanted = widened(targets);
    if (share > 0) wanted = (1 - share) * wanted + share / static_cast<double>(logits.size(-1));
    // A class that is not wanted costs nothing, even if it is impossible.
    const Tensor terms = wanted * where(eq(wanted, 0) & eq(logs, -kInfinity<double>), 0, logs);
    return reduce_elements(-sum(terms, -1), options.reduction, logs.dtype());
  });
}

}  // namespace

Tensor cross_entropy(const TensorArg& logits, const Tensor& targets, CrossEntropyOptions options) {
  const OpScope scope("cross_entropy", logits);
  require_float(logits, "logits");
  require_probability(options.label_smoothing, "label_smoothing");
  mark_numbers({options.label_smoothing});
  if (targets.defined() && is_floating_point(targets.dtype()) && targets.dim() == logits.dim())
    return soft_cross_entropy(logits, targets, options);
  require_classes(targets, logits.shape(), options);
  require_same_device(logits, "logits", targets, "targets");

  const auto [out, count] = loss_and_count(run_rows(logits, targets, options), targets, options);
  return record("cross_entropy", out, {logits}, {logits, targets, count}, [options](const RuleContext& c) {
    const Tensor& x = c.saved[0];
    if (is_grad_enabled()) {
      return differentiate_definition(c, 1, [&](const auto& in) {
        return reduce_rows(row_losses(in[0], c.saved[1], options), options.reduction, c.saved[2]);
      });
    }
    return Gradients{packed(run_rows(x, c.saved[1], options, row_weights(c.grad, c.saved[2])), x.dtype())};
  });
}

Tensor linear_cross_entropy(const TensorArg& x, const Tensor& weight, const Tensor& targets,
                            LinearCrossEntropyOptions options) {
  const OpScope scope("linear_cross_entropy", x);
  const Head head{{options.ignore_index, options.reduction, options.label_smoothing}, options.softcap};
  require_linear(x, weight);
  require_classes(targets, concatenated(leading(x.shape(), 1), {weight.size(0)}), head.options);
  require_same_device(x, "x", targets, "targets");
  require_probability(options.label_smoothing, "label_smoothing");
  require(options.softcap == 0 || (options.softcap >= 0x1p-60 && options.softcap <= 0x1p60),
          "softcap must be 0 for none, or from 2^-60 to 2^60, not ", options.softcap);
  mark_numbers({options.label_smoothing, options.softcap});

  // The gradients of one number are known but for a factor, so they are found now, while the logits are at hand.
  const bool looks_ahead = is_grad_enabled() && options.reduction != Reduction::none;
  const auto [losses, x_grad, weight_grad, x_factors] =
      head.run(x, weight, targets, looks_ahead && x.requires_grad(), looks_ahead && weight.requires_grad());
  const auto [out, count] = loss_and_count(losses, targets, head.options);
  return record("linear_cross_entropy", out, {x, weight}, {x, weight, targets, count, x_grad, weight_grad, x_factors},
                head);
}

}  // namespace lacuna
