// The sizes and tolerances at which xFormers, DeepSpeed and QuadTree test or use these ops, against float64 on a GPU.

#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

class FullSize : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static Tensor normal(const Shape& shape, DType dtype) {
    return randn(shape, {dtype, Device::cuda()}).requires_grad(true);
  }
  static Tensor distinct(int64_t rows) { return topk(rand({rows}, Device::cuda()), rows * 6 / 10).indices; }
};

using Op = std::function<Tensor(const Tensors&)>;

struct Tolerance {
  double absolute, relative = 0;
};

/// Compares the output and then each input's gradient.
void expect_within(const Op& op, const Op& formula, const Tensors& inputs,
                   const std::function<Tensor(const Tensor&)>& draw, const std::vector<Tolerance>& tolerances) {
  Tensors wide;
  for (const Tensor& input : inputs) wide.push_back(detach(to(input, DType::f64)).requires_grad(true));
  const Tensor out = op(inputs), upstream = draw(out), exact = formula(wide);
  Tensors found = grad(out, inputs, {.seed = upstream}),
          expected = grad(exact, wide, {.seed = to(upstream, DType::f64)});
  found.insert(found.begin(), out);
  expected.insert(expected.begin(), exact);
  const NoGrad no_grad;
  for (std::size_t i = 0; i < tolerances.size(); ++i) {
    const Tensor excess = abs(to(found[i], DType::f64) - expected[i]) - tolerances[i].relative * abs(expected[i]);
    EXPECT_LE(amax(excess).item<double>(), tolerances[i].absolute)
        << "result " << i << " for " << inputs[0].shape() << " " << out.dtype();
  }
}

TEST_F(FullSize, Slices) {
  // A float16 result can be no nearer to a float64 one than its own rounding.
  constexpr double kRounding = 0x1p-11;
  for (const Shape& shape : {Shape(48, 1, 257 * 1536), Shape(48, 257, 1536), Shape(192, 50, 1536)}) {
    const Tensor index = distinct(shape[0]);
    const Tensors inputs{normal(shape, DType::f16), normal({index.numel(), shape[1], shape[2]}, DType::f16),
                         normal({shape[2]}, DType::f16)};
    for (const bool scales : {true, false}) {
      expect_within(
          [&](const Tensors& x) { return scaled_index_add(x[0], index, x[1], {scales ? x[2] : Tensor(), 0.73}); },
          [&](const Tensors& x) { return index_add(x[0], 0, index, 0.73 * (scales ? x[1] * x[2] : x[1])); }, inputs,
          randn_like, {{4e-3, 1e-3}, {1e-5, 1e-5}, {1e-5, kRounding}, {5e-2, 1e-2}});
    }
  }
  const Tensors lists{distinct(48), distinct(192)};
  expect_within([&](const Tensors& x) { return index_select_cat(x, lists); },
                [&](const Tensors& x) {
                  return cat({flatten(index_select(x[0], 0, lists[0])), flatten(index_select(x[1], 0, lists[1]))});
                },
                {normal({48, 25 * 1536}, DType::f16), normal({192, 50 * 1536}, DType::f16)}, randn_like,
                {{0}, {0}, {0}});
}

TEST_F(FullSize, Evoformer) {
  for (const Shape& shape : {Shape(1, 256, 256, 4, 32), Shape(1, 512, 256, 8, 8), Shape(2, 37, 331, 3, 24)}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const Tensor mask = to(1e9 * (randint(0, 2, {shape[0], shape[1], 1, 1, shape[2]}, Device::cuda()) - 1), dtype);
      const Op formula = [&](const Tensors& x) {
        const Tensor scores = matmul(transpose(x[0], 2, 3), permute(x[1], {0, 1, 3, 4, 2})) / std::sqrt(shape[4]) +
                              to(mask, DType::f64) + x[3];
        return transpose(matmul(softmax(scores), transpose(x[2], 2, 3)), 2, 3);
      };
      const double limit = dtype == DType::f16 ? 1e-2 : 5e-2;
      expect_within([&](const Tensors& x) { return evoformer_attention(x[0], x[1], x[2], {mask, x[3]}); }, formula,
                    {normal(shape, dtype), normal(shape, dtype), normal(shape, dtype),
                     normal({shape[0], 1, shape[3], shape[2], shape[2]}, dtype)},
                    rand_like, {{limit}, {limit}, {limit}, {limit}, {2 * limit}});
    }
  }
}

/// Long bands of keys that come in pairs: on Hopper, the backward pass takes one kernel for these.
TEST_F(FullSize, LongBandsOfTiles) {
  using namespace patterns;
  const Pattern ragged = slice(slice(window(1500, 400), 0, 0, 1411), 1, 0, 1090),
                packed = causal(2000) & documents({900, 37, 1063});
  const Pattern by_head =
      unsqueeze(patterns::stack({causal(1100), ~causal(1100), window(1100, 500), full(1100, 1100)}), 0);
  for (const auto& setting : {std::tuple(causal(1100), 64, 64), std::tuple(ragged, 128, 128),
                              std::tuple(packed, 40, 96), std::tuple(by_head, 56, 8)}) {
    const Pattern pattern = std::get<0>(setting);
    const int64_t queries = pattern.shape()[-2], keys = pattern.shape()[-1];
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const Op op = [&](const Tensors& x) { return attention(x[0], x[1], x[2], pattern); };
      const double limit = dtype == DType::f16 ? 5e-3 : 4e-2;
      expect_within(
          op, op,
          {normal({2, 4, queries, std::get<1>(setting)}, dtype), normal({2, 2, keys, std::get<1>(setting)}, dtype),
           normal({2, 2, keys, std::get<2>(setting)}, dtype)},
          randn_like, std::vector(4, Tolerance{limit, limit}));
    }
  }
}

/// Both sides are float64 here: in float32, some of so many near ties would keep other keys.
TEST_F(FullSize, QuadTreeAgreesWithTheCpu) {
  for (const auto& setting : {std::pair(Shape(1, 56, 56, 1, 32), std::vector{8, 8, 8}),
                              std::pair(Shape(1, 60, 80, 8, 32), std::vector{32, 16})}) {
    const auto& [shape, kept] = setting;
    for (const bool splits : {true, false}) {
      const auto on = [&, topk = kept](Device device) {
        return [=](const Tensors& x) {
          const auto levels =
              quadtree_pyramid(to(x[0], device), to(x[1], device), to(x[2], device), static_cast<int>(topk.size()) + 1);
          return to(splits ? quadtree_attention_a(levels, topk)
                           : quadtree_attention_b(levels, topk, zeros({levels.size()}, {DType::f64, device})),
                    Device::cuda());
        };
      };
      expect_within(on(Device::cuda()), on(Device::cpu()),
                    {normal(shape, DType::f64), normal(shape, DType::f64), normal(shape, DType::f64)}, randn_like,
                    std::vector(4, Tolerance{1e-8, 1e-5}));
    }
  }
}

}  // namespace
}  // namespace lacuna::test
