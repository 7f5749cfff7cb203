// Score functions that read tables at computed places, on every route.

#include "lacuna/sparse/attention/function/linear_sum.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using At = const AttentionPair&;

constexpr int kLine = 24, kLines = 19, kTokens = kLine * kLines;

Tensor down(At at) { return floor_divide(at.key, kLine) - floor_divide(at.query, kLine); }
Tensor right(At at) { return at.key % kLine - at.query % kLine; }

detail::PairProgram program_of(const std::function<Tensor(At)>& term) {
  Tensors tables;
  const auto score = [&](const Tensors& x, At at) { return x[0] + term(at); };
  return detail::TracedFunction({"score", DType::f32, {2, 3, kTokens, kTokens}, 0, 0, true}, score, tables).program();
}

TEST(ScorePositions, SplitIntoTheSharesOfTheQueryAndTheKey) {
  const Tensor table = zeros({3, 9, 9});
  const auto by_pair = [](const detail::PairProgram& program) {
    const detail::LinearSum sum(program, program.reads.back().position);
    return std::ranges::count(sum.terms, detail::Side::pair, &detail::LinearSum::Term::side);
  };
  EXPECT_EQ(by_pair(program_of([&](At at) { return take(table, {at.head, down(at) + 4, 4 - right(at)}); })), 0);
  EXPECT_EQ(by_pair(program_of([&](At at) { return take(table, {at.head, abs(down(at)), right(at) * 2 + 4}); })), 1);
}

TEST(ScorePositions, AreCheckedInEachHeadIfTheyDependOnIt) {
  const Tensor table = zeros({3, 9}), shifts = zeros({2}, DType::i64);
  const auto differ = [](const auto& term) { return detail::checks_differ_by_head(program_of(term)); };
  EXPECT_FALSE(differ([&](At at) { return take(table, {at.head, right(at)}); }));
  EXPECT_TRUE(differ([&](At at) { return take(table, {at.head, right(at) + at.head}); }));
  EXPECT_TRUE(differ([&](At at) { return take(table, {at.head, right(at) + take(shifts, {at.batch})}); }));
}

LACUNA_DEVICE_SUITE(ScoreTables);

/// Calls body() once with each route on tiles that it could take.
void on_tiled_routes(const std::function<void()>& find_routes, const std::function<void()>& body) {
  detail::RouteControl control;
  find_routes();
  for (const detail::Route& route : std::vector(control.possible)) {
    if (route.tile == 0 || route.tile == 16) continue;
    SCOPED_TRACE(printed(route));
    control.forced = route;
    body();
  }
}

TEST_P(ScoreTables, ByOffsetAgreeWithDenseMaths) {
  const DType dtype = device().is_cuda() ? DType::f16 : DType::f32;
  const Pattern pattern = patterns::neighbourhood({kLines, kLine}, 7);
  // There are more reads than a GPU's tiles share out.
  const auto score = [](const Tensor& s, At at, const Tensors& x) {
    return s + take(x[1], {at.head, down(at) + 6, right(at) + 6}) + take(x[2], {6 - down(at)}) * s / 4 +
           take(x[2], {right(at) + 6}) + take(x[3], {at.batch, floor_divide(at.key, 100) + abs(right(at))}) +
           take(x[2], {(at.query + at.head) % 13}) * take(x[2], {at.key % 7 + at.query % 5});
  };
  const Tensors given{to(randn({2, 3, kTokens, 32}), dtype), randn({3, 13, 13}), randn({13}), randn({2, 11})};
  Tensors exact, leaves;
  for (const Tensor& x : given) {
    exact.push_back(to(x, DType::f64).requires_grad(true));
    leaves.push_back(clone(to(x, device())).requires_grad(true));
  }
  const Tensor seed = to(randn(given[0].shape()), dtype), exists = to_dense(pattern), places = arange(kTokens);
  const AttentionPair all{reshape(arange(2), {2, 1, 1, 1}), reshape(arange(3), {3, 1, 1}),
                          where(exists, unsqueeze(places, 1), 0), where(exists, places, 0)};
  const Tensor scores = score(matmul(exact[0], transpose(exact[0], 2, 3)) / 16, all, exact);
  const Tensor dense = matmul(softmax(where(exists, scores, -kInf), -1), exact[0]);
  Tensors expected = grad(dense, exact, {.seed = to(seed, DType::f64)});
  expected.push_back(detach(dense));

  const auto fused = [&] {
    return attention(leaves[0], leaves[0], leaves[0], pattern,
                     {.scale = 1.0 / 16, .score = [&](const Tensor& s, At at) { return score(s, at, leaves); }});
  };
  on_tiled_routes(fused, [&] {
    const Tensor out = fused();
    Tensors found = grad(out, leaves, {.seed = to(seed, device())});
    found.push_back(detach(out));
    for (std::size_t i = 0; i < found.size(); ++i) {
      const Tensor error = to(found[i], {DType::f64, Device::cpu()}) - expected[i];
      EXPECT_LE(sum(pow(error, 2)).item<double>(), 1e-5 * sum(pow(expected[i], 2)).item<double>()) << i;
    }
  });
}

TEST_P(ScoreTables, RefuseABadIndexThatOnlyOneHeadMeets) {
  const Tensor q = randn({2, 2, kTokens, 32}, {device().is_cuda() ? DType::bf16 : DType::f32, device()});
  const Tensor table = randn({9, 9}, device());
  const Pattern pattern = patterns::local({kLines, kLine}, 4.5, {.p = kInf});
  // Each bad index would still give a position within the table.
  const auto run = [&](double shift, double by_head, const Tensor& mask) {
    const auto score = [&](const Tensor& s, At at) {
      const Tensor across = right(at) + 4 + shift * to(eq(at.query, 250) & eq(down(at), 0), DType::i64);
      return s + take(table, {down(at) + 4, by_head < 0 ? across : across + at.head * by_head});
    };
    return attention(q, q, q, pattern, {.mask = mask, .score = score}).to_vector<float>();
  };
  on_tiled_routes([&] { run(0, -1, {}); },
                  [&] {
                    EXPECT_NO_THROW(run(0, -1, {}));
                    EXPECT_REFUSED(run(1, -1, {}), "take", "9");
                    EXPECT_REFUSED(run(0, 1, {}), "take", "9");
                  });
  const Tensor is_second = reshape(eq(arange(2, device()), 1), {2, 1, 1, 1}),
               is_other = ne(arange(kTokens, device()), 254);
  on_tiled_routes([&] { run(0, -1, is_second | is_other); },
                  [&] {
                    EXPECT_NO_THROW(run(1, -1, is_other));
                    EXPECT_REFUSED(run(1, -1, is_second | is_other), "take", "9");
                  });
}

}  // namespace
}  // namespace lacuna::test
