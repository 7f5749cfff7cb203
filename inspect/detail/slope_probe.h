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

  struct Move {
    std::size_t input;
    std::int64_t element;
    double speed;
  };
  /// A line through the point, along which only these elements move.
  using Line = std::vector<Move>;

  /// A slope between two points of a line. It is not finite if either is outside the function's domain.
  struct Difference {
    double slope = 0;
    double rounding = 0;
  };

  enum class Upstream { contiguous, strided };

  /// Float inputs have this dtype; those that require a gradient can move.
  SlopeProbe(Function function, std::vector<Tensor> inputs, DType dtype);

  /// The outputs' elements, one after another, at a distance along the line. All NaN where the function throws.
  Numbers outputs_at(const Line& line, double distance) const;
  /// One for each input, of the sum of the outputs times the weights.
  std::vector<Numbers> gradients_at(const Line& line, double distance, const Numbers& weights,
                                    Upstream upstream = Upstream::contiguous) const;
  Difference difference(const Line& line, double from, double to, const Numbers& weights) const;

  const Numbers& values(std::size_t input) const { return values_[input]; }
  double value(const Move& move) const { return values_[move.input][move.element]; }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  /// The gap between 1 and the next number.
  double epsilon() const;

 private:
  std::vector<Tensor> inputs_at(const Line& line, double distance) const;
  std::vector<Tensor> checked(std::vector<Tensor> outs) const;

  Function function_;
  DType dtype_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Numbers> values_;
  std::int64_t output_count_ = 0;
};

}  // namespace lacuna::detail
