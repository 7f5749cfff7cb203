// Gradients that are mostly zeros: those of sparse lookups, and those of slices.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(SparseGradients);
LACUNA_DEVICE_SUITE(SliceGradients);
LACUNA_DEVICE_SUITE(CustomRules);

constexpr int64_t kRows = 12, kWidth = 37;

Tensor new_table(TensorOptions options, int64_t rows = kRows) {
  Generator generator(5);
  return to(randn({rows, kWidth}, generator), options).requires_grad(true);
}

/// Two lookups with repeats. Each row that they read gets a gradient that is not zero.
Tensor loss_of(const Tensor& table, const Tensor& index, bool sparse = true) {
  return sum(sin(embedding(index, table, {sparse}))) +
         3 * sum(embedding(to(flatten(index)[{0, 2}], DType::i32), table, {sparse}));
}

int64_t bytes_requested(Device device, const std::function<void()>& work) {
  const int64_t before = memory_stats(device).requested;
  work();
  return memory_stats(device).requested - before;
}

TEST_P(SparseGradients, AreTheDenseOnesToAnyOp) {
  for (const DType dtype : kFloats) {
    const Tensor table = new_table({dtype, device()}), index = reshape(indices({7, 2, 7, 11, 0, 2}), {2, 3});
    const Tensor expected = grad(loss_of(table, index, false), {table})[0];
    EXPECT_CLOSE(grad(loss_of(table, index), {table})[0], expected);
    EXPECT_CLOSE(grad(checkpoint([&](const Tensors& x) { return loss_of(x[0], index); }, {table}), {table})[0],
                 expected);
    EXPECT_CLOSE(grad(fuse([&] { return loss_of(table, index); }), {table})[0], expected);
    EXPECT_CLOSE(grad(loss_of(table, index) + sum(table[3]) + sum(table) - sum(table[3]), {table})[0], expected + 1);
    EXPECT_CLOSE(grad(loss_of(transpose(transpose(table, 0, 1), 0, 1) * 1, index), {table})[0], expected);
    backward(loss_of(table, index));
    fill_(index, 1);  // The gradient has its own copy.
    const auto [rows, values] = nonzero_rows(table.grad());
    EXPECT_THAT(rows.to_vector<int64_t>(), ElementsAre(0, 2, 7, 11));
    EXPECT_CLOSE(values, index_select(expected, 0, rows));
    EXPECT_CLOSE(fuse([&] { return table.grad() * 2; }), expected * 2);
    EXPECT_CLOSE(nonzero_rows(table.grad()).values, nonzero_rows(expected).values);
  }
  EXPECT_REFUSED(nonzero_rows(ones({3})), "must be a matrix");
}

TEST_P(SparseGradients, PassGradcheck) {
  const Tensor table = new_table({DType::f64, device()}, 4);
  const auto function = [](const Tensors& x) { return loss_of(x[0], indices({3, 1, 3})); };
  EXPECT_TRUE(gradcheck(function, {table}, {.second_order = true}));
}

TEST_P(SparseGradients, AddUpOverWalksAndLeaveAHeldOneAsItWas) {
  for (const int second : {0, 1, 2, 3}) {
    const Tensor table = new_table(device()), other = new_table(device());
    backward(loss_of(table, indices({1, 4}), second != 3));
    const Tensor held = table.grad(), expected = grad(loss_of(other, indices({1, 4}), false), {other})[0];
    if (second == 1) {
      EXPECT_CLOSE(held, expected);
    }
    backward(loss_of(table, indices({4, 9}), second != 2));
    backward(loss_of(table, indices({})));
    backward(loss_of(other, indices({1, 4}), false) + loss_of(other, indices({4, 9}), false));
    for (const Tensor& each : {table, other}) nn::clip_grad_norm_({each}, 1);
    EXPECT_CLOSE(table.grad(), other.grad());
    EXPECT_CLOSE(held, expected);
  }
}

TEST_P(SparseGradients, OfTwoTablesShareNoMemory) {
  const Tensor a = new_table(device()), b = new_table(device());
  backward(sum(embedding(indices({2}), a + b, {.sparse = true})));
  EXPECT_CLOSE(nn::clip_grad_norm_({a}, 0), {std::sqrt(kWidth)});
  EXPECT_CLOSE(nn::clip_grad_norm_({a, b}, 100), {std::sqrt(kWidth)});
  EXPECT_CLOSE(nn::clip_grad_norm_(Tensors{a}, 100), {0});
}

std::unique_ptr<nn::Optimizer> optimizer_for(const Tensor& table, int kind) {
  if (kind == 0) return std::make_unique<nn::AdamW>(Tensors{table}, nn::AdamWOptions{.learning_rate = 0.1});
  return std::make_unique<nn::SGD>(Tensors{table}, nn::SGDOptions{0.1, kind == 1 ? 0.9 : 0, 0.1});
}

TEST_P(SparseGradients, MoveTheirRowsAsDenseOnesDoAndLeaveTheRest) {
  for (const DType dtype : kFloats) {
    for (const int kind : {0, 1, 2}) {
      const Tensor table = new_table({dtype, device()}), dense = new_table({dtype, device()});
      const Tensor start = clone(detach(table)), moved = indices({3, 8}), others = indices({0, 1, 2, 4, 9, 11});
      const auto optimizer = optimizer_for(table, kind), dense_optimizer = optimizer_for(dense, kind);
      for (int step = 0; step < 3; ++step) {
        table.zero_grad();
        backward(loss_of(table, indices({8, 3, 8})));
        dense.set_grad(clone(grad(loss_of(table, indices({8, 3, 8})), {table})[0]));
        optimizer->step(), dense_optimizer->step();
      }
      EXPECT_CLOSE(index_select(table, 0, moved), index_select(dense, 0, moved));
      EXPECT_TRUE(equal(index_select(table, 0, others), index_select(start, 0, others)));

      // Their moments do not carry them on.
      const Tensor before = clone(detach(table));
      table.zero_grad();
      backward(loss_of(table, indices({5})));
      optimizer->step();
      EXPECT_THAT(nonzero_rows(table - before).indices.to_vector<int64_t>(), ElementsAre(5));
    }
  }
}

TEST_P(SparseGradients, GiveTheSameStepsWhoeverLooksAtThem) {
  set_deterministic(true);
  const auto train = [](int way) {
    const Tensor table = new_table(device());
    nn::AdamW optimizer({table});
    if (way == 1) register_hook(table, [](const Tensor& gradient) { EXPECT_TRUE(any(gradient).item<bool>()); });
    for (int64_t step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      for (int64_t walk = 0; walk < 2; ++walk) {
        std::optional<DetectAnomaly> checks;
        if (way == 2) checks.emplace();
        backward(loss_of(table, indices({step, 6 + walk})));
        if (way == 3) printed(table.grad());
        if (way == 4) table.set_grad(table.grad());
      }
      optimizer.step();
    }
    return table;
  };
  for (const int way : {1, 2, 3, 4}) EXPECT_TRUE(equal(train(way), train(0))) << way;
}

TEST_P(SparseGradients, KeepWhatIsWrittenToThem) {
  const Tensor table = zeros({4, 1}, device()).requires_grad(true);
  nn::SGD optimizer({table}, {.learning_rate = 1});
  backward(sum(embedding(indices({1}), table, {.sparse = true})));
  table.grad() *= 3;
  fill_(table.grad()[3], 4);
  EXPECT_CLOSE(nn::clip_grad_norm_({table}, 10), {5});
  optimizer.step();
  EXPECT_CLOSE(table, {0, -3, 0, -4});
}

TEST_P(SparseGradients, ReachACustomOptimizerWhole) {
  const Tensor table = zeros({3, 1}, device()).requires_grad(true);
  nn::CustomOptimizer optimizer({{"table", table}}, [](const nn::ParameterUpdate& u) { u.parameter -= u.grad + 1; });
  backward(sum(embedding(indices({1, 1}), table, {.sparse = true})));
  optimizer.step();
  EXPECT_CLOSE(table, {-1, -3, -1});
}

TEST_P(SparseGradients, TakeMemoryThatFollowsTheLookups) {
  nn::Embedding words(20'000, 16, {.sparse = true});
  words.to(device());
  nn::AdamW optimizer(words.parameters());
  const auto step = [&] {
    optimizer.zero_grad();
    for (int walk = 0; walk < 2; ++walk)
      backward(loss_of(words.weight, indices({5, 19'999})) + sum(words(indices({7}))));
    nn::clip_grad_norm_(words.parameters(), 0.1);
    optimizer.step();
    EXPECT_EQ(nonzero_rows(words.weight.grad()).indices.numel(), 3);
  };
  step();
  EXPECT_LT(bytes_requested(device(), step), words.weight.numel());
}

TEST_P(SparseGradients, GoOnFromACheckpointBitForBit) {
  set_deterministic(true);
  nn::Embedding first(kRows, kWidth, {.sparse = true}), second(kRows, kWidth, {.sparse = true});
  first.to(device()), second.to(device());
  nn::AdamW optimizer(first.parameters()), later(second.parameters());
  const auto step = [](const nn::Embedding& words, nn::Optimizer& own, int64_t row) {
    own.zero_grad();
    backward(sum(sin(words(indices({row, 4})))));
    own.step();
  };
  step(first, optimizer, 1);
  const auto path = fresh_folder() / "run.safetensors";
  save_checkpoint(path, first, optimizer, {});
  load_checkpoint(path, second, later);
  step(first, optimizer, 2), step(second, later, 2);
  EXPECT_TRUE(equal(first.weight, second.weight));
}

TEST_P(SparseGradients, FollowEachReplayOfACapturedStep) {
  for (const int way : {0, 1, 2}) {
    const Tensor table = new_table(device()), plain = new_table(device());
    nn::AdamW optimizer({table}), plain_optimizer({plain});
    const auto work = [way](const Tensor& weight, nn::Optimizer& own, const Tensor& index) {
      own.zero_grad();
      backward(loss_of(weight, index)), backward(loss_of(weight, index + 1));
      const Tensor seen = way == 2 ? sum(weight.grad()) : Tensor();
      if (way > 0) nn::clip_grad_norm_({weight}, 1), own.step();
      return seen;
    };
    CapturedStep step(device(), [&](const Tensor& index) { return work(table, optimizer, index); });
    for (int64_t i = 0; i < 11; ++i) {
      SCOPED_TRACE(printed("way ", way, ", step ", i));
      const Tensor index = indices({i, 3, i / 2});
      step(index), work(plain, plain_optimizer, index);
      if (way == 0) optimizer.step(), plain_optimizer.step();
      if (i % 3 != 0) {
        EXPECT_CLOSE(table.grad(), plain.grad());
      }
      EXPECT_CLOSE(table, plain);
    }
  }
}

TEST_P(SparseGradients, FromOutsideAGraphAreRefusedInIt) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has no graphs";
  const Tensor table = new_table(device());
  backward(loss_of(table, indices({1})));
  CapturedStep step(device(), [&] { return sum(table.grad()); });
  step();
  EXPECT_REFUSED(step(), "sparse gradient from outside");
}

Tensor sum_over_steps(const Tensor& x, bool fused) {
  Tensor total = zeros({}, {DType::f32, x.device()});
  for (int64_t t = 0; t < x.size(0); ++t) {
    const auto term = [&] { return to(sum(x[t] * (t % 3)), DType::f32); };
    total = total + (fused ? fuse(term) : term());
  }
  return total;
}

TEST_P(SliceGradients, TakeMemoryThatFollowsTheLength) {
  constexpr int64_t kLength = 128;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const bool fused : {false, true}) {
      const Tensor x = ones({kLength, 512}, {dtype, device()}).requires_grad(true), loss = sum_over_steps(x, fused);
      EXPECT_LT(bytes_requested(device(), [&] { backward(loss); }), 64 * x.numel());
      EXPECT_CLOSE(x.grad(), expand(to(unsqueeze(remainder(arange(kLength), 3), 1), x.options()), x.shape()));
    }
  }
}

TEST_P(SliceGradients, AreSummedInFloat32) {
  const Tensor x = ones({2}, {DType::bf16, device()}).requires_grad(true);
  Tensors terms(600);
  for (Tensor& term : terms) term = x[1];
  backward(sum(stack(terms)));
  EXPECT_THAT(x.grad().to_vector<double>(), ElementsAre(0, 600));
}

TEST_P(SliceGradients, LeaveASeedAndWhatATapeHasShownAsTheyWere) {
  const Tensor x = learnable({1, 2, 3}), seed = constant({10, 20, 30});
  backward(x[{0, 3, 2}][1] + x, {.seed = seed});
  EXPECT_CLOSE(x.grad(), {10, 20, 90});
  Tape tape(x[{1, 3}]);
  tape.rewind(seed[{0, 2}]);
  const Tensor passed = tape.step().value_or(TapeStep{}).passed.at(0);
  EXPECT_CLOSE(seed, {10, 20, 30});
  fill_(seed, 0);
  EXPECT_CLOSE(passed, {0, 10, 20});
}

TEST_P(SliceGradients, AndTransposedOnesAreSummedInPlace) {
  const Tensor x = ones({64, 32}, device()).requires_grad(true), two = full({32, 64}, 2, device());
  const Tensor loss = sum(transpose(x, 0, 1) * two) + sum(transpose(x, 0, 1) * two);
  // The two parts, and the contiguous copy that is stored.
  EXPECT_LT(bytes_requested(device(), [&] { backward(loss); }), 14 * x.numel());
  EXPECT_CLOSE(x.grad(), full_like(x, 4));
}

TEST_P(CustomRules, AreFusedOnALargeParameter) {
  const Tensor w = ones({1 << (device().is_cpu() ? 16 : 21)}, device()).requires_grad(true);
  const auto rule = [](const nn::ParameterUpdate& u) {
    const Tensor change = sign(u.grad * 2 + 1) * 3 + u.parameter * 2;
    u.parameter -= change;
  };
  nn::CustomOptimizer optimizer({{"w", w}}, rule);
  w.set_grad(ones_like(w));
  EXPECT_LT(bytes_requested(device(), [&] { optimizer.step(); }), 12 * w.numel());
  EXPECT_TRUE(equal(w, full_like(w, -4)));
}

}  // namespace
}  // namespace lacuna::test
