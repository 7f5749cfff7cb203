#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/reduce.h"

namespace lacuna::detail {

using Numbers = std::vector<double>;

struct Move {
  std::size_t input;
  int64_t element;
  double speed;
};
/// A line through the point, along which only these elements move.
using Line = std::vector<Move>;

/// A slope between two points of a line. It is not finite if either is outside the function's domain.
struct Difference {
  double slope = 0;
  double rounding = 0;
};

/// A function of several tensors at one point. It gives slopes of a weighted sum of all the outputs, by the gradient
/// rules and by finite differences.
class SlopeProbe {
 public:
  using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  enum class Upstream { contiguous, strided };

  /// Float inputs have this dtype; those that require a gradient can move.
  SlopeProbe(Function function, std::vector<Tensor> inputs, DType dtype)
      : function_(std::move(function)), dtype_(dtype), inputs_(std::move(inputs)) {
    for (const Tensor& input : inputs_)
      values_.push_back(input.requires_grad() ? input.to_vector<double>() : Numbers());
    for (const Tensor& out : checked(function_(inputs_at({}, 0)))) {
      outputs_.push_back(alias(out));
      output_count_ += out.numel();
    }
  }

  /// The outputs' elements, one after another, at a distance along the line. All NaN where the function throws.
  Numbers outputs_at(const Line& line, double distance) const {
    std::vector<Tensor> outs;
    try {
      outs = function_(inputs_at(line, distance));
      for (const Tensor& out : outputs_) synchronize(out.device());  // A GPU reports a bad value only now.
    } catch (const Error&) {
      if (line.empty()) throw;
      return Numbers(output_count_, NAN);
    }
    Numbers all;
    for (const Tensor& out : checked(outs)) {
      const Numbers own = out.to_vector<double>();
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  /// One for each input, of the sum of the outputs times the weights.
  std::vector<Numbers> gradients_at(const Line& line, double distance, const Numbers& weights,
                                    Upstream upstream = Upstream::contiguous) const {
    const std::vector<Tensor> leaves = inputs_at(line, distance), outs = checked(function_(leaves));
    std::vector<Tensor> seeds = seeds_for(outs, weights);
    if (upstream == Upstream::strided) std::ranges::transform(seeds, seeds.begin(), strided);
    const std::vector<Tensor> found = weighted_gradients(outs, seeds, leaves);
    std::vector<Numbers> gradients(leaves.size());
    for (std::size_t i = 0, at = 0; i < leaves.size(); ++i) {
      if (leaves[i].requires_grad()) gradients[i] = found[at++].to_vector<double>();
    }
    return gradients;
  }

  /// That sum itself, with its tape.
  Tensor sum_at(const Line& line, double distance, const Numbers& weights) const {
    const std::vector<Tensor> outs = checked(function_(inputs_at(line, distance))), seeds = seeds_for(outs, weights);
    Tensor total = tensor(0.0);
    for (std::size_t i = 0; i < outs.size(); ++i) total = total + to(sum(outs[i] * seeds[i]), total.options());
    return total;
  }

  Difference difference(const Line& line, double from, double to, const Numbers& weights) const {
    const Numbers before = outputs_at(line, from), after = outputs_at(line, to);
    double change = 0, size = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] == 0 || before[i] == after[i]) continue;
      change += weights[i] * (after[i] - before[i]);
      size = std::hypot(size, weights[i] * after[i]);
    }
    constexpr double kUlps = 16;
    return {change / (to - from), kUlps * epsilon() * size / (to - from)};
  }

  const Numbers& values(std::size_t input) const { return values_[input]; }
  double value(const Move& move) const { return values_[move.input][move.element]; }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  /// The gap between 1 and the next number.
  double epsilon() const { return std::ldexp(2, -mantissa_digits(dtype_)); }

 private:
  static Tensor tensor_like(const Numbers& values, const Tensor& like) {
    return packed(tensor(values, like.shape(), like.device()), like.dtype());
  }

  static std::vector<Tensor> seeds_for(const std::vector<Tensor>& outs, const Numbers& weights) {
    std::vector<Tensor> seeds;
    auto next = weights.begin();
    for (const Tensor& out : outs) {
      seeds.push_back(tensor_like(Numbers(next, next + out.numel()), out));
      next += out.numel();
    }
    return seeds;
  }

  /// The same values, with the dimensions reversed in memory and NaN between them.
  static Tensor strided(const Tensor& x) {
    Shape strides = x.shape();
    for (int dim = 0; dim < x.dim(); ++dim) strides[dim] = 2 * product(x.shape(), 0, dim);
    Tensor spread = view(full({2 * x.numel()}, NAN, x.options()), x.shape(), strides);
    copy(spread, x);
    return spread;
  }

  std::vector<Tensor> inputs_at(const Line& line, double distance) const {
    std::vector<Numbers> moved = values_;
    for (const auto& [input, element, speed] : line) moved[input][element] += distance * speed;
    std::vector<Tensor> leaves = inputs_;
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      Tensor& leaf = leaves[i];
      if (leaf.defined()) leaf = leaf.requires_grad() ? tensor_like(moved[i], leaf).requires_grad(true) : cloned(leaf);
    }
    return leaves;
  }

  std::vector<Tensor> checked(std::vector<Tensor> outs) const {
    std::erase_if(outs, [](const Tensor& out) { return !out.defined() || !is_floating_point(out.dtype()); });
    for (std::size_t i = 0; i < outs.size(); ++i) {
      require(element_size(outs[i].dtype()) >= element_size(dtype_), "gradcheck: output ", i, " is ", outs[i].dtype(),
              ", too coarse for finite differences; keep the inputs' ", dtype_,
              dtype_ == DType::f64 ? ", or pass {.dtype = DType::f32}" : "");
      require(outputs_.empty() || (outs.size() == outputs_.size() && outs[i].shape() == outputs_[i].shape()),
              "gradcheck: the outputs' shapes change with the inputs' values");
    }
    require(!outs.empty(), "gradcheck: the function has no floating-point output");
    return outs;
  }

  Function function_;
  DType dtype_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<Numbers> values_;
  int64_t output_count_ = 0;
};

}  // namespace lacuna::detail
