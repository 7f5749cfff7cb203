#include "lacuna/inspect/detail/slope_probe.h"

#include <cmath>
#include <limits>

#include "lacuna/engine/backward.h"
#include "lacuna/engine/record.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

SlopeProbe::SlopeProbe(Function function, std::vector<Tensor> inputs)
    : function_(std::move(function)), inputs_(std::move(inputs)) {
  for (const Tensor& input : inputs_) values_.push_back(input.requires_grad() ? input.to_vector<double>() : Numbers());
  for (const Tensor& out : call(inputs_at({}, 0))) outputs_.push_back(alias(out));
}

std::vector<Tensor> SlopeProbe::inputs_at(const Line& line, double distance) const {
  std::vector<Tensor> leaves;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Tensor& input = inputs_[i];
    if (!input.requires_grad()) {
      leaves.push_back(input.defined() ? cloned(input) : input);
      continue;
    }
    Numbers moved = values_[i];
    if (i == line.input) {
      for (const auto& [element, speed] : line.speeds) moved[element] += distance * speed;
    }
    leaves.push_back(tensor(moved, input.shape(), input.device()).requires_grad(true));
  }
  return leaves;
}

std::vector<Tensor> SlopeProbe::call(const std::vector<Tensor>& leaves) const {
  std::vector<Tensor> outs = function_(leaves);
  std::erase_if(outs, [](const Tensor& out) { return !out.defined() || !is_floating_point(out.dtype()); });
  for (std::size_t i = 0; i < outs.size(); ++i) {
    require(outs[i].dtype() == DType::f64, "gradcheck: output ", i, " is ", outs[i].dtype(),
            ", too coarse for finite differences; keep the inputs' f64");
    require(outputs_.empty() || (outs.size() == outputs_.size() && outs[i].shape() == outputs_[i].shape()),
            "gradcheck: the outputs' shapes change with the inputs' values");
  }
  require(!outs.empty(), "gradcheck: the function has no floating-point output");
  return outs;
}

Numbers SlopeProbe::outputs_at(const Line& line, double distance) const {
  Numbers all;
  for (const Tensor& out : call(inputs_at(line, distance))) {
    const Numbers own = out.to_vector<double>();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

std::vector<Numbers> SlopeProbe::gradients_at(const Line& line, double distance, const Numbers& weights) const {
  const std::vector<Tensor> leaves = inputs_at(line, distance), outs = call(leaves);
  std::vector<Tensor> seeds;
  auto next = weights.begin();
  for (const Tensor& out : outs) {
    seeds.push_back(tensor(Numbers(next, next + out.numel()), out.shape(), out.device()));
    next += out.numel();
  }
  const Tensor joined = record("gradcheck", zeros({}), outs, seeds, [](const RuleContext& c) { return c.saved; });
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
  double change = 0, squares = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0 || (std::isinf(before[i]) && before[i] == after[i])) continue;
    change += weights[i] * (after[i] - before[i]);
    squares += after[i] == before[i] ? 0 : std::pow(weights[i] * after[i], 2);
  }
  constexpr double kUlps = 16;
  return {change / (to - from), kUlps * std::numeric_limits<double>::epsilon() * std::sqrt(squares) / (to - from)};
}

}  // namespace lacuna::detail
