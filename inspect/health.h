#pragma once

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

#include "lacuna/inspect/check_result.h"
#include "lacuna/tensor/tensor.h"

// Whether a loss with one element can train a model. These free nothing and change no grad(), so call them before
// backward().

namespace lacuna {

struct TrainingCheckOptions {
  TensorMap frozen = {};            ///< What is meant to be frozen. It may be among the parameters.
  std::vector<Tensor> inputs = {};  ///< Leaves that require a gradient on purpose, but are not parameters.
  double least_norm = 1e-12;        ///< A gradient below this has vanished.
  double least_share = 1e-6;        ///< So has one below this share of the largest parameter's gradient.
  double most_norm = 1e6;           ///< A gradient above this has exploded.
  double most_dead = 0.9;           ///< The share of a layer's units for which an op such as relu may pass on nothing.
};

struct ParameterHealth {
  std::string name = {};
  Shape shape = {};
  double weight_norm = 0, gradient_norm = 0;
  double idle_rows = 0;    ///< The share of its slices along dimension 0 whose gradient is all zeros.
  std::string fault = {};  ///< A word or two, such as "vanishes"; empty if it is healthy.
};

struct HealthReport {
  std::vector<ParameterHealth> parameters = {};  ///< In the order in which the forward pass first read them.
  CheckResult verdict = {};                      ///< Its message names the op and the line behind each fault.
};

HealthReport health_report(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options = {});

/// The report's verdict. It fails if a gradient is missing, not finite, only rounding error, or has vanished or
/// exploded; if nearly all of a layer's units are dead, or some are cut off; if a parameter is frozen by accident; and
/// if a learnable leaf is not among the parameters.
CheckResult trains_exactly(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options = {});

/// Prints a table with one row for each parameter, and then the verdict.
std::ostream& operator<<(std::ostream& stream, const HealthReport& report);

/// Each parameter's two norms on one logarithmic axis.
std::string to_svg(const HealthReport& report);
void save_svg(const std::filesystem::path& path, const HealthReport& report);

}  // namespace lacuna
