// Small windows, which a GPU gathers whole. The tests of every route have their options and hidden values.

#include "lacuna/sparse/plan/windows.h"

#include <algorithm>
#include <random>

#include "lacuna/sparse/attention/route/control.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/plan/geometry.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using namespace patterns;
using detail::windows_of;

/// Windows of random sizes up to the largest, in order or scattered, and full, causal or with holes.
Pattern random_windows(std::mt19937& random, int64_t largest) {
  std::vector<int64_t> owners(largest, 0);
  for (int64_t window = 1; window < 6; ++window) owners.insert(owners.end(), 1 + random() % largest, window);
  if (random() % 2 == 0) std::ranges::shuffle(owners, random);
  const auto count = std::ssize(owners);
  return from_predicate(count, count, [&, kind = random() % 3](int64_t i, int64_t j) {
    return owners[i] == owners[j] && (kind == 0 || (kind == 1 ? j <= i : i % 9 != 4 && j % 7 != 2 && (i ^ j) % 5 > 0));
  });
}

TEST(WindowPlans, KeepEveryPairInsideARoom) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const Pattern pattern = random_windows(random, 256 - seed * 6);
    ASSERT_EQ(windows_of(pattern.impl()).size(), 1) << seed;
    const detail::Windows& found = windows_of(pattern.impl())[0];
    std::vector<int64_t> slots(found.slots.begin(), found.slots.end());
    const Tensor rooms = floor_divide(tensor(slots), found.room);
    EXPECT_FALSE(any(to_dense(pattern) & ne(rooms, unsqueeze(rooms, 1))).item<bool>()) << seed;
    std::ranges::sort(slots);
    EXPECT_EQ(std::ranges::adjacent_find(slots), slots.end()) << seed;
    EXPECT_LT(slots.back(), found.slot_count) << seed;
  }
}

TEST(WindowPlans, WasteFewSlotsAndTiles) {
  const auto sizes = [](const Pattern& pattern, int part = 0) {
    const Pattern& in_rooms = detail::pattern_of_slots(pattern.impl(), part, detail::Packing::rooms);
    return std::array<int64_t, 3>{windows_of(pattern.impl()).at(part).room, in_rooms.shape()[0],
                                  detail::tile_layout(in_rooms.impl(), 16).nnz()};
  };
  using Sizes = std::array<int64_t, 3>;
  EXPECT_EQ(sizes(swin({24, 24}, 12)), (Sizes{144, 576, 4 * 81}));
  EXPECT_EQ(sizes(swin({16, 16}, 2)), (Sizes{64, 256, 16}));
  EXPECT_EQ(sizes(causal(256)), (Sizes{256, 256, 16 * 17 / 2}));
  for (const int part : {0, 1}) EXPECT_EQ(sizes(axial({64, 64}), part), (Sizes{64, 4096, 64 * 16}));
}

TEST(WindowPlans, AreNotFoundWhereTooManyTokensMeet) {
  for (const Pattern& pattern : {causal(257), window(1000, 1), documents({5, 300, 5}), axial({4, 300}), full(20, 21),
                                 neighbourhood({20, 20}, 3)})
    EXPECT_TRUE(windows_of(pattern.impl()).empty()) << pattern;
}

class Windows : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  /// Compares the output and the gradients on this route with those of the row kernel in float64.
  /// A fourth input is a learned term for each key.
  static void expect_right(const Pattern& pattern, const Tensors& inputs, const AttentionOptions& options = {}) {
    Shape shape = inputs[0].shape();
    shape[-1] = inputs[2].size(-1);
    const Tensor upstream = randn(shape, inputs[0].options());
    const auto results = [&](DType dtype, std::optional<detail::Route> route) {
      Tensors x;
      for (const Tensor& each : inputs) x.push_back(detach(to(each, dtype)).requires_grad(true));
      const detail::RouteControl control(route);
      AttentionOptions own = options;
      if (x.size() > 3)
        own.score = [&](const Tensor& s, const AttentionPair& at) { return s + to(take(x[3], {at.key}), s.dtype()); };
      const Tensor out = attention(x[0], x[1], x[2], pattern, own);
      Tensors found = grad(out, x, {.seed = to(upstream, dtype)});
      found.push_back(detach(out));
      return found;
    };
    const Tensors expected = results(DType::f64, {});
    const double tolerance = upstream.dtype() == DType::f16 ? 1e-3 : 8e-3;
    for (int is_plain = 0; is_plain <= (inputs.size() > 3 ? 0 : 1); ++is_plain) {
      const Tensors found = results(upstream.dtype(), {{.tile = 16, .windows = 1, .plain_tiles = is_plain}});
      for (std::size_t i = 0; i < found.size(); ++i) {
        const Tensor error = to(found[i], DType::f64) - expected[i];
        EXPECT_LE(sqrt(sum(pow(error, 2)) / sum(pow(expected[i], 2))).item<double>(), tolerance) << "result " << i;
        EXPECT_LE(amax(abs(error)).item<double>(), 4 * tolerance * amax(abs(expected[i])).item<double>())
            << "result " << i;
      }
    }
  }
};

TEST_F(Windows, OfAnyShapeAgreeWithFloat64) {
  for (int seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(printed("seed ", seed));
    std::mt19937 random(seed);
    const int64_t widest = seed % 2 == 0 ? 32 : 64, largest = (widest == 32 ? 256 : 160) >> seed / 2 % 4;
    const Pattern pattern = seed % 5 == 4 ? axial({largest, 9}) : random_windows(random, largest - seed / 8 * 3);
    // A few blocks have more warps than many do.
    const int64_t batch = seed % 3 == 0 ? 40 : 2, count = pattern.shape()[0], key_heads = 1 + random() % 2;
    const TensorOptions type{random() % 2 == 0 ? DType::f16 : DType::bf16, Device::cuda()};
    const auto draw = [&](int64_t heads, int64_t width) {
      return seed % 7 < 3 ? transpose(randn({batch, count, heads, width}, type), 1, 2)
                          : randn({batch, heads, count, width}, type);
    };
    const int64_t width = widest - random() % 3 * 12, value_width = widest - random() % 3 * 12;
    const Tensor mask = random() % 3 == 0 ? rand({batch, 1, 1, count}, type.device) < 0.7 : Tensor();
    expect_right(pattern, {draw(2, width), draw(key_heads, width), draw(key_heads, value_width)}, {.mask = mask});
  }
}

TEST_F(Windows, LearnATermForEachKeyInOnePartOrTwo) {
  const auto draw = [](const Shape& shape) { return randn(shape, {DType::bf16, Device::cuda()}); };
  const Shape shape(2, 3, 400, 32);
  for (const Pattern& pattern : {swin({20, 20}, 7, 3), axial({20, 20})})
    expect_right(pattern, {draw(shape), draw(shape), draw(shape), draw({400})});
}

TEST_F(Windows, TakeOverTwoToTheTwentyFourElements) {
  const auto draw = [] { return randn({15, 4, 96 * 96, 32}, {DType::bf16, Device::cuda()}); };
  expect_right(swin({96, 96}, 12, 6), {draw(), draw(), draw()});
}

TEST_F(Windows, AreGatheredWhereThatPays) {
  const auto are_gathered = [](const Pattern& pattern, int64_t width, DType dtype = DType::bf16) {
    const Tensor q = zeros({pattern.shape()[0], width}, {dtype, Device::cuda()});
    const detail::RouteControl control;
    attention(q, q, q, pattern);
    return control.taken.windows != 0;
  };
  for (const Pattern& pattern : {swin({56, 56}, 7, 3), swin({96, 96}, 12, 6), swin({32, 32}, 4, 2), axial({90, 80})}) {
    EXPECT_TRUE(are_gathered(pattern, 32)) << pattern;
    EXPECT_FALSE(are_gathered(pattern, 72)) << pattern;
    EXPECT_FALSE(are_gathered(pattern, 32, DType::f32)) << pattern;
  }
  EXPECT_FALSE(are_gathered(full(256, 256), 64));
}

}  // namespace
}  // namespace lacuna::test
