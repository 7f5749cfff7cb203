// checkpoint(f) is f, or an Error.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(Checkpointing);

/// A copy of x that its rule needs, which makes a walk call the function again.
Tensor needing_a_rerun(const Tensor& x) { return log(exp(x)); }

TEST_P(Checkpointing, AnUnusedOutputLeavesItsParameterAlone) {
  const Tensor x = learnable({1}), a = learnable({2}), b = learnable({3});
  nn::AdamW optimizer({{"a", a}, {"b", b}}, {.learning_rate = 0.1, .weight_decay = 0.5});
  register_hook(b, [](const Tensor& /*gradient*/) { ADD_FAILURE() << "b has no gradient"; });
  const auto function = [&](const Tensors& in) { return Tensors{needing_a_rerun(in[0] * a), in[0] * b}; };
  backward(checkpoint(function, {x})[0]);
  EXPECT_CLOSE(a.grad(), {1});
  EXPECT_FALSE(b.grad().defined());
  optimizer.step();
  EXPECT_CLOSE(b, {3});
}

TEST_P(Checkpointing, TheFunctionMayDifferentiateALeafOfItsOwn) {
  const Tensor w = learnable({3});
  const auto function = [](const Tensors& in) {
    const Tensor p = learnable({2});
    return grad(in[0] * pow(p, 2), {p}, {.create_graph = true})[0];
  };
  const Tensor slope = checkpoint(function, {w});
  EXPECT_CLOSE(slope, {12});
  backward(slope);
  EXPECT_CLOSE(w.grad(), {4});
}

TEST_P(Checkpointing, ALeafThatItReturnsOrMakesOfAnArgumentGetsItsGradient) {
  const Tensor x = constant({3});
  const auto function = [](const Tensors& in) {
    const Tensor p = learnable({2});
    return Tensors{needing_a_rerun(in[0].requires_grad(true) * p), p};
  };
  const Tensors outs = checkpoint(function, {x});
  backward(outs[0]);
  EXPECT_CLOSE(x.grad(), {2});
  EXPECT_CLOSE(outs[1].grad(), {3});
}

TEST_P(Checkpointing, OutputsAreWhatTheFunctionReturned) {
  const Tensor x = learnable({1});
  const auto function = [](const Tensors& in) {
    const Tensor h = needing_a_rerun(in[0] * 2);
    return Tensors{h, h * 5, in[0], constant({7})};
  };
  const Tensors outs = checkpoint(function, {x});
  EXPECT_TRUE(outs[2].is_same(x));
  EXPECT_FALSE(outs[3].requires_grad());
  outs[0].retain_grad();
  backward(outs[0] + outs[1]);
  EXPECT_CLOSE(outs[0].grad(), {6});
  EXPECT_CLOSE(x.grad(), {12});
}

TEST_P(Checkpointing, HooksInsideItRunOnce) {
  const Tensor x = learnable({1}), w = learnable({2});
  std::vector<double> seen;
  const auto doubling = [&](const Tensor& gradient) {
    seen.push_back(gradient.item<double>());
    return gradient * 2;
  };
  const auto function = [&](const Tensors& in) {
    const Tensor h = in[0] * w;
    for (const Tensor& hooked : {h, in[0], w}) register_hook(hooked, doubling);
    return needing_a_rerun(h);
  };
  backward(checkpoint(function, {x}));
  EXPECT_THAT(seen,
              ElementsAre(testing::DoubleNear(1, 1e-5), testing::DoubleNear(4, 1e-5), testing::DoubleNear(2, 1e-5)));
  EXPECT_CLOSE(cat({x.grad(), w.grad()}), {8, 4});
}

TEST_P(Checkpointing, AStoredIntermediateIsOnTheTape) {
  const Tensor x = learnable({1});
  Tensor stored;
  const Tensor y = checkpoint([&](const Tensors& in) { return needing_a_rerun(stored = in[0] * 2) * 3; }, {x});
  const Tensor h = stored;
  EXPECT_CLOSE(stack(grad(y + h, {h, x})), {4, 8});

  const auto retaining = [&](const Tensors& in) {
    stored = in[0] * 2;
    stored.retain_grad();
    return needing_a_rerun(stored);
  };
  EXPECT_REFUSED(backward(checkpoint(retaining, {x})), "checkpoint", "return the tensor instead");
  const auto making = [&](const Tensors& in) { return needing_a_rerun(in[0] * (stored = learnable({2}))); };
  EXPECT_REFUSED(backward(checkpoint(making, {x})), "checkpoint", "return the tensor instead");
}

TEST_P(Checkpointing, RefusesTokensThatWereOverwritten) {
  const Tensor x = learnable({1, 1}), tokens = indices({1, 0});
  const Tensor y = checkpoint([&](const Tensors& in) { return masked_fill(in[0], eq(tokens, 0), 0); }, {x});
  copy_(tokens, indices({0, 1}));
  EXPECT_REFUSED(backward(sum(y)), "checkpoint", "changed in place", "recompute_test.cc");
}

TEST_P(Checkpointing, RefusesTokensThatWereReplaced) {
  const Tensor x = learnable({1, 1});
  Tensor tokens = indices({1, 0});
  const Tensor y = checkpoint([&](const Tensors& in) { return masked_fill(in[0], eq(tokens, 0), 0); }, {x});
  tokens = indices({0, 1});
  EXPECT_REFUSED(backward(sum(y)), "checkpoint", "did something else");
}

TEST_P(Checkpointing, ANumberThatChangesIsRightOrRefused) {
  const Tensor x = learnable({1}), w = learnable({0});
  double factor = 0;
  const auto twice_through = [&](const std::function<Tensor(const Tensors&)>& function) {
    Tensor h = x;
    for (const double next : {2.0, 3.0}) factor = next, h = checkpoint(function, {h});
    return h;
  };
  backward(twice_through([&](const Tensors& in) { return in[0] * factor; }));
  EXPECT_CLOSE(x.grad(), {6});
  EXPECT_REFUSED(backward(twice_through([&](const Tensors& in) { return sin(in[0] * factor); })), "did something else");
  // With w = 0 the outputs do not show it.
  EXPECT_REFUSED(backward(twice_through([&](const Tensors& in) { return in[0] + in[0] * factor * w; })),
                 "did something else");
}

TEST_P(Checkpointing, SeesAChangeAnywhereAndAtAnyScale) {
  Generator generator(1);
  for (const DType dtype : kFloats) {
    const TensorOptions options(dtype, device());
    const Tensor x = ones({8, 100, 70}, options).requires_grad(true);
    const Tensor first = randn(x.shape(), generator, options), other = randn(x.shape(), generator, options);
    const auto with_sample = [&](int64_t at, const Tensor& sample) {
      return cat({first[{0, at}], unsqueeze(sample, 0), first[{at + 1, 8}]});
    };
    const std::vector<std::pair<Tensor, Tensor>> changes{
        {first, cat({first[{0, 1}], other[{1, 8}]})},
        {first, with_sample(5, other[5])},
        {first, flip(first, 0)},
        {first * 1e-6, first * 3e-6},
        {with_sample(3, other[3] * 1e-4), with_sample(3, other[3] * 3e-4)},
        {first, with_sample(7, full_like(first[7], kNaN))}};
    for (std::size_t i = 0; i < changes.size(); ++i) {
      SCOPED_TRACE(printed(dtype, ", change ", i));
      Tensor batch = changes[i].first;
      const Tensor y = sum(checkpoint([&](const Tensors& in) { return sin(transpose(in[0] * batch, 1, 2)); }, {x}));
      EXPECT_CLOSE(grad(y, {x}, {.retain_graph = true})[0], grad(sum(sin(x * batch)), {x})[0]);
      batch = changes[i].second;
      EXPECT_REFUSED(backward(y), "did something else");
    }
  }
}

TEST_P(Checkpointing, SeesOneWholeNumberChange) {
  const Tensor x = ones({10001}, device()).requires_grad(true);
  double last = 9998;
  const auto function = [&](const Tensors& in) {
    return index_select(in[0], 0, pad(arange(10000, {DType::i64, device()}), {0, 1}, last));
  };
  const Tensor y = sum(checkpoint(function, {x}));
  last = 9999;
  EXPECT_REFUSED(backward(y), "did something else");
}

TEST_P(Checkpointing, TheOrderOfAtomicAdditionsIsNoChange) {
  Generator generator(2);
  const Tensor index = randint(0, 200, {20000}, generator, {DType::i64, device()});
  for (const DType dtype : kFloats) {
    const Tensor x = randn({20000, 32}, generator, {dtype, device()}).requires_grad(true);
    const auto function = [&](const Tensors& in) {
      return tanh(layer_norm(index_add(zeros({200, 32}, x.options()), 0, index, in[0])));
    };
    EXPECT_GT(amax(grad(sum(checkpoint(function, {x})), {x})[0]).item<double>(), 0);
  }
}

TEST(CheckpointingOnTheCpu, SeesOneElementThatWasWrittenByAddress) {
  const Tensor x = ones({100000}).requires_grad(true), shift = zeros({100000});
  const Tensor y = checkpoint([&](const Tensors& in) { return sin(in[0] + shift); }, {x});
  shift.data<float>()[77777] = 1e-3F;
  EXPECT_REFUSED(backward(sum(y)), "did something else");
}

TEST(CheckpointingOnTheCpu, TheSecondCallHasTheThreadsOfTheFirst) {
  const int usual = num_threads();
  const Tensor x = randn({40, 3, 50}).requires_grad(true);
  double factor = 2;
  const auto function = [&](const Tensors& in) {
    EXPECT_EQ(num_threads(), usual);
    return sin(transpose(in[0] * factor, 0, 2));
  };
  const Tensor y = sum(checkpoint(function, {x}));
  set_num_threads(usual + 1);
  EXPECT_CLOSE(grad(y, {x}, {.retain_graph = true})[0], 2 * cos(2 * x));
  EXPECT_EQ(num_threads(), usual + 1);
  factor = 2.001;
  EXPECT_REFUSED(backward(y), "did something else");
  set_num_threads(usual);
}

TEST_P(Checkpointing, TheSecondCallChangesNothing) {
  const Tensor x = learnable({1}), calls = constant({0}), other = learnable({1});
  const auto counting = [&](const Tensors& in) { return calls += 1, needing_a_rerun(in[0]); };
  EXPECT_REFUSED(backward(checkpoint(counting, {x})), "changed in place");
  EXPECT_CLOSE(calls, {1});

  const auto walking = [&](const Tensors& in) { return backward(other * 5), needing_a_rerun(in[0]); };
  EXPECT_REFUSED(backward(checkpoint(walking, {x})), "calls backward()");
  EXPECT_CLOSE(other.grad(), {5});

  const Tensor y = checkpoint([](const Tensors& in) { return manual_seed(5), needing_a_rerun(in[0]); }, {x});
  manual_seed(6);
  backward(y);
  EXPECT_EQ(default_generator().seed(), 6);
}

TEST_P(Checkpointing, TheSecondCallLeavesModesAndFrozenFlagsAlone) {
  const Tensor x = learnable({1}), w = learnable({2});
  nn::Dropout layer(0.5);
  const auto function = [&](const Tensors& in) {
    layer.eval();
    return needing_a_rerun(layer(in[0]) * w.requires_grad(false));
  };
  const Tensor y = checkpoint(function, {x});
  layer.train();
  w.requires_grad(true);
  backward(y);
  EXPECT_CLOSE(x.grad(), {2});
  EXPECT_TRUE(layer.is_training() && w.requires_grad());
}

TEST_P(Checkpointing, RefusesAModuleThatChangedItsMode) {
  nn::Dropout layer(0.5);
  const Tensor y = checkpoint([&](const Tensors& in) { return sin(layer(in[0])); }, {learnable({1, 2, 3})});
  layer.eval();
  EXPECT_REFUSED(backward(sum(y)), "did something else");
}

TEST_P(Checkpointing, NestedOnesKeepOnlyTheOutermostArguments) {
  const Tensor x = randn({1 << 14}, device()).requires_grad(true);
  const auto inner = [](const Tensors& in) { return sin(sin(in[0])); };
  const auto outer = [&](const Tensors& in) { return checkpoint(inner, {checkpoint(inner, {in[0] * 2})}); };
  const int64_t before = memory_stats(device()).allocated, bytes = 4 * x.numel();
  const Tensor loss = sum(checkpoint(outer, {x}));
  EXPECT_LT(memory_stats(device()).allocated - before, bytes);
  for (int pass = 0; pass < 2; ++pass) {
    EXPECT_CLOSE(grad(loss, {x}, {.retain_graph = true})[0], grad(sum(inner({inner({x * 2})})), {x})[0]);
    EXPECT_LT(memory_stats(device()).allocated - before, bytes);
  }
}

TEST_P(Checkpointing, IsOneEntryOfATape) {
  const Tensor x = learnable({3}), w = learnable({2});
  const auto function = [&](const Tensors& in) { return Tensors{needing_a_rerun(in[0] * w) + in[0], in[0] * 10}; };
  const int line = __LINE__ + 1;
  const Tensors outs = checkpoint(function, {x});
  Tape tape(outs[0] + outs[1], {{"x", x}, {"w", w}});
  ASSERT_EQ(tape.size(), 2);
  EXPECT_EQ(tape[0].location.line, line);
  EXPECT_THAT(printed(tape), testing::ContainsRegex("0 +checkpoint +x, w +.1., .1. "));
  EXPECT_THAT(to_html(tape), testing::HasSubstr("<h2>checkpoint</h2>"));
  tape.step();
  const TapeStep step = tape.step().value_or(TapeStep());
  EXPECT_CLOSE(cat(step.received), {1, 1});
  EXPECT_CLOSE(cat(step.passed), {13, 3});
  EXPECT_FALSE(tape.step());
}

TEST_P(Checkpointing, AUsersLayerCanKeepState) {
  int calls = 0, counted = 0, level = 0;
  const Tensor x = learnable({1, 2});
  const auto layer = [&](const std::vector<Tensor>& in) {
    ++calls, ++level;
    if (!is_recomputing()) ++counted;
    after_recomputing([&] { --level; });
    return needing_a_rerun(in[0]);
  };
  backward(sum(checkpoint(layer, {x})));
  EXPECT_THAT((std::array{calls, counted, level}), ElementsAre(2, 1, 1));
}

}  // namespace
}  // namespace lacuna::test
