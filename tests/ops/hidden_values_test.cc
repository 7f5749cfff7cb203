// What a dense op hides has no effect on its result or its derivatives, whatever it holds.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(HiddenValues);

struct Hiding {
  std::string name;
  Tensor is_hidden;  ///< It broadcasts to the input.
  std::function<Tensor(const Tensor&)> op;
};

/// For inputs [rows, columns] with these options.
std::vector<Hiding> hidings(int64_t rows, int64_t columns, TensorOptions options, Generator& generator) {
  const Shape shape(rows, columns);
  const TensorOptions whole(DType::i64, options.device);
  const Tensor mask = rand(shape, generator, options.device) < 0.4, other = randn(shape, generator, options);
  const Tensor row_mask = eq(remainder(randperm(rows, generator, whole), 2), 0), rows_hidden = unsqueeze(row_mask, 1);
  const Tensor kept_rows = flatten(nonzero(~row_mask)), hidden_rows = flatten(nonzero(row_mask));
  const Tensor places = expand(unsqueeze(hidden_rows, 1), {hidden_rows.numel(), columns});
  const Tensor sent = other[{0, hidden_rows.numel()}], classes = randint(0, columns, {rows}, generator, whole);
  const Tensor chances = masked_fill(softmax(other), mask, 0);
  const Generator dropping(rows * columns);
  const auto dropped = [dropping](const Tensor& x) {
    Generator own = dropping;
    return dropout(x, 0.5, own);
  };
  std::vector<Hiding> all{
      {"where, first", mask, [=](const Tensor& x) { return where(~mask, x, other); }},
      {"where, second", mask, [=](const Tensor& x) { return where(mask, other, x); }},
      {"where, broadcast", mask, [=](const Tensor& x) { return where(stack({mask, mask}), 2, x); }},
      {"masked_fill", rows_hidden, [=](const Tensor& x) { return masked_fill(x, rows_hidden, 3); }},
      {"softmax", mask, [=](const Tensor& x) { return softmax(masked_fill(x, mask, -kInf)); }},
      {"softmax of columns", mask, [=](const Tensor& x) { return softmax(masked_fill(x, mask, -kInf), 0); }},
      {"layer_norm", rows_hidden, [=](const Tensor& x) { return layer_norm(masked_fill(x, rows_hidden, 0)); }},
      {"tril", triu(ones_like(mask), 1), [](const Tensor& x) { return tril(x); }},
      {"dropout", eq(dropped(ones_like(other)), 0), dropped},
      {"embedding", rows_hidden, [=](const Tensor& x) { return embedding(kept_rows, x); }},
      {"index_select_cat", rows_hidden, [=](const Tensor& x) { return index_select_cat({x}, {kept_rows}); }},
      {"scatter", rows_hidden, [=](const Tensor& x) { return scatter(x, 0, places, sent); }}};
  for (const Aggregation how : {Aggregation::sum, Aggregation::mean, Aggregation::max, Aggregation::min}) {
    all.push_back({printed("scatter_reduce ", static_cast<int>(how)), rows_hidden,
                   [=](const Tensor& x) { return scatter_reduce(x, 0, places, sent, how, {.include_self = false}); }});
  }
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    const auto name = [&](const auto&... parts) {
      return printed(parts..., ", reduction ", static_cast<int>(reduction));
    };
    for (const double smoothing : {0.0, 0.1, 1.0}) {
      const Tensor targets = masked_fill(classes, row_mask, -100);
      all.push_back({name("cross_entropy, smoothing ", smoothing), rows_hidden, [=](const Tensor& x) {
                       return to(cross_entropy(x, targets, {.reduction = reduction, .label_smoothing = smoothing}),
                                 x.dtype());
                     }});
    }
    for (const bool is_log : {false, true}) {
      all.push_back({name("kl_div, log_target ", is_log), mask, [=](const Tensor& x) {
                       return kl_div(x, is_log ? log(chances) : chances,
                                     {.reduction = reduction, .log_target = is_log});
                     }});
    }
  }
  return all;
}

/// The result, the gradient by the fused and by the composed rule, and a second derivative.
Tensors derivatives(const Hiding& hiding, const Tensor& input) {
  const Tensor x = clone(input).requires_grad(true), out = hiding.op(x);
  Generator generator(1);
  const Tensor seed = randn(out.shape(), generator, out.options()).requires_grad(true);
  const Tensor fused = grad(out, {x}, {.seed = detach(seed), .retain_graph = true})[0];
  const Tensor composed = grad(sum(out * seed), {x}, {.create_graph = true})[0];
  const Tensor weighed = sum(composed * randn(x.shape(), generator, x.options())) + sum(out);
  const Tensors second = grad(weighed, {x, seed});
  return {out, fused, composed, second[0], second[1]};
}

TEST_P(HiddenValues, ChangeNoResultAndNoDerivative) {
  Generator generator(27);
  for (const DType dtype : kFloats) {
    const TensorOptions options(dtype, device());
    const double huge = dtype == DType::f64 ? 1.7e308 : dtype == DType::f16 ? 65000 : 3.3e38;
    const Tensor poisons = constant({kNaN, kInf, -kInf, huge, -huge}, {5}, dtype);
    for (const int64_t columns : {3, 40}) {
      const auto rows = randint(2, 9, {}, generator).item<int64_t>();
      const Tensor x = randn({rows, columns}, generator, options);
      // Rows of one poison, and then rows that mix them.
      const Tensor by_row = remainder(arange(rows, {DType::i64, device()}) + static_cast<double>(rows), 5);
      const Tensor mixed = randint(0, 5, x.shape(), generator, {DType::i64, device()});
      for (const Hiding& hiding : hidings(rows, columns, options, generator)) {
        SCOPED_TRACE(printed(hiding.name, ", ", dtype, ' ', x.shape()));
        const Tensors clean = derivatives(hiding, x);
        EXPECT_TRUE(all(isfinite(clean[1])).item<bool>());
        for (const Tensor& choice : {unsqueeze(by_row, 1), mixed}) {
          const Tensor poison = squeeze(embedding(choice, unsqueeze(poisons, 1)), -1);
          const Tensors poisoned = derivatives(hiding, where(hiding.is_hidden, poison, x));
          for (std::size_t i = 0; i < clean.size(); ++i) EXPECT_TRUE(equal(poisoned[i], clean[i])) << "tensor " << i;
        }
      }
    }
  }
}

TEST_P(HiddenValues, AnIgnoredRowHasNoGradientWithOrWithoutSmoothing) {
  for (const double smoothing : {0.0, 0.1}) {
    for (const bool is_recorded : {false, true}) {
      const Tensor logits = learnable({0, 0, kNaN, kNaN}, {2, 2});
      const Tensor loss = cross_entropy(logits, indices({0, -100}), {.label_smoothing = smoothing});
      EXPECT_CLOSE(grad(loss, {logits}, {.create_graph = is_recorded})[0],
                   {smoothing / 2 - 0.5, 0.5 - smoothing / 2, 0, 0});
    }
  }
}

}  // namespace
}  // namespace lacuna::test
