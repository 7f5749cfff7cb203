#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"

// Kernels over many tensors at once. What changes from step to step is read from the device's memory.

namespace lacuna::detail {

struct UpdateRule {
  bool is_adam = false;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  bool nesterov = false;
  const double* grad_factor = nullptr;  ///< Or none.
};

/// How many steps a parameter has taken, and Adam's corrections for that.
struct Progress {
  double steps, first_correction, second_correction;
  double is_skipped;  ///< Not 0 if the GPU had met a bad index before this step, which must then change nothing.

  LACUNA_HOST_DEVICE void advance(const UpdateRule& rule) {
    steps += 1;
    first_correction = 1 / (1 - std::pow(rule.beta1, steps));
    second_correction = 1 / std::sqrt(1 - std::pow(rule.beta2, steps));
  }
};

/// One tensor's arrays, all contiguous. The moments are in the compute dtype, and null where the rule has none.
struct Slot {
  int64_t count;
  void* grad = nullptr;
  void* parameter = nullptr;
  void* first_moment = nullptr;
  void* second_moment = nullptr;
  /// A 16-bit parameter's values before rounding. One that does not round to the parameter's is passed over, since
  /// someone else has written that. So a master copy can start as zeros, and cannot go stale.
  float* master = nullptr;
  Progress* progress = nullptr;
  double rate_scale = 1;
  double weight_decay = 0;
};

/// The rows of a table that a slot's gradient holds. One that is all zeros rests, and no two others share an index.
struct SlotRows {
  const int64_t* indices;  ///< Null for all of the table's.
  int64_t count, width;

  LACUNA_HOST_DEVICE int64_t first_element(int64_t row) const {
    return (indices == nullptr ? row : indices[row]) * width;
  }
};

/// One step of one slot.
template <class Real>
struct Update {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  /// Squares fit below this, and keep their digits above its inverse.
  static constexpr Real kLargeRoot = static_cast<Real>(sizeof(Real) == 4 ? 0x1p63 : 0x1p511);

  LACUNA_HOST_DEVICE Update(const UpdateRule& rule, const Slot& slot, double learning_rate)
      : rate(static_cast<Real>(learning_rate * slot.rate_scale)),
        decay(static_cast<Real>(slot.weight_decay)),
        beta1(static_cast<Real>(rule.beta1)),
        first_share(static_cast<Real>(1 - rule.beta1)),
        second_share(static_cast<Real>(1 - rule.beta2)),
        eps(std::fmax(static_cast<Real>(rule.eps) / static_cast<Real>(slot.progress->second_correction),
                      1 / kLargeRoot)),
        adam_rate(rate * static_cast<Real>(slot.progress->first_correction) /
                  static_cast<Real>(slot.progress->second_correction)),
        grad_factor(rule.grad_factor == nullptr ? 1 : static_cast<Real>(*rule.grad_factor)),
        nesterov(rule.nesterov) {}

  LACUNA_HOST_DEVICE Real plain(Real value, Real grad) const { return value - rate * (grad + decay * value); }

  LACUNA_HOST_DEVICE Real with_momentum(Real value, Real grad, Real& velocity) const {
    grad += decay * value;
    velocity = beta1 * velocity + grad;
    return value - rate * (nesterov ? grad + beta1 * velocity : velocity);
  }

  /// Negative unless `ordinary_adam` will do: the gradient is below kLargeRoot, and the moment is not negative. It
  /// works on the bits, so that a loop can gather it with `|` in four instructions.
  LACUNA_HOST_DEVICE static Bits ordinariness(Real grad, Real second) {
    const Bits size = std::bit_cast<Bits>(grad) & std::numeric_limits<Bits>::max();
    return (std::bit_cast<Bits>(kLargeRoot) - 1 - size) | std::bit_cast<Bits>(second);
  }

  LACUNA_HOST_DEVICE Real ordinary_adam(Real value, Real grad, Real& first, Real& second) const {
    first += first_share * (grad - first);
    second += second_share * (grad * grad - second);
    return value - (rate * decay * value + adam_rate * first / (std::sqrt(second) + eps));
  }

  /// A second moment too large for its dtype is kept as minus its square root.
  LACUNA_HOST_DEVICE Real adam(Real value, Real grad, Real& first, Real& second) const {
    const Real kept = beta1 * first;  // Read before the branch, so that a GPU's loads overlap.
    if (ordinariness(grad, second) >= 0) return ordinary_adam(value, grad, first, second);
    first = kept + first_share * grad;
    const Real before = second < 0 ? -second : std::sqrt(second);
    const Real root = std::hypot(std::sqrt(1 - second_share) * before, std::sqrt(second_share) * grad);
    second = root < kLargeRoot ? root * root : -root;
    return value - (rate * decay * value + adam_rate * (first / (root + eps)));
  }

  Real rate, decay, beta1, first_share, second_share;
  Real eps, adam_rate;  ///< With Adam's corrections.
  Real grad_factor;     ///< For the caller to apply.
  bool nesterov;
};

/// Kernels share out a slot in chunks of this many elements.
inline constexpr int64_t kSlotChunk = 4096;

/// The slots of one call have one dtype, which but for the updates is a kernel_dtype, and none is empty.
struct OptimizerKernels {
  /// Begins a step, in each slot's Progress.
  void (*advance)(std::span<const Slot> slots, const UpdateRule& rule);
  void (*update)(std::span<const Slot> slots, DType dtype, const UpdateRule& rule, const double* learning_rate);
  void (*update_rows)(const Slot& slot, const SlotRows& rows, DType dtype, const UpdateRule& rule,
                      const double* learning_rate);
  /// Writes the sum of each chunk's squared gradients. Those in float64 are first multiplied by `unit`.
  void (*sum_squares)(std::span<const Slot> slots, DType dtype, double unit, double* sums);
  void (*scale)(std::span<const Slot> slots, DType dtype, const double* factor);
  /// Copies `grad` to `parameter` if the step is skipped, which it never is on the CPU.
  void (*copy_if_skipped)(std::span<const Slot> slots, DType dtype) = nullptr;

  static const OptimizerKernels cpu, cuda;
};

}  // namespace lacuna::detail
