// The one op that MLP and GatedMLP are while they train in 16 bits on a GPU.

#include <cmath>
#include <numbers>
#include <numeric>

#include "lacuna/ops/detail/products.h"
#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(FeedForward);

/// The inputs are x, the layers' weights, and then their biases if they have any.
OpCase layered(const std::string& name, Index tokens, int64_t hidden, std::size_t layers, bool has_bias,
               const detail::Activation& activation, double (*formula)(double)) {
  constexpr int64_t kWidth = 8;
  tokens.push_back(kWidth);
  std::vector<Input> inputs{{tokens}};
  inputs.insert(inputs.end(), layers - 1, {{hidden, kWidth}, -0.5, 0.5});
  inputs.push_back({{kWidth, hidden}, -0.5, 0.5});
  for (std::size_t i = 1; has_bias && i <= layers; ++i) inputs.push_back({{inputs[i].shape[0]}, -1, 1});
  return {name, inputs,
          [=](const Tensors& x) {
            Tensors pairs;
            for (std::size_t i = 1; i <= layers; ++i)
              pairs.insert(pairs.end(), {x[i], has_bias ? x[i + layers] : Tensor()});
            return detail::feed_forward(x[0], pairs, activation);
          },
          [=](const Arrays& x) {
            const auto affine = [&](const Array& in, std::size_t layer, const Index& i) {
              const std::vector<double> token = in.line(i, -1);
              return std::inner_product(token.begin(), token.end(), x[layer].line({i.back(), 0}, 1).begin(),
                                        has_bias ? x[layer + layers](i) : 0.0);
            };
            const Array bent(with(tokens, -1, hidden), [&](const Index& i) {
              return formula(affine(x[0], 1, i)) * (layers == 3 ? affine(x[0], 2, i) : 1);
            });
            return Array(tokens, [&](const Index& i) { return affine(bent, layers, i); });
          }};
}

std::vector<OpCase> feed_forwards() {
  const auto by_erf = [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; };
  const auto by_tanh = [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  };
  const auto by_sigmoid = [](double x) { return x / (1 + std::exp(-x)); };
  return {
      layered("gelu_tanh", {2, 20}, 32, 2, true, gelu_tanh, by_tanh),
      layered("gelu_tanh_odd", {}, 7, 2, true, gelu_tanh, by_tanh),
      layered("gelu", {5}, 9, 2, false, gelu, by_erf),
      layered("swiglu", {2, 20}, 16, 3, false, silu, by_sigmoid),
      layered("geglu", {3}, 5, 3, true, gelu_tanh, by_tanh),
      layered("of_no_tokens", {0}, 8, 3, true, silu, by_sigmoid),
  };
}

const bool kRegistered = register_cases("FeedForwardCases", feed_forwards);

/// The module on 16 bits, beside itself on float32, where it is made of plain ops.
template <class Module>
void expect_one_op(Module& module, int64_t projections, Device device) {
  module.to(device);
  const Tensor x = randn({512, 16}, {DType::bf16, device}).requires_grad(true), seed = randn_like(x);
  Tensors inputs{x};
  for (const auto& [name, parameter] : module.parameters()) inputs.push_back(parameter);
  const Tensor plain = to(module(to(x, DType::f32)), DType::bf16);
  const Tensors expected = grad(plain, inputs, {.seed = seed});

  const int64_t before = memory_stats(device).allocated;
  const Tensor out = module(x);
  if (device.is_cuda()) {
    EXPECT_LT(memory_stats(device).allocated - before, (projections * 128 + 64) * x.size(0) * 2);
  }
  EXPECT_CLOSE(out, plain);
  const auto call = [&](const Tensors& in) { return module(in[0]); };
  for (const Tensor& result : {out, checkpoint(call, {x}), fuse([&] { return call({x * 2 / 2}) + 0; })}) {
    const Tensors found = grad(result, inputs, {.seed = seed});
    for (std::size_t i = 0; i < inputs.size(); ++i)
      EXPECT_CLOSE(found[i], expected[i].to_vector<double>(), tolerance_of(DType::bf16)) << "input " << i;
  }
  EXPECT_REFUSED(module(slice(x, 1, 0, 5)), "MLP", "[512, 5]");
}

TEST_P(FeedForward, KeepsOnlyTheProjectionsBesideMasterWeights) {
  nn::MLP mlp(16, 128, 16, {.activation = gelu_tanh});
  expect_one_op(mlp, 1, device());
  nn::GatedMLP gated(16, 128, {.bias = true});
  expect_one_op(gated, 2, device());
}

TEST_P(FeedForward, LeavesAnActivationOfTheUsersItsParameters) {
  const Tensor slope = learnable({2}, {}, DType::bf16);
  nn::GatedMLP mlp(1, 1, {.activation = [&](const Tensor& x) { return x * slope; }});
  mlp.to(device());
  const Tensor out = mlp(ones({1}, slope.options()));
  EXPECT_CLOSE(grad(out, {slope})[0], sum(out) / 2);
}

}  // namespace
}  // namespace lacuna::test
