// Ops that are a few lines on top of others.

#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

Array causal_scores(const Array& q, const Array& k, double scale, double fill) {
  return {{2, 5, 5}, [&](const Index& i) {
            const std::vector<double> query = q.line(i, -1), key = k.line(with(i, 1, i[2]), -1);
            return i[2] > i[1] ? fill : scale * std::inner_product(query.begin(), query.end(), key.begin(), 0.0);
          }};
}

template <class Structure>
Tensor by_masked_matmul(const Tensors& x, const Structure& pattern) {
  return to_dense(masked_matmul(x[0], transpose(x[1], 1, 2), pattern));
}

Array lower_triangle(const Array& x, double factor) {
  return {x.shape, [&](const Index& i) { return i[1] <= i[0] ? factor * x(i) : 0; }};
}

std::vector<OpCase> cases() {
  const std::vector<Input> pair{{{2, 5, 4}}, {{2, 5, 4}}}, square{{{5, 5}}};
  const auto products = [](const Arrays& x) { return causal_scores(x[0], x[1], 1, 0); };
  return {
      {"masked_matmul", pair, [](const Tensors& x) { return by_masked_matmul(x, patterns::causal(5)); }, products},
      {"masked_matmul_blocks", pair,
       [](const Tensors& x) { return by_masked_matmul(x, BlockPattern(patterns::causal(5), 2)); }, products},
      {"attention_weights", pair,
       [](const Tensors& x) { return to_dense(attention_weights(x[0], x[1], patterns::causal(5))); },
       [](const Arrays& x) {
         const Array scores = causal_scores(x[0], x[1], 0.5, -kInf);
         return Array(scores.shape, [&](const Index& i) { return softmax_of(scores.line(i, -1))[i[2]]; });
       }},
      {"fuse", square, [](const Tensors& x) { return fuse([&] { return tril(x[0] + x[0]) * 1.5; }); },
       [](const Arrays& x) { return lower_triangle(x[0], 3); }},
      {"coo_and_back", square,
       [](const Tensors& x) {
         const Coo coo = to_coo(to_csr(x[0], patterns::causal(5)));
         const auto twice = [](const Tensor& list) { return cat({list, list}); };
         return to_dense(CsrTensor::from_coo(twice(coo.rows), twice(coo.columns), twice(coo.values), {5, 5}));
       },
       [](const Arrays& x) { return lower_triangle(x[0], 2); }},
      {"between_formats", square,
       [](const Tensors& x) {
         const CsrTensor csr = to_csr(to_csr(x[0]), patterns::causal(5));
         const BlockSparseTensor blocks = to_blocks(csr, 2), target = blocks * 0;
         return to_dense(to(to_csr(to(copy_(target, blocks), DType::f64)), x[0].dtype()) + copy_(csr * 0, csr));
       },
       [](const Arrays& x) { return lower_triangle(x[0], 2); }},
      {"sparse_dropout",
       {{{2, 4}}},
       [](const Tensors& x) { return dropout(CsrTensor(patterns::full(2, 2), x[0]), 0.5).values(); },
       [](const Arrays& x) {
         const Array factors(dropout(ones({2, 4}, DType::f64), 0.5));
         return Array(x[0].shape, [&](const Index& i) { return factors(i) * x[0](i); });
       }},
      {"sparse_matmul",
       {{{5, 5}}, {{5}}},
       [](const Tensors& x) {
         const CsrTensor csr = to_csr(x[0], patterns::causal(5));
         return matmul(csr, x[1]) + matmul(to_blocks(csr, 2), x[1]);
       },
       [](const Arrays& x) {
         return Array({5}, [&](const Index& i) {
           const std::vector<double> row = lower_triangle(x[0], 2).line({i[0], 0}, 1);
           return std::inner_product(row.begin(), row.end(), x[1].values.begin(), 0.0);
         });
       }},
      {"softmax_down_columns",
       {{{3, 11, 2, 9}}},
       [](const Tensors& x) { return softmax(x[0], 1); },
       [](const Arrays& x) {
         return Array(x[0].shape, [&](const Index& i) { return softmax_of(x[0].line(i, 1))[i[1]]; });
       }},
      {"fill_",
       {{{3, 4}}},
       [](const Tensors& x) { return fill_(x[0] * 2, 3) * x[0]; },
       [](const Arrays& x) { return Array(x[0].shape, [&](const Index& i) { return 3 * x[0](i); }); }},
      {"split_with_sizes",
       {{{3, 6}}},
       [](const Tensors& x) { return split_with_sizes(x[0], {2, 0, 4}, 1)[2]; },
       [](const Arrays& x) { return Array({3, 4}, [&](const Index& i) { return x[0]({i[0], i[1] + 2}); }); }},
      {"checkpoint",
       {{{3, 4}}},
       [](const Tensors& x) { return checkpoint([](const Tensors& in) { return sin(in[0]) * in[0]; }, x); },
       [](const Arrays& x) { return Array(x[0].shape, [&](const Index& i) { return std::sin(x[0](i)) * x[0](i); }); }},
      {"quadtree_pyramid",
       {{{1, 2, 4, 2, 3}}},
       [](const Tensors& x) { return quadtree_pyramid(x[0], x[0], x[0], 2)[0].k; },
       [](const Arrays& x) {
         return Array({1, 1, 2, 2, 3}, [&](const Index& i) {
           return total(Array({2, 2}, [&](const Index& at) {
                          return x[0]({0, at[0], 2 * i[2] + at[1], i[3], i[4]}) / 4;
                        }).values);
         });
       }},
  };
}

const bool kRegistered = register_cases("Composed", cases);

}  // namespace
}  // namespace lacuna::test
