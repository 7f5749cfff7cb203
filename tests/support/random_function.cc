#include "tests/support/random_function.h"

#include <array>
#include <cmath>
#include <random>

namespace lacuna::test {
namespace {

using std::int64_t;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : bits_(seed) {}
  int below(int64_t bound) { return static_cast<int>(bits_() % bound); }
  template <class List>
  auto pick(const List& list) {
    return list[below(std::ssize(list))];
  }

 private:
  std::mt19937_64 bits_;
};

Tensor with_odd_strides(Dice& dice, Shape shape, TensorOptions options) {
  if (shape.empty()) return randn(shape, options);
  const int dim = dice.below(std::ssize(shape));
  const int64_t size = shape[dim];
  switch (dice.below(8)) {
    case 0: std::swap(shape[dim], shape[-1]); return transpose(randn(shape, options), dim, -1);
    case 1: shape[dim] += 3; return slice(randn(shape, options), dim, 1, size + 1);
    case 2: shape[dim] *= 2; return slice(randn(shape, options), dim, 0, 2 * size, 2);
    case 3: shape[dim] += 16; return slice(randn(shape, options), dim, 8, size + 8);
    case 4: {
      const Shape whole = shape;
      shape[dim] = 1;
      return expand(randn(shape, options), whole);
    }
    default: return randn(shape, options);
  }
}

/// x and y broadcast to `shape`, which has three dimensions, and so does the result.
Tensor step(Dice& dice, const Tensor& x, const Tensor& y, const Shape& shape, const Tensor& picks) {
  constexpr ReduceOptions kKeep{.keepdim = true};
  constexpr std::array<Tensor (*)(const TensorArg&), 12> kUnary{sigmoid, tanh, silu, gelu, gelu_tanh, softplus,
                                                                sin,     cos,  erf,  relu, abs,       clone};
  const int dim = dice.below(2) == 0 ? 2 : dice.below(3);
  const int64_t size = shape[dim], cut = dice.below(2) == 0 ? size / 2 : dice.below(size + 1);
  const auto whole = [&](const Tensor& part) { return expand(part, shape); };
  switch (dice.below(26)) {
    case 0: return x + y;
    case 1: return 0.5 * x - y;
    case 2: return x * tanh(y);
    case 3: return x / (1.5 + sin(y));
    case 4:
    case 5: return dice.pick(kUnary)(x);
    case 6: return log(1 + pow(x, 2)) - exp(-abs(y));
    case 7: return where((x > 0.25) | ~(y <= 0.5), x, -y);
    case 8: return maximum(x, y + 0.125) + clamp(y, -0.5, 0.75);
    case 9: return to(sqrt(2 + cos(to(x, DType::f64))), x.dtype());
    case 10: return x + to(clamp(to(3 * y, DType::i32), -2, 2), x.dtype()) / 2;
    case 11: return x * rsqrt(mean(whole(x * x), -1, kKeep) + 0.5);
    case 12: return x - mean(whole(y), dim, kKeep);
    case 13: return sum(whole(x) / std::sqrt(size), dim, kKeep) / std::sqrt(size);
    case 14: return y + amax(whole(x), dim, kKeep) / 4;
    case 15: return logsumexp(whole(x), dim, kKeep) / 4;
    case 16: return x + mean(whole(y), {dice.below(2), 2}, kKeep) + mean(x);
    case 17: return roll(whole(x), cut, dim);
    case 18: return cat({-slice(whole(y), dim, cut, size), slice(whole(x), dim, 0, cut)}, dim);
    case 19: return transpose(sin(transpose(whole(x), dim, 1)), dim, 1);
    case 20: return reshape(cos(flatten(whole(x), 1)), shape);
    case 21: return x + take(flatten(y), {remainder(picks, static_cast<double>(y.numel()))});
    case 22: return x * sigmoid(unsqueeze(select(whole(y), dim, size - 1), dim));
    case 23: return x + softmax(whole(y), dim);
    case 24: return x * detach(tanh(y)) + to(sum(whole(y) > 0, -1, kKeep), x.dtype()) / static_cast<double>(shape[2]);
    default: return tanh(var(whole(x), -1, {.keepdim = true, .correction = 0})) - amin(whole(y), -1, kKeep) / 4;
  }
}

}  // namespace

RandomFunction::RandomFunction(std::uint64_t seed, TensorOptions options) : seed_(seed) {
  constexpr std::array kRows{1, 2, 3, 5, 12};
  constexpr std::array kColumns{1, 2, 7, 8, 16, 24, 33, 64, 100, 264, 300};
  constexpr std::array kLongColumns{1032, 2049, 4200, 16400};
  Dice dice(~seed);
  manual_seed(seed);
  shape_ = dice.below(8) == 0 ? Shape{dice.below(2) + 1, 2, dice.pick(kLongColumns)}
                              : Shape{dice.pick(kRows), dice.pick(kRows), dice.pick(kColumns)};
  for (int i = 0; i < 4; ++i) {
    Shape shape = shape_;
    for (int dim = 0; dim < 3 && i > 0; ++dim) shape[dim] = dice.below(3) == 0 ? 1 : shape[dim];
    while (!shape.empty() && shape[0] == 1 && dice.below(2) == 0) shape.erase(0);
    inputs.push_back(with_odd_strides(dice, shape, options).requires_grad(true));
  }
  picks_ = randint(0, 1000, dice.below(2) == 0 ? Shape(shape_[2]) : Shape(shape_[1], 1), {DType::i64, options.device});
}

std::vector<Tensor> RandomFunction::operator()() const {
  Dice dice(seed_);
  std::vector<Tensor> values = inputs;
  for (int steps = 2 + dice.below(6); steps > 0; --steps) {
    const Tensor x = dice.below(4) == 0 ? dice.pick(values) : values.back(), y = dice.pick(values);
    values.push_back(step(dice, x, y, shape_, picks_));
  }
  if (dice.below(2) == 0) return {values.back()};
  return {values.back(), dice.pick(values)};
}

Tensor weighed_sum(const std::vector<Tensor>& tensors) {
  Tensor total = zeros({}, {DType::f64, tensors[0].device()});
  for (const Tensor& x : tensors) {
    const Tensor weights = sin(reshape(arange(x.numel(), total.options()), x.shape()) * 1.7 + 1);
    total = total + sum(to(x, DType::f64) * weights);
  }
  return total;
}

}  // namespace lacuna::test
