// Patterns that are built on their own device, beside plain maps, and what a batch may cost.

#include <algorithm>
#include <map>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using List = std::vector<int64_t>;
using Pairs = std::vector<std::pair<int64_t, int64_t>>;
using Matrix = std::map<std::pair<int64_t, int64_t>, double>;

List listed(const Tensor& x) { return x.to_vector<int64_t>(); }

Pairs zipped(const Tensor& rows, const Tensor& columns) {
  Pairs pairs;
  std::ranges::transform(listed(rows), listed(columns), std::back_inserter(pairs),
                         [](int64_t row, int64_t column) { return std::pair(row, column); });
  return pairs;
}

Matrix summed(const Pairs& places, const Tensor& values) {
  Matrix matrix;
  const std::vector<double> terms = values.to_vector<double>();
  for (std::size_t i = 0; i < places.size(); ++i) matrix[places[i]] += terms[i];
  return matrix;
}

Pairs pairs_of(const Pattern& pattern) { return zipped(pattern.rows(), pattern.columns()); }
Matrix matrix_of(const CsrTensor& x) { return summed(pairs_of(x.pattern()), x.values()); }

/// The entries must be in order, too. Values are whole numbers, so sums are exact.
void expect_holds(const CsrTensor& x, const Matrix& expected) {
  Pairs places;
  for (const auto& each : expected) places.push_back(each.first);
  EXPECT_TRUE(pairs_of(x.pattern()) == places);
  EXPECT_TRUE(matrix_of(x) == expected);
}

class GraphBuilding : public OnDevice {
 protected:
  /// A skew above 1 makes hubs of the first few.
  static Tensor drawn(int64_t count, int64_t size, double skew = 1) {
    return to(pow(rand({count}, DType::f64), skew) * static_cast<double>(size), {DType::i64, device()});
  }
  static Tensor whole_values(int64_t count) { return randint(1, 9, {count}, {DType::f32, device()}); }
  static CsrTensor graph(const Shape& shape, int64_t edges, double skew = 1) {
    const Tensor rows = drawn(edges, shape[0], skew);
    return CsrTensor::from_coo(rows, drawn(edges, shape[1]), whole_values(edges), shape);
  }

  /// On both devices together.
  static int64_t bytes_taken(const std::function<void()>& call) {
    const auto requested = [] {
      return memory_stats().requested + (device().is_cuda() ? memory_stats(device()).requested : 0);
    };
    const int64_t before = requested();
    call();
    return requested() - before;
  }
};
INSTANTIATE_TEST_SUITE_P(, GraphBuilding, testing::Values("cpu", "cuda"), [](const auto& each) { return each.param; });

TEST_P(GraphBuilding, CoordinatesAreSortedAndMerged) {
  for (const Shape& shape : {Shape(1, 1), Shape(64, 32), Shape(3, 50, 70), Shape(9000, INT32_MAX)}) {
    const Tensor rows = drawn(6000, shape.numel() / shape[-1], 3), columns = drawn(6000, shape[-1]),
                 values = whole_values(6000);
    const CsrTensor x = CsrTensor::from_coo(to(rows, DType::i32), columns, values, shape);
    expect_holds(x, summed(zipped(rows, columns), values));
    EXPECT_EQ(x.pattern().device(), device());
    EXPECT_TRUE(equal(Pattern::from_csr(x.pattern().row_offsets(), x.pattern().columns(), shape), x.pattern()));
  }
  EXPECT_EQ(listed(Pattern::from_coo(indices({}), indices({}), {2, 0}).row_offsets()), List(3));
}

TEST_P(GraphBuilding, BadListsAreRefusedAtOnce) {
  const auto csr = [](const List& offsets, const List& columns) {
    return Pattern::from_csr(indices(offsets), indices(columns), {2, 3});
  };
  const Pattern good = csr({0, 2, 3}, {1, 2, 0});
  EXPECT_EQ(listed(good.find(indices({1, 1, 0}), indices({0, 1, 2}))), (List{2, -1, 1}));
  EXPECT_REFUSED(csr({0, 2, 1}, {0, 1}), "falls from 2 to 1");
  EXPECT_REFUSED(csr({0, 1, 3}, {0, 2, 2}), "row 1", "sorted and unique");
  EXPECT_REFUSED(csr({1, 1, 2}, {0, 1}), "not from 1 to 2");
  EXPECT_REFUSED(csr({0, 1, 1}, {0, 1}), "not from 0 to 1");
  EXPECT_REFUSED(csr({0, 1, 1}, {int64_t{1} << 32}), "columns[0] is 4294967296");
  EXPECT_REFUSED(Pattern::from_coo(indices({0, 2}), indices({0, 0}), {2, 3}), "rows[1] is 2");
  EXPECT_REFUSED(good.find(indices({0}), indices({-1})), "columns[0] is -1");
  EXPECT_REFUSED(index_select(good, 1, indices({0, 3})), "index[1] is 3");
  EXPECT_REFUSED(index_select(good, 0, unsqueeze(indices({0}), 0)), "one dimension");
  EXPECT_REFUSED(subgraph(graph({5, 5}, 9), indices({1, -1})), "index -1");
  EXPECT_REFUSED(compact_columns(good, indices({3})), "kept[0] is 3");
  Generator generator(1);
  EXPECT_REFUSED(sample_neighbors(good, indices({1, 2}), 1, generator), "index 2");
  EXPECT_EQ(generator.draws(), 0U);
}

TEST_P(GraphBuilding, GraphsAreJoinedAndIntersected) {
  const CsrTensor a = graph({80, 80}, 1500, 2), b = graph({80, 80}, 1500);
  Matrix sums = matrix_of(a), products;
  for (const auto& [place, value] : matrix_of(b)) {
    if (sums.contains(place)) products[place] = sums[place] * value;
    sums[place] += value;
  }
  expect_holds(a + b, sums);
  expect_holds(a * b, products);
  const Pattern on_host = to(a.pattern(), Device::cpu());
  EXPECT_EQ(pairs_of(patterns::with_self_loops(patterns::symmetrize(a.pattern()))),
            pairs_of(patterns::with_self_loops(patterns::symmetrize(on_host))));
}

TEST_P(GraphBuilding, SelectionsTakeRepeatsAndHubs) {
  const CsrTensor x = graph({700, 700}, 9000, 4);
  const Matrix whole = matrix_of(x);
  const auto crossing = [&](const List& rows, const List& columns) {
    Matrix found;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (const auto next = whole.lower_bound({rows[i], 0}); next == whole.end() || next->first.first != rows[i])
        continue;
      for (int64_t j = 0; j < std::ssize(columns); ++j) {
        if (const auto entry = whole.find({rows[i], columns[j]}); entry != whole.end()) found[{i, j}] = entry->second;
      }
    }
    return found;
  };
  for (const int64_t count : {0, 1, 40, 150}) {
    const Tensor nodes = drawn(count, 700, 2);
    expect_holds(subgraph(x, nodes), crossing(listed(nodes), listed(nodes)));
    expect_holds(index_select(x, 0, to(nodes, Device::cpu())), crossing(listed(nodes), listed(arange(700))));
    expect_holds(index_select(x, 1, to(nodes, DType::i32)), crossing(listed(arange(700)), listed(nodes)));
  }
  const Tensor order = randperm(700, {DType::i64, device()});
  expect_holds(subgraph(subgraph(x, order), argsort(order)), whole);
}

TEST_P(GraphBuilding, EverySetOfNeighborsIsEquallyLikely) {
  constexpr int64_t kRounds = 8000;
  const Pattern row = Pattern::from_csr(indices({0, 6}), indices({0, 1, 2, 3, 4, 5}), {1, 6});
  const List columns = listed(sample_neighbors(row, zeros({kRounds}, DType::i64), 3).columns());
  std::map<List, double> counts;
  for (auto first = columns.begin(); first != columns.end(); first += 3) ++counts[List(first, first + 3)];
  ASSERT_EQ(counts.size(), 20U);
  double chi_square = 0;
  for (const auto& each : counts) chi_square += (each.second - 400) * (each.second - 400) / 400;
  EXPECT_LT(chi_square, 44);  // One fair sample in a thousand has more.
}

TEST_P(GraphBuilding, SamplesAreEdgesAndTheSameOnEveryDevice) {
  const CsrTensor x = graph({300, 5000}, 12000, 4);
  const Tensor nodes = cat({indices({0, 0}), drawn(200, 300)});
  const Tensor degrees = index_select(patterns::degrees(x.pattern()), 0, nodes);
  for (const int64_t count : {int64_t{1}, int64_t{10}, int64_t{900}, INT64_MAX}) {
    Generator first(2), second(2);
    const CsrTensor sample = sample_neighbors(x, nodes, count, first);
    const Pattern own = sample.pattern();
    const Pairs pairs = pairs_of(own);
    EXPECT_TRUE(std::ranges::adjacent_find(pairs, std::greater_equal()) == pairs.end());
    EXPECT_TRUE(equal(patterns::degrees(own), clamp(degrees, 0, std::min<double>(count, 5000))));
    const Tensor entries = x.pattern().find(index_select(nodes, 0, own.rows()), own.columns());
    EXPECT_TRUE(equal(sample.values(), index_select(x.values(), 0, entries)));
    EXPECT_TRUE(pairs == pairs_of(sample_neighbors(to(x.pattern(), Device::cpu()), nodes, count, second)));
  }
}

TEST_P(GraphBuilding, CompactColumnsKeepTheOrderOfEntries) {
  for (const int64_t width : {901, INT32_MAX}) {
    const Pattern wide = Pattern::from_coo(indices({0, 0, 2, 2}), indices({900, 7, 7, 63}), {3, width});
    const auto [pattern, columns, kept] = compact_columns(wide, tensor({63, 0, 63}));
    EXPECT_EQ(pattern.shape(), Shape(3, 4));
    EXPECT_EQ(pairs_of(pattern), (Pairs{{0, 1}, {0, 3}, {2, 1}, {2, 2}}));
    EXPECT_EQ(listed(columns), (List{0, 7, 63, 900}));
    EXPECT_EQ(listed(kept), (List{2, 0, 2}));
    EXPECT_EQ(listed(compact_columns(wide).columns), (List{7, 63, 900}));
    EXPECT_EQ(compact_columns(sample_neighbors(wide, indices({1}), 2)).pattern.shape(), Shape(1, 0));
    EXPECT_REFUSED(compact_columns(wide, indices({0, width})), "kept[1]", "out of range");
  }
}

/// A GPU shares out the work in other ways when there is this much.
TEST_P(GraphBuilding, LargeGraphsGiveWhatTheyDoOnTheCpu) {
  if (device().is_cpu()) return;
  for (const double skew : {1.0, 3.0}) {
    // Some of the values are 0, and still count as entries.
    const CsrTensor x = graph({300000, 300000}, 2500000), drawn_edges = graph({300000, 300000}, 1600000, skew),
                    few = drawn_edges.with_values(drawn_edges.values() - 4);
    const auto on_host = [](const CsrTensor& own) {
      return CsrTensor(to(own.pattern(), Device::cpu()), to(own.values(), Device::cpu()));
    };
    const auto expect_same = [&](const CsrTensor& found, const CsrTensor& expected) {
      EXPECT_TRUE(equal(to(found.pattern().row_offsets(), Device::cpu()), expected.pattern().row_offsets()));
      EXPECT_TRUE(equal(to(found.pattern().columns(), Device::cpu()), expected.pattern().columns()));
      EXPECT_TRUE(equal(to(found.values(), Device::cpu()), expected.values()));
    };
    const Tensor order = randperm(300000);
    expect_same(subgraph(few, order), subgraph(on_host(few), order));
    const CsrTensor host_x = on_host(x).requires_grad(true), product = matmul(on_host(few), host_x);
    backward(sum(product.values()));
    for (const bool in_order : {false, true}) {
      set_deterministic(in_order);
      expect_same(matmul(few, x), product);
      const CsrTensor learned = clone(x).requires_grad(true);
      backward(sum(matmul(few, learned).values()));
      expect_same(learned.grad(), host_x.grad());
      expect_same(to(matmul(to(few, DType::f64), to(x, DType::f64)), DType::f32), product);
    }
    set_deterministic(false);
  }
}

TEST_P(GraphBuilding, ProductsOfSparseTensorsAddUpEveryPair) {
  struct Sizes {
    int64_t rows, inner, columns, edges;
    double skew;
  };
  for (const auto [rows, inner, columns, edges, skew] :
       {Sizes{400, 300, 500, 2000, 1}, Sizes{90, 120, 5000, 2500, 3}, Sizes{50, 60, INT32_MAX, 300, 1},
        Sizes{9, 3000, 300000, 40000, 1}}) {
    const CsrTensor a = graph({rows, inner}, std::min<int64_t>(edges, 2500), skew).requires_grad(true),
                    b = graph({inner, columns}, edges).requires_grad(true), c = matmul(a, b);
    const CsrTensor upstream = c.with_values(whole_values(c.nnz()));
    const Matrix left = matrix_of(a), right = matrix_of(b);
    Matrix slopes = matrix_of(upstream), product, a_grad = matrix_of(a * 0), b_grad = matrix_of(b * 0);
    for (const auto& [in_a, factor] : left) {
      for (auto met = right.lower_bound({in_a.second, 0}); met != right.end() && met->first.first == in_a.second;
           ++met) {
        const std::pair in_c(in_a.first, met->first.second);
        product[in_c] += factor * met->second;
        a_grad[in_a] += slopes[in_c] * met->second, b_grad[met->first] += slopes[in_c] * factor;
      }
    }
    expect_holds(c, product);
    backward(c.values(), {.seed = upstream.values()});
    expect_holds(a.grad(), a_grad);
    expect_holds(b.grad(), b_grad);
  }
}

TEST_P(GraphBuilding, ABatchTakesMemoryForItselfAlone) {
  // Node 0 has an edge from every node.
  constexpr int64_t kNodes = 200000, kAllowed = 100000;
  const Tensor all = arange(kNodes, {DType::i64, device()}), nodes = indices({0, 5, 70000, 6});
  const CsrTensor x =
      CsrTensor::from_coo(cat({all * 0, all}), cat({all, all}), whole_values(2 * kNodes), {kNodes, kNodes});
  const Tensor features = ones({kNodes, 4}, device());
  EXPECT_LT(bytes_taken([&] { EXPECT_EQ(subgraph(x, nodes).nnz(), 7); }), kAllowed);
  const auto batch = [&] {
    const CsrTensor sampled = sample_neighbors(x, nodes, 10);
    const CompactColumns used = compact_columns(sampled.pattern(), nodes);
    EXPECT_TRUE(equal(index_select(sampled, 1, used.columns).pattern(), used.pattern));
    EXPECT_CLOSE(spmm(used.pattern, index_select(features, 0, used.columns), Aggregation::mean), ones({4, 4}));
  };
  EXPECT_LT(bytes_taken(batch), kAllowed);
}

TEST_P(GraphBuilding, PlansStayOnTheGraphsDevice) {
  if (device().is_cpu()) return;
  constexpr int64_t kNodes = 100000;
  const Tensor x = randn({kNodes, 256}, {DType::bf16, device()}).requires_grad(true);
  // Attention looks for well filled tiles only among long rows.
  for (const int64_t degree : {4, 20}) {
    const Tensor rows = drawn(degree * kNodes, kNodes, 1.5), columns = drawn(degree * kNodes, kNodes);
    const int64_t before = memory_stats().allocated;
    reset_peak_memory();
    const Pattern pattern = patterns::symmetrize(Pattern::from_coo(rows, columns, {kNodes, kNodes}));
    backward(sum(spmm(pattern, x)) + sum(attention(x, x, x, pattern)));
    EXPECT_LT(memory_stats().peak - before, 2 * pattern.nnz());
  }
}

}  // namespace
}  // namespace lacuna::test
