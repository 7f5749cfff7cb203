// Ops that combine elements: reductions, products, and the fused ops along rows.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

using Line = std::vector<double>;

double average(const Line& line) { return total(line) / static_cast<double>(line.size()); }
double dot(const Line& a, const Line& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
double spread(const Line& line) {
  return dot(line, line) / static_cast<double>(line.size()) - std::pow(average(line), 2);
}

double log_total_exp(const Line& values) {
  Line line = values;
  for (double& value : line) value = std::exp(value);
  return std::log(total(line));
}

Array along(const Array& x, int dim, double (*reduce)(const Line&)) {
  return {with(x.shape, dim, 1), [&](const Index& i) { return reduce(x.line(i, dim)); }};
}

OpCase reduced(const std::string& name, const Shape& shape, const Dims& dims,
               Tensor (*op)(const TensorArg&, const Dims&, ReduceOptions), double (*reduce)(const Line&)) {
  return {name,
          {{shape}},
          [=](const Tensors& x) { return op(x[0], dims, {.keepdim = true}); },
          [=](const Arrays& x) {
            Array result = x[0];
            for (const int64_t dim : dims) result = along(result, static_cast<int>(dim), reduce);
            return result;
          }};
}

std::vector<OpCase> reductions() {
  return {
      reduced("sum_long_rows", {3, 9001}, 1, sum, total),
      reduced("sum_short_rows", {301, 3}, -1, sum, total),
      reduced("sum_columns", {700, 24}, 0, sum, total),
      reduced("sum_middle", {3, 130, 37}, 1, sum, total),
      reduced("sum_apart", {3, 4, 5, 2}, {0, 2}, sum, total),
      reduced("sum_of_nothing", {3, 0}, 1, sum, total),
      reduced("mean", {3, 4, 5}, {1, 2}, mean, average),
      reduced("logsumexp", {3, 4, 5}, {0, 2}, logsumexp, log_total_exp),
      reduced("amax", {3, 19, 8}, {0, 1}, amax, [](const Line& line) { return std::ranges::max(line); }),
      reduced("amin", {3, 19}, 1, amin, [](const Line& line) { return std::ranges::min(line); }),
      {"sum_all",
       {{{5, 7}}},
       [](const Tensors& x) { return sum(x[0]); },
       [](const Arrays& x) { return Array({}, Line{total(x[0].values)}); }},
      {"mean_of_a_scalar", {{{}}}, [](const Tensors& x) { return mean(x[0]); }, [](const Arrays& x) { return x[0]; }},
      {"var",
       {{{4, 10}}},
       [](const Tensors& x) { return var(x[0], 1); },
       [](const Arrays& x) {
         return Array({4}, along(x[0], 1, [](const Line& line) { return spread(line) * 10 / 9; }).values);
       }},
  };
}

Array product_of(const Array& a, const Array& b) {
  const auto batch_of = [](const Array& x) { return Array(with(with(x.shape, -1, 1), -2, 1), Line()); };
  const Index shape = with(with(common_shape({batch_of(a), batch_of(b)}), -2, a.size(-2)), -1, b.size(-1));
  return {shape, [&](const Index& i) { return dot(a.line(i, -1), b.line(i, -2)); }};
}

OpCase multiplied(const std::string& name, const Shape& a, const Shape& b) {
  return {name,
          {{a}, {b}},
          [](const Tensors& x) { return matmul(x[0], x[1]); },
          [](const Arrays& x) { return product_of(x[0], x[1]); }};
}

OpCase affine(const std::string& name, const Shape& input, int64_t outputs) {
  return {name,
          {{input}, {{outputs, input[-1]}}, {{outputs}}},
          [](const Tensors& x) { return linear(x[0], x[1], x[2]); },
          [=](const Arrays& x) {
            return Array(with(x[0].shape, -1, outputs),
                         [&](const Index& i) { return dot(x[0].line(i, -1), x[1].line({i.back(), 0}, 1)) + x[2](i); });
          }};
}

std::vector<OpCase> products() {
  return {
      multiplied("matmul_tall", {130, 70}, {70, 65}),
      multiplied("matmul_wide", {33, 90}, {90, 210}),
      multiplied("matmul_batch_by_matrix", {2, 3, 4, 5}, {5, 6}),
      multiplied("matmul_matrix_by_batch", {4, 5}, {3, 5, 6}),
      multiplied("matmul_broadcast", {2, 1, 4, 5}, {3, 5, 1}),
      multiplied("matmul_outer", {4, 1}, {1, 3}),
      multiplied("matmul_no_depth", {4, 0}, {0, 3}),
      multiplied("matmul_no_batch", {0, 4, 2}, {1, 2, 3}),
      {"matmul_vectors",
       {{{4}}, {{4, 5}}, {{5}}},
       [](const Tensors& x) { return matmul(matmul(x[0], x[1]), x[2]); },
       [](const Arrays& x) {
         return Array({}, Line{dot(product_of(Array({1, 4}, x[0].values), x[1]).values, x[2].values)});
       }},
      affine("linear", {2, 9, 16}, 24),
      affine("linear_of_few_rows", {3, 83}, 70),
      affine("linear_of_many_outputs", {1, 3}, 1100),
      multiplied("matmul_of_few_rows", {2, 3, 21}, {2, 21, 83}),
      affine("linear_of_a_vector", {7}, 3),
      affine("linear_of_nothing", {0, 7}, 3),
  };
}

/// An op along a dimension, whose reference turns one whole line into another.
OpCase by_lines(const std::string& name, const Input& input, int dim, Tensor (*op)(const TensorArg&, int),
                Line (*formula)(Line)) {
  return {name,
          {input},
          [=](const Tensors& x) { return op(x[0], dim); },
          [=](const Arrays& x) {
            std::map<Index, Line> lines;
            return Array(x[0].shape, [&](const Index& i) {
              Line& line = lines[with(i, dim, 0)];
              if (line.empty()) line = formula(x[0].line(i, dim));
              return line[i[dim]];
            });
          }};
}

Line log_softmax_of(Line line) {
  const double shift = log_total_exp(line);
  for (double& value : line) value -= shift;
  return line;
}

OpCase normalised(const std::string& name, const Shape& shape, bool centred, bool with_parameters) {
  constexpr double kEps = 1e-3;
  std::vector<Input> inputs{{shape, -1, 3}};
  if (with_parameters) inputs.insert(inputs.end(), 2, {{shape[-1]}});
  return {name, inputs,
          [=](const Tensors& x) {
            return (centred ? layer_norm : rms_norm)(
                x[0], with_parameters ? NormOptions{x[1], x[2], kEps} : NormOptions{.eps = kEps});
          },
          [=](const Arrays& x) {
            const Array means = along(x[0], -1, average), variances = along(x[0], -1, spread);
            return Array(x[0].shape, [&](const Index& i) {
              const double y = centred ? (x[0](i) - means(i)) / std::sqrt(variances(i) + kEps)
                                       : x[0](i) / std::sqrt(variances(i) + means(i) * means(i) + kEps);
              return with_parameters ? y * x[1](i) + x[2](i) : y;
            });
          }};
}

OpCase classified(const std::string& name, int64_t classes, Reduction reduction) {
  const Index targets{2, -1, 0, classes - 1, -1, 1};
  return {name,
          {{{2, 3, classes}}},
          [=](const Tensors& x) {
            return to(cross_entropy(x[0], tensor(targets, {2, 3}, x[0].device()),
                                    {.ignore_index = -1, .reduction = reduction}),
                      x[0].dtype());
          },
          [=](const Arrays& x) {
            const Array losses({2, 3}, [&](const Index& i) {
              const int64_t target = targets[i[0] * 3 + i[1]];
              return target < 0 ? 0 : -log_softmax_of(x[0].line({i[0], i[1], 0}, 2))[target];
            });
            return reduction == Reduction::none
                       ? losses
                       : Array({}, Line{total(losses.values) / (reduction == Reduction::mean ? 4 : 1)});
          }};
}

OpCase dropped(const std::string& name, const Shape& shape) {
  return {name,
          {{shape}},
          [](const Tensors& x) { return dropout(x[0], 0.3); },
          [=](const Arrays& x) {
            const Array kept(dropout(ones(shape), 0.3));
            return Array(x[0].shape, [&](const Index& i) { return kept(i) == 0 ? 0 : x[0](i) / 0.7; });
          }};
}

std::vector<OpCase> rows() {
  return {
      by_lines("softmax", {{5, 37}}, 1, softmax, softmax_of),
      by_lines("softmax_of_one", {{5, 1}}, 1, softmax, softmax_of),
      by_lines("softmax_columns", {{16, 3, 2}}, 0, softmax, softmax_of),
      by_lines("softmax_long", {{2, 5000}, -12, 12}, 1, softmax, softmax_of),
      by_lines("softmax_empty", {{3, 0}}, 1, softmax, softmax_of),
      by_lines("log_softmax", {{4, 24, 3}}, 1, log_softmax, log_softmax_of),
      normalised("layer_norm", {3, 50, 24}, true, true),
      normalised("layer_norm_odd", {5, 19}, true, false),
      normalised("layer_norm_wide", {3, 2104}, true, true),
      normalised("layer_norm_empty", {0, 8}, true, true),
      normalised("rms_norm", {7, 33}, false, true),
      classified("cross_entropy", 65, Reduction::mean),
      classified("cross_entropy_sum", 3000, Reduction::sum),
      classified("cross_entropy_each", 3, Reduction::none),
      dropped("dropout", {3, 5, 24}),
      dropped("dropout_odd", {7, 19}),
  };
}

const bool kRegistered =
    register_cases("Reductions", reductions) && register_cases("Products", products) && register_cases("Rows", rows);

}  // namespace
}  // namespace lacuna::test
