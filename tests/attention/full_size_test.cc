// The sizes and tolerances at which xFormers, DeepSpeed and QuadTree test or use these ops, against float64 on a GPU.

#include <cmath>

#include "lacuna/sparse/attention/node.h"
#include "lacuna/sparse/attention/route/control.h"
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

/// Compares the output and each gradient with those of the row kernel in float64, relative to their norms.
void expect_close_in_norm(
    const Op& op, const Tensors& inputs, const std::function<void(const detail::Route&)>& check_route = [](auto&) {}) {
  const auto results = [&](const Tensors& at, const Tensor& upstream) {
    manual_seed(2);
    const Tensor out = op(at);
    Tensors found = grad(out, at, {.seed = to(upstream, out.dtype())});
    found.push_back(out);
    return found;
  };
  Tensors wide;
  for (const Tensor& input : inputs) wide.push_back(detach(to(input, DType::f64)).requires_grad(true));
  const Tensor upstream = randn_like(op(inputs));
  const Tensors expected = results(wide, upstream);
  const detail::RouteControl control;
  const Tensors found = results(inputs, upstream);
  check_route(control.taken);
  for (std::size_t i = 0; i < found.size(); ++i) {
    EXPECT_TRUE(is_close_in_norm(found[i], expected[i].to_vector<double>()))
        << printed("result ", i, " for ", inputs[0].shape(), " ", inputs[0].dtype(), " on ", control.taken);
  }
}

TEST_F(FullSize, SharedBiasesMayBroadcastInAnyWay) {
  const Shape shape(2, 5, 70, 3, 32);
  const auto shares = [](const detail::Route& route) { EXPECT_EQ(route.shared_bias != 0, route.tile == 64) << route; };
  const auto with_bias = [&](const Shape& bias) {
    return Tensors{normal(shape, DType::f16), normal(shape, DType::f16), normal(shape, DType::f16),
                   normal(bias, DType::f16)};
  };
  for (const Shape& by_key : {Shape(2, 1, 1, 1, 70), Shape(1, 5, 1, 1, 70), Shape(2, 5, 1, 1, 70)}) {
    const Tensor mask = detach(normal(by_key, DType::f16));
    const Op op = [&](const Tensors& x) {
      return evoformer_attention(x[0], x[1], x[2], {to(mask, x[0].dtype()), x[3]});
    };
    for (const Shape& pair : {Shape(1, 1, 3, 70, 70), Shape(2, 1, 1, 70, 70)})
      expect_close_in_norm(op, with_bias(pair), shares);
  }
  const Op op = [](const Tensors& x) {
    return attention(transpose(x[0], 2, 3), transpose(x[1], 2, 3), transpose(x[2], 2, 3), {.bias = x[3]});
  };
  expect_close_in_norm(op, with_bias({1, 5, 1, 70, 70}), shares);
}

/// Long bands of keys that come in pairs: on Hopper, the backward pass takes one kernel for these.
TEST_F(FullSize, LongBandsOfTiles) {
  using namespace patterns;
  const Pattern ragged = slice(slice(window(1500, 400), 0, 0, 1411), 1, 0, 1090),
                packed = causal(2900) & documents({1400, 37, 1463});
  const Pattern by_head =
      unsqueeze(patterns::stack({causal(1100), ~causal(1100), window(1100, 500), full(1100, 1100)}), 0);
  for (const auto& setting : {std::tuple(causal(1100), 64, 64), std::tuple(ragged, 128, 128),
                              std::tuple(packed, 40, 96), std::tuple(by_head, 56, 8)}) {
    const Pattern pattern = std::get<0>(setting);
    const int64_t queries = pattern.shape()[-2], keys = pattern.shape()[-1];
    const Tensor padding = arange(keys, {DType::i64, Device::cuda()}) <
                           reshape(tensor(std::vector{keys - 300, keys}, Device::cuda()), {2, 1, 1, 1});
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const Tensors inputs{normal({2, 4, queries, std::get<1>(setting)}, dtype),
                           normal({2, 2, keys, std::get<1>(setting)}, dtype),
                           normal({2, 2, keys, std::get<2>(setting)}, dtype), normal({4, 101}, dtype)};
      const auto takes_one_pass = [](const detail::Route& route) {
        EXPECT_EQ(route.one_pass != 0, route.tile == 64) << route;
      };
      expect_close_in_norm([&](const Tensors& x) { return attention(x[0], x[1], x[2], pattern); },
                           {inputs[0], inputs[1], inputs[2]}, takes_one_pass);
      expect_close_in_norm(
          [&](const Tensors& x) {
            return attention(x[0], x[1], x[2], pattern,
                             {.dropout = 0.1, .mask = padding, .softcap = 5, .relative_bias = x[3], .query_offset = 0});
          },
          inputs, takes_one_pass);
      expect_close_in_norm(
          [&](const Tensors& x) {
            return attention(x[0], x[1], x[2], pattern, {.dropout = 0.1, .relative_bias = x[3], .query_offset = 0});
          },
          inputs, takes_one_pass);
    }
  }
}

/// Neighbouring rows of blocks want different keys.
TEST_F(FullSize, ManyBandsOfScatteredBlocks) {
  constexpr int64_t kQueries = 1250, kKeys = 1050;
  const Pattern blocks = BlockPattern::from_layout(patterns::random(20, 17, 0.2), 64).pattern(),
                pattern = slice(slice(blocks, 0, 0, kQueries), 1, 0, kKeys);
  const Tensor padding = arange(kKeys, {DType::i64, Device::cuda()}) <
                         reshape(tensor(std::vector{kKeys - 500, kKeys, int64_t{0}}, Device::cuda()), {3, 1, 1, 1});
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const auto& [width, value_width] : {std::pair(128, 128), std::pair(64, 40), std::pair(72, 104)}) {
      const Tensors inputs{normal({3, 8, kQueries, width}, dtype), normal({3, 4, kKeys, width}, dtype),
                           normal({3, 4, kKeys, value_width}, dtype)};
      for (const Tensor& mask : {Tensor(), padding}) {
        expect_close_in_norm([&](const Tensors& x) { return attention(x[0], x[1], x[2], pattern, {.mask = mask}); },
                             inputs, [](const detail::Route& route) { EXPECT_FALSE(route.one_pass) << route; });
      }
    }
  }
}

/// Rows run from none to more tiles than the softmax keeps in registers, and widths from part of a strip to several.
TEST_F(FullSize, BlockChainAtEverySideAndWidth) {
  for (const int side : {16, 24, 32, 48, 64, 96, 128, 320}) {
    const int64_t count = 2600 / side;
    const Pattern layout =
        patterns::causal(count) & ~patterns::global(count, {2}) & patterns::random(count, count, 0.9);
    const BlockPattern blocks = BlockPattern::from_layout(layout, side);
    for (const auto& [width, dtype] : {std::pair(16, DType::bf16), std::pair(64, DType::f16),
                                       std::pair(80, DType::bf16), std::pair(272, DType::f16)}) {
      const double scale = 1 / std::sqrt(width);
      const Shape shape(2, count * side, width);
      const Op chain = [&](const Tensors& x) { return spmm(softmax(sddmm(x[0], x[1], blocks) * scale), x[2]); };
      const Tensor kept = to(to_dense(blocks.pattern()), Device::cuda());
      const Op formula = [&](const Tensors& x) {
        const Tensor scores = matmul(x[0], transpose(x[1], 1, 2)) * scale;
        return matmul(softmax(where(kept, scores, full_like(scores, -1e9)), -1) * to(kept, DType::f64), x[2]);
      };
      const double step = dtype == DType::f16 ? 1e-3 : 8e-3;
      expect_within(
          chain, formula, {normal(shape, dtype), normal(shape, dtype), normal(shape, dtype)},
          [](const Tensor& out) { return randn(out.shape(), out.options()); },
          std::vector(4, Tolerance{3 * step, 2 * step}));
    }
  }
}

/// A score that is common to a whole row changes no weight, however large it is.
TEST_F(FullSize, LongBandsTakeScoresOfAnySize) {
  constexpr int64_t kLength = 1500;
  const Pattern pattern = patterns::causal(kLength) & ~patterns::global(kLength, {0, 700});
  // The first head has none, the second is just small enough for the quick way, and the third mixes both ways.
  const Tensor by_head = tensor({0.0, 64.0, 256.0, -256.0}, {4, 1, 1}, Device::cuda()),
               by_row = rand({4, kLength, 1}, by_head.options()) * by_head;
  for (const auto& setting :
       {std::pair(DType::f16, 0.125), std::pair(DType::bf16, 0.125), std::pair(DType::bf16, 1e-6)}) {
    const DType dtype = setting.first;
    for (const int64_t width : {63, 95, 127}) {
      const Tensor common = to(by_row, dtype);
      const Op op = [&](const Tensors& x) {
        const Tensor left = to(common, x[0].dtype());
        return attention(cat({x[0], left}, 2), cat({x[1], full_like(left, 80)}, 2), x[2], pattern,
                         {.scale = setting.second});
      };
      const Tensor q = normal({4, kLength, width}, dtype), k = normal(q.shape(), dtype), v = normal(q.shape(), dtype);
      const auto takes_one_pass = [](const detail::Route& route) { EXPECT_EQ(route.one_pass != 0, route.tile == 64); };
      expect_close_in_norm(op, {q, k, v}, takes_one_pass);
    }
  }
}

TEST_F(FullSize, LargePatternsOfRanges) {
  const auto ranges = [](int64_t rows, int64_t columns, const Tensor& begins, const Tensor& ends) {
    const Tensor keys = arange(columns);
    return Pattern::from_dense((keys >= reshape(begins, {rows, 1})) & (keys < reshape(ends, {rows, 1})));
  };
  const Tensor rows = arange(4999);
  const std::vector<Pattern> all{
      patterns::causal(6001), patterns::full(2500, 7001), patterns::window(6400, 1500),
      ranges(4999, 6100, rows - randint(3000, 3200, {4999}, DType::i64),
             rows + randint(2000, 2700, {4999}, DType::i64)),
      ranges(4999, 6100, randint(0, 3000, {4999}, DType::i64), randint(2000, 6100, {4999}, DType::i64))};
  for (const Pattern& pattern : all) {
    const int64_t queries = pattern.shape()[0], keys = pattern.shape()[1];
    const Tensors inputs{normal({2, queries, 40}, DType::bf16), normal({2, keys, 40}, DType::bf16),
                         normal({2, keys, 40}, DType::bf16)};
    for (const auto wanted : {AttentionKernel::tiles16, AttentionKernel::tiles32, AttentionKernel::tiles64}) {
      if (runnable(wanted, inputs[0]) != wanted) continue;
      for (const Tensor& mask : {Tensor(), rand({keys}, Device::cuda()) < 0.7}) {
        const Op op = [&](const Tensors& x) {
          return attention(x[0], x[1], x[2], pattern, {.kernel = runnable(wanted, x[0]), .mask = mask});
        };
        set_deterministic(mask.defined());
        expect_close_in_norm(op, inputs);
        set_deterministic(false);
        const Tensor recorded = op(inputs);
        const NoGrad forward_only;
        EXPECT_TRUE(equal(op(inputs), recorded));
      }
    }
  }
}

TEST_F(FullSize, Float32TilesHaveFloat32sAccuracyUnlessTf32IsAllowed) {
  const Pattern pattern = patterns::causal(3000);
  const Op op = [&](const Tensors& x) { return attention(x[0], x[1], x[2] + 1, pattern); };
  for (const int64_t width : {24, 64}) {
    const Tensors inputs{normal({2, 3000, width}, DType::f32), normal({2, 3000, width}, DType::f32),
                         normal({2, 3000, width}, DType::f32)};
    expect_close_in_norm(op, inputs, [](const detail::Route& route) { EXPECT_EQ(route.tile, 32); });
    const Tensor exact = op(inputs);
    set_allow_tf32(true);
    expect_within(op, op, inputs, randn_like, std::vector(4, Tolerance{4e-3, 2e-3}));
    EXPECT_FALSE(equal(op(inputs), exact));
    set_allow_tf32(false);
  }
}

TEST_F(FullSize, DecodingSplitsTheKeysAndPacksTheHeads) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    expect_close_in_norm(
        [](const Tensors& x) { return attention(x[0], x[1], x[2]); },
        {normal({1, 8, 1, 128}, dtype), normal({1, 2, 9001, 128}, dtype), normal({1, 2, 9001, 128}, dtype)},
        [](const detail::Route& route) { EXPECT_TRUE(route.splits > 8 && route.packed_heads) << route; });
  }
}

TEST_F(FullSize, TheOnePassKernelPassesItsProof) {
  const Tensor x = empty({64, 64}, {DType::f16, Device::cuda()});
  if (runnable(AttentionKernel::tiles64, x) != AttentionKernel::tiles64) GTEST_SKIP() << "no Hopper GPU";
  EXPECT_TRUE(detail::is_one_pass_proven(Device::cuda()));
  EXPECT_EQ(default_generator().draws(), 0);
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
