// Tiles that follow a pattern's grid. attention_cases_test.cc has their results on every route.

#include "lacuna/sparse/plan/geometry.h"

#include "lacuna/sparse/attention/route/control.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using namespace patterns;

int64_t reordered_tiles(const Pattern& pattern) {
  int64_t tiles = 0;
  for (int grid = 0; grid < std::ssize(detail::grids_of(pattern.impl())); ++grid)
    tiles += detail::tile_layout(detail::pattern_of_slots(pattern.impl(), grid).impl(), 64).nnz();
  return tiles;
}

TEST(Geometry, FindsBoxesThatMakeFewTiles) {
  EXPECT_EQ(reordered_tiles(dilated(4096, 64, 8)), 8 * (3 * 8 - 2));
  EXPECT_EQ(reordered_tiles(causal(4096) & dilated(4096, 64, 8)), 8 * (2 * 8 - 1));
  EXPECT_EQ(reordered_tiles(dilated_grid({32, 32}, 4)), 16);
  EXPECT_EQ(reordered_tiles(swin({56, 56}, 7)), 64);
  EXPECT_EQ(reordered_tiles(swin({56, 56}, 7, 3)), 81);
  EXPECT_EQ(reordered_tiles(axial({64, 64})), 2 * 64);
  EXPECT_LE(reordered_tiles(neighbourhood({64, 64}, 9)), 4 * 64);
  EXPECT_LE(reordered_tiles(neighbourhood({64, 64}, 9, {.dilation = 2})), 4 * 64);
  EXPECT_LE(reordered_tiles(local({64, 64}, 4.5)), 4 * 64);
  EXPECT_LE(reordered_tiles(neighbourhood({16, 16, 16}, 5)), 8 * 64);
  const auto same_phase = [](const Tensor& i, const Tensor& j) { return eq(i % 16, j % 16); };
  EXPECT_EQ(reordered_tiles(from_rule(1024, 1024, same_phase)), 16);
}

TEST(Geometry, SeesNoGridInOtherPatterns) {
  for (const Pattern& pattern :
       {causal(500), window(500, 30) | global(500, {0, 77}), documents({100, 7, 300}), random(500, 500, 0.1)})
    EXPECT_EQ(reordered_tiles(pattern), 0) << pattern;
}

LACUNA_DEVICE_SUITE(Grids);

DType fast_dtype(Device device) { return device.is_cuda() ? DType::bf16 : DType::f32; }

TEST_P(Grids, AreReorderedWhereThatPays) {
  const auto is_reordered = [](const Pattern& pattern, double dropout = 0) {
    const Tensor q = zeros({pattern.shape()[0], 16}, {fast_dtype(device()), device()});
    const detail::RouteControl control;
    attention(q, q, q, pattern, {.dropout = dropout});
    return control.taken.has_slots();
  };
  for (const Pattern& pattern :
       {dilated(3000, 100, 7), axial({60, 50}), neighbourhood({40, 120}, 11), swin({96, 96}, 8, 4)})
    EXPECT_TRUE(is_reordered(pattern)) << pattern;
  EXPECT_FALSE(is_reordered(dilated(3000, 100, 7), 0.1));
  EXPECT_FALSE(is_reordered(neighbourhood({200, 8}, {21, 7})));
}

/// Calls body() with each reordered route that its first call could have taken.
void on_reordered_routes(const std::function<void()>& first, const std::function<void()>& body) {
  detail::RouteControl control;
  first();
  for (const detail::Route& route : std::vector(control.possible)) {
    SCOPED_TRACE(printed(route));
    control.forced = route;
    if (route.has_slots()) body();
  }
}

TEST_P(Grids, KeepANaNWhereItIs) {
  for (const Pattern& pattern : {swin({20, 20}, 7, 3), axial({20, 20})}) {
    const Tensor x = randn({400, 40}, {fast_dtype(device()), device()}) / 2;
    const Tensor is_first = unsqueeze(eq(arange(400, device()), 0), 1);
    const Tensor is_apart = ~unsqueeze(to(to_dense(pattern)[0], device()), 1);
    const auto results = [&](const Tensor& values) {
      const Tensor q = detach(x).requires_grad(true), v = detach(values).requires_grad(true);
      const Tensor out = attention(q, x, v, pattern);
      const Tensors gradients = grad(out, {q, v}, {.seed = x});
      return cat({where(is_apart, out, 0), where(is_apart, gradients[0], 0), gradients[1]});
    };
    Tensor expected;
    on_reordered_routes([&] { expected = results(x); },
                        [&] { EXPECT_CLOSE(results(where(is_first, kNaN, x)), expected); });
  }
}

TEST_P(Grids, JoinTheirPartsAndTakeOnePassAsFloat64Does) {
  const DType dtype = device().is_cuda() ? DType::f16 : DType::f32;
  struct Case {
    Pattern pattern;
    int64_t width;
    double shift;  // Of every score.
  };
  for (const auto& [pattern, width, shift] : std::vector<Case>{{axial({70, 30}), 64, 0},
                                                               {axial({70, 30}), 24, 2000},
                                                               {axial({16, 12, 10}), 128, 0},
                                                               {local({16, 10, 11}, 3.5, {.p = kInf}), 128, 0},
                                                               {dilated(1500, 100, 3), 72, 0}}) {
    const Shape shape(2, 2, pattern.shape()[0], width);
    const Tensor is_first = eq(arange(width), 0);
    const auto draw = [&, root = std::sqrt(shift * 8)] { return to(where(is_first, root, randn(shape)), dtype); };
    const Tensors given{draw(), draw(), to(randn(shape), dtype)};
    const Tensor seed = to(randn(shape), dtype), lse_seed = randn({2, 2, shape[2]});
    const auto results = [&, own = pattern](const TensorOptions& options) {
      Tensors x;
      for (const Tensor& each : given) x.push_back(clone(to(each, options)).requires_grad(true));
      const auto [out, lse] = attention_with_lse(x[0], x[1], x[2], own, {.scale = 0.125});
      Tensors found =
          grad(sum(to(out, lse.dtype()) * to(seed, lse.options())) + sum(lse * to(lse_seed, lse.options())), x);
      found.insert(found.end(), {detach(out), detach(lse)});
      // The large first channel would only test the rounding of the scores' gradients.
      for (const int i : {0, 1}) found[i] = where(to(is_first, options.device), 0, found[i]);
      return found;
    };
    const Tensors expected = results(DType::f64);
    on_reordered_routes([&] { results({dtype, device()}); },
                        [&] {
                          const Tensors found = results({dtype, device()});
                          for (std::size_t i = 0; i < found.size(); ++i) {
                            const Tensor error = to(found[i], {DType::f64, Device::cpu()}) - expected[i];
                            EXPECT_LE(sum(pow(error, 2)).item<double>(), 4e-6 * sum(pow(expected[i], 2)).item<double>())
                                << shape << ", result " << i;
                          }
                        });
  }
}

TEST(Neighbourhoods, AreThoseOfTheDefinition) {
  // Along one axis, the window is the nearest points of the query's phase; a tie goes to the earlier.
  const auto sees = [](int64_t i, int64_t j, int64_t size, int64_t window, int64_t step, bool is_causal) {
    if ((i - j) % step != 0 || (is_causal && j > i)) return false;
    int64_t nearer = 0;
    for (int64_t other = i % step; other < (is_causal ? i + 1 : size); other += step)
      nearer += std::pair(std::abs(other - i), other) < std::pair(std::abs(j - i), j) ? 1 : 0;
    return nearer < window;
  };
  for (const bool is_causal : {false, true}) {
    const auto rule = [&](int64_t i, int64_t j) {
      return sees(i / 11, j / 11, 7, 4, 1, is_causal) && sees(i % 11, j % 11, 11, 3, 3, false);
    };
    EXPECT_TRUE(equal(neighbourhood({7, 11}, {4, 3}, {.dilation = {1, 3}, .causal = {is_causal, false}}),
                      from_predicate(77, 77, rule)));
  }
  EXPECT_REFUSED(neighbourhood({7, 11}, 8), "window", "fit");
  EXPECT_REFUSED(neighbourhood({7, 11}, {3, 3, 3}), "window", "does not suit");
  EXPECT_REFUSED(neighbourhood({7, 11}, 3, {.dilation = 0}), "positive");
  EXPECT_REFUSED(neighbourhood({7, 11}, 3, {.causal = {true}}), "causal");
}

TEST_P(Grids, ComeFromRules) {
  const Tensor prefix = tensor(int64_t{700}, device());
  const auto rule = [&](const Tensor& i, const Tensor& j) { return (j <= i) | ((j < prefix) & eq(j % 3, 0)); };
  const auto allows = [](int64_t i, int64_t j) { return j <= i || (j < 700 && j % 3 == 0); };
  EXPECT_TRUE(equal(from_rule(2100, 2500, rule, device()), from_predicate(2100, 2500, allows)));
  EXPECT_EQ(from_rule(5, 4, [](const Tensor& i, const Tensor&) { return i < 2; }, device()).nnz(), 8);
  EXPECT_EQ(from_rule(5, 0, rule, device()).nnz(), 0);
  EXPECT_REFUSED(from_rule(5, 4, [](const Tensor& i, const Tensor& j) { return i - j; }, device()), "booleans");
}

}  // namespace
}  // namespace lacuna::test
