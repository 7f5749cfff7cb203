#pragma once

#include <optional>

#include "lacuna/inspect/check_result.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna {

struct CloseOptions {
  /// By default that of the coarser dtype: 1e-7 for f64, 1e-5 for f32, 1e-3 for f16, 1.6e-2 for bf16, and otherwise 0.
  std::optional<double> rtol = {};
  /// By default rtol times the root mean square of the expected values, and at most rtol.
  std::optional<double> atol = {};
  bool equal_nan = false;
};

/// Whether the shapes are the same, and |actual - expected| <= atol + rtol * |expected| everywhere. The dtypes and
/// devices may differ. A failure names the worst element.
CheckResult allclose(const Tensor& actual, const Tensor& expected, const CloseOptions& options = {});

}  // namespace lacuna
