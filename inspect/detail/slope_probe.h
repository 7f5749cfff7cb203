#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lacuna/inspect/gradcheck.h"

namespace lacuna::detail {

using Numbers = std::vector<double>;

/// A function of several tensors at one point. It gives slopes of a weighted sum of all the outputs, by the gradient
/// rules and by finite differences.
class SlopeProbe {
 public:
  using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  /// A line through the point, along which only these elements of one input move, each at its own speed.
  struct Line {
    std::size_t input;
    std::vector<std::pair<std::int64_t, double>> speeds;
  };

  /// A slope between two points of a line.
  struct Difference {
    double slope = 0;
    double rounding = 0;
  };

  /// Float inputs are f64; those that require a gradient can move.
  SlopeProbe(Function function, std::vector<Tensor> inputs);

  /// The outputs' elements, one after another, at a distance along the line.
  Numbers outputs_at(const Line& line, double distance) const;
  /// One for each input, of the sum of the outputs times the weights.
  std::vector<Numbers> gradients_at(const Line& line, double distance, const Numbers& weights) const;
  Difference difference(const Line& line, double from, double to, const Numbers& weights) const;

  const Numbers& values(std::size_t input) const { return values_[input]; }
  const std::vector<Tensor>& outputs() const { return outputs_; }

 private:
  std::vector<Tensor> inputs_at(const Line& line, double distance) const;
  std::vector<Tensor> call(const std::vector<Tensor>& leaves) const;

  Function function_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Numbers> values_;
};

}  // namespace lacuna::detail
