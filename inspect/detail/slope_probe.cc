#include "lacuna/inspect/detail/slope_probe.h"

#include <cmath>

#include "lacuna/engine/backward.h"
#include "lacuna/inspect/detail/seeded.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

Tensor tensor_like(const Numbers& values, const Tensor& like) {
  return packed(tensor(values, like.shape(), like.device()), like.dtype());
}

/// The same values, with the dimensions reversed in memory and NaN between them.
Tensor strided(const Tensor& x) {
  Shape strides = x.shape();
  for (int dim = 0; dim < x.dim(); ++dim) strides[dim] = 2 * product(x.shape(), 0, dim);
  Tensor spread = view(full({2 * x.numel()}, NAN, x.options()), x.shape(), strides);
  copy(spread, x);
  return spread;
}

}  // namespace

SlopeProbe::SlopeProbe(Function function, std::vector<Tensor> inputs, DType dtype)
    : function_(std::move(function)), dtype_(dtype), inputs_(std::move(inputs)) {
  for (const Tensor& input : inputs_) values_.push_back(input.requires_grad() ? input.to_vector<double>() : Numbers());
  for (const Tensor& out : checked(function_(inputs_at({}, 0)))) {
    outputs_.push_back(alias(out));
    output_count_ += out.numel();
  }
}

double SlopeProbe::epsilon() const { return std::ldexp(2, -mantissa_digits(dtype_)); }

std::vector<Tensor> SlopeProbe::inputs_at(const Line& line, double distance) const {
  std::vector<Numbers> moved = values_;
  for (const auto& [input, element, speed] : line) moved[input][element] += distance * speed;
  std::vector<Tensor> leaves = inputs_;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    Tensor& leaf = leaves[i];
    if (leaf.defined()) leaf = leaf.requires_grad() ? tensor_like(moved[i], leaf).requires_grad(true) : cloned(leaf);
  }
  return leaves;
}

std::vector<Tensor> SlopeProbe::checked(std::vector<Tensor> outs) const {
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

Numbers SlopeProbe::outputs_at(const Line& line, double distance) const {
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

std::vector<Numbers> SlopeProbe::gradients_at(const Line& line, double distance, const Numbers& weights,
                                              Upstream upstream) const {
  const std::vector<Tensor> leaves = inputs_at(line, distance), outs = checked(function_(leaves));
  std::vector<Tensor> seeds;
  auto next = weights.begin();
  for (const Tensor& out : outs) {
    const Tensor seed = tensor_like(Numbers(next, next + out.numel()), out);
    seeds.push_back(upstream == Upstream::strided ? strided(seed) : seed);
    next += out.numel();
  }
  const Tensor joined = seeded(outs, seeds);
  std::vector<Tensor> moving = leaves;
  std::erase_if(moving, [](const Tensor& leaf) { return !leaf.requires_grad(); });
  const std::vector<Tensor> found = joined.requires_grad() ? grad(joined, moving) : std::vector<Tensor>();

  std::vector<Numbers> gradients(leaves.size());
  for (std::size_t i = 0, at = 0; i < leaves.size(); ++i) {
    if (leaves[i].requires_grad())
      gradients[i] = found.empty() ? Numbers(leaves[i].numel()) : found[at++].to_vector<double>();
  }
  return gradients;
}

SlopeProbe::Difference SlopeProbe::difference(const Line& line, double from, double to, const Numbers& weights) const {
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

}  // namespace lacuna::detail
