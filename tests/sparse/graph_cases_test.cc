// What graph networks do with sparse tensors: sums, scaling, aggregation, products and subgraphs.

#include <algorithm>
#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

/// For [6, 6] and [P, 6, 6]. Row 2 is empty.
bool has_edge(const Index& i) { return i.end()[-2] != 2 && (std::accumulate(i.begin(), i.end(), i.back()) % 3 != 1); }

Pattern graph(const Index& shape = {6, 6}) {
  return Pattern::from_dense(tensor(Array(shape, [](const Index& i) { return has_edge(i) ? 1 : 0; }).values, shape));
}

/// The element of a sparse matrix that x [6, 6] gives the values of.
double entry(const Array& x, int64_t row, int64_t column) { return has_edge({row, column}) ? x({row, column}) : 0; }

double over(int64_t count, const std::function<double(int64_t)>& term) {
  return total(Array({count}, [&](const Index& i) { return term(i[0]); }).values);
}

/// The first input is [6, 6], and `op` is given it as a sparse tensor.
OpCase on_graph(const std::string& name, const Shape& other, Tensor (*op)(const CsrTensor& a, const Tensor& x),
                const Index& shape, double (*element)(const Array& a, const Array& x, const Index& i)) {
  std::vector<Input> inputs{{{6, 6}}};
  if (!other.empty()) inputs.push_back({other, 0.5, 2});
  return {name, inputs, [op](const Tensors& x) { return op(to_csr(x[0], graph()), x.back()); },
          [=](const Arrays& x) { return Array(shape, [&](const Index& i) { return element(x[0], x.back(), i); }); }};
}

/// Two matrices with different entries, times a batch that they broadcast over.
OpCase aggregated(const std::string& name, Aggregation how, double (*combine)(const std::vector<double>&)) {
  return {name,
          {{{2, 6, 6}}, {{3, 1, 6, 19}}},
          [how](const Tensors& x) {
            const CsrTensor a = to_csr(x[0], graph({2, 6, 6}));
            return how == Aggregation::min ? spmm(to_blocks(a, 4), x[1], how) : spmm(a, x[1], how);
          },
          [combine](const Arrays& x) {
            return Array({3, 2, 6, 19}, [&](const Index& i) {
              std::vector<double> products;
              for (int64_t j = 0; j < 6; ++j) {
                if (has_edge({i[1], i[2], j})) products.push_back(x[0]({i[1], i[2], j}) * x[1](with(i, 2, j)));
              }
              return products.empty() ? 0 : combine(products);
            });
          }};
}

constexpr std::array<int64_t, 4> kNodes{4, 2, 0, 4};
Tensor nodes(const CsrTensor& beside) { return tensor(Index(kNodes.begin(), kNodes.end()), beside.device()); }

std::vector<OpCase> cases() {
  return {
      aggregated("mean", Aggregation::mean, [](auto& all) { return total(all) / static_cast<double>(all.size()); }),
      aggregated("max", Aggregation::max, [](auto& all) { return std::ranges::max(all); }),
      aggregated("min", Aggregation::min, [](auto& all) { return std::ranges::min(all); }),
      on_graph(
          "sums", {}, [](auto& a, auto& /*x*/) { return stack({sum(a, 1), sum(to_blocks(a, 4), -2)}); }, {2, 6},
          [](auto& a, auto& /*x*/, auto& i) {
            return over(6, [&](int64_t j) { return i[0] == 0 ? entry(a, i[1], j) : entry(a, j, i[1]); });
          }),
      on_graph(
          "scaled_rows", {6, 1}, [](auto& a, auto& x) { return to_dense(x * a); }, {6, 6},
          [](auto& a, auto& x, auto& i) { return entry(a, i[0], i[1]) * x(i); }),
      on_graph(
          "divided_columns", {6}, [](auto& a, auto& x) { return to_dense(to_blocks(a, 4) / x); }, {6, 6},
          [](auto& a, auto& x, auto& i) { return entry(a, i[0], i[1]) / x(i); }),
      on_graph(
          "dense_times_sparse", {2, 3, 6}, [](auto& a, auto& x) { return matmul(x, a); }, {2, 3, 6},
          [](auto& a, auto& x, auto& i) {
            return over(6, [&](int64_t j) { return x(with(i, 2, j)) * entry(a, j, i[2]); });
          }),
      on_graph(
          "vector_times_blocks", {6}, [](auto& a, auto& x) { return matmul(x, to_blocks(a, 4)); }, {6},
          [](auto& a, auto& x, auto& i) { return over(6, [&](int64_t j) { return x({j}) * entry(a, j, i[0]); }); }),
      on_graph(
          "sparse_times_sparse", {6, 6}, [](auto& a, auto& x) { return to_dense(matmul(a, to_csr(x, graph()))); },
          {6, 6},
          [](auto& a, auto& x, auto& i) {
            return over(6, [&](int64_t j) { return entry(a, i[0], j) * entry(x, j, i[1]); });
          }),
      {"batches_of_sparse_products",
       {{{2, 1, 6, 6}}, {{3, 6, 6}}},
       [](const Tensors& x) { return to_dense(matmul(to_csr(x[0], graph()), to_csr(x[1], transpose(graph())))); },
       [](const Arrays& x) {
         return Array({2, 3, 6, 6}, [&](const Index& i) {
           return over(6, [&](int64_t j) {
             return has_edge({i[2], j}) && has_edge({i[3], j}) ? x[0]({i[0], 0, i[2], j}) * x[1]({i[1], j, i[3]}) : 0;
           });
         });
       }},
      {"bare_pattern",
       {{{2, 6, 3}}},
       [](const Tensors& x) { return spmm(graph(), x[0]) + spmm(graph(), x[0], Aggregation::mean); },
       [](const Arrays& x) {
         return Array({2, 6, 3}, [&](const Index& i) {
           const double degree = over(6, [&](int64_t j) { return has_edge({i[1], j}) ? 1 : 0; });
           return over(6, [&](int64_t j) { return has_edge({i[1], j}) ? x[0](with(i, 1, j)) * (1 + 1 / degree) : 0; });
         });
       }},
      on_graph(
          "columns", {}, [](auto& a, auto& /*x*/) { return to_dense(index_select(a, 1, nodes(a))); }, {6, 4},
          [](auto& a, auto& /*x*/, auto& i) { return entry(a, i[0], kNodes[i[1]]); }),
      on_graph(
          "subgraph", {}, [](auto& a, auto& /*x*/) { return to_dense(subgraph(a, nodes(a))); }, {4, 4},
          [](auto& a, auto& /*x*/, auto& i) { return entry(a, kNodes[i[0]], kNodes[i[1]]); }),
      on_graph(
          "all_neighbors", {}, [](auto& a, auto& /*x*/) { return to_dense(sample_neighbors(a, nodes(a), 4)); }, {4, 6},
          [](auto& a, auto& /*x*/, auto& i) { return entry(a, kNodes[i[0]], i[1]); }),
  };
}

const bool kRegistered = register_cases("GraphCases", cases);

LACUNA_DEVICE_SUITE(GraphOps);

TEST_P(GraphOps, NeighborsAreDrawnEvenly) {
  const CsrTensor a = to_csr(constant({1, 2, 0, 4, 5, 0, 0, 3, 0, 0}, {2, 5}));
  const Tensor seeds = pad(zeros({4000}, {DType::i64, device()}), {0, 1}, 1);
  Generator first(1), second(1);
  const CsrTensor drawn = sample_neighbors(a, seeds, 2, first);
  EXPECT_TRUE(equal(drawn.pattern(), sample_neighbors(a.pattern(), seeds, 2, second)));
  EXPECT_TRUE(equal(patterns::degrees(drawn.pattern()), 2 - seeds));
  EXPECT_CLOSE(sum(drawn, 0) / 2000, {1, 2, 0.0015, 4, 5}, 0.05);
}

TEST_P(GraphOps, TheFirstOfEqualProductsWinsAndSoDoesNaN) {
  const CsrTensor a = to_csr(constant({1, 0, 1, 1}, {1, 4}));
  const Tensor x = learnable({2, -kInf, 1, 9, 9, 9, 2, -kInf, kNaN, 1, -kInf, 5}, {4, 3}),
               out = spmm(a, x, Aggregation::max);
  EXPECT_CLOSE(out, {2, -kInf, kNaN});
  backward(out, {.seed = ones_like(out)});
  EXPECT_CLOSE(x.grad(), {1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0});
}

TEST_P(GraphOps, TakeEmptyGraphsAndRefuseBadArguments) {
  const CsrTensor blank = to_csr(zeros({3, 3}, device())), a = to_csr(ones({2, 3}, device()));
  for (const Aggregation how : {Aggregation::mean, Aggregation::max})
    EXPECT_CLOSE(spmm(blank, constant({kNaN, 1, 2}, {3, 1}), how), {0, 0, 0});
  EXPECT_EQ(matmul(a, blank).nnz(), 0);
  EXPECT_EQ(subgraph(blank, indices({})).shape(), Shape(0, 0));
  EXPECT_TRUE(equal(subgraph(patterns::causal(5), tensor({1, 3, 4})), patterns::causal(3)));
  EXPECT_EQ(sample_neighbors(a, indices({1}), 0).nnz(), 0);
  EXPECT_REFUSED(matmul(a, a), "[2, 3]", "cannot be multiplied");
  EXPECT_REFUSED(matmul(constant({1, 2, 3}), a), "[3]", "[2, 3]");
  EXPECT_REFUSED(a * constant({1, 2}), "[2]", "[2, 3]");
  EXPECT_REFUSED(index_select(a, 0, indices({2})), "index 2");
  EXPECT_REFUSED(subgraph(a, indices({0})), "square");
  EXPECT_REFUSED(index_select(graph({2, 6, 6}), 1, tensor({0})), "one matrix");
  EXPECT_REFUSED(spmm(a, constant({1, 2}, {2, 1}), Aggregation::max), "cannot be multiplied");
}

}  // namespace
}  // namespace lacuna::test
