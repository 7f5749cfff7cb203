// Nothing changes a gradient behind the tape's back.

#include <algorithm>
#include <tuple>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(Writes);
LACUNA_DEVICE_SUITE(Freezing);
LACUNA_DEVICE_SUITE(Assigning);
LACUNA_DEVICE_SUITE(Summing);

Tensor twice(const Tensor& x) {
  return record("twice", detach(x) * 2, {x}, {}, [](const RuleContext& c) { return Tensors{c.grad *= 2}; });
}

TEST_P(Writes, ARuleMayOverwriteOnlyAGradientThatIsItsOwn) {
  const Tensor x = learnable({1}), seed = constant({1});
  EXPECT_REFUSED(backward(twice(x) + x, {.seed = seed}), "twice", "in place that others share");
  EXPECT_REFUSED(backward(twice(x) + x), "in place that others share");
  EXPECT_REFUSED(grad(twice(x), {x}, {.seed = seed, .create_graph = true}), "in place that others share");
  EXPECT_CLOSE(seed, {1});
  EXPECT_THAT(gradcheck(twice, std::tuple(x)).message, testing::HasSubstr("in place that others share"));
  backward(twice(x) * 3);
  EXPECT_CLOSE(x.grad(), {6});
}

TEST_P(Writes, ARuleMayOverwriteOnlyASavedTensorThatIsItsOwn) {
  const Tensor x = learnable({3});
  const auto square = [&](const Tensor& saved) {
    return record("square", pow(detach(x), 2), {x}, {saved},
                  [](const RuleContext& c) { return Tensors{c.saved[0] *= 2 * c.grad}; });
  };
  EXPECT_REFUSED(backward(square(x)), "square", "in place that others share");
  EXPECT_CLOSE(x, {3});
  const Tensor y = square(clone(detach(x)));
  backward(y);
  EXPECT_CLOSE(x.grad(), {6});
}

TEST_P(Writes, AGradientThatWaitsMustNotChange) {
  const Tensor a = learnable({1}), b = learnable({1}), buffer = constant({0});
  const auto reusing = [&](const Tensor& gradient) { return copy_(buffer, gradient); };
  const auto through = [&](const Tensor& x) {
    return record("reuse", clone(detach(x)), {x}, {}, [&](const RuleContext& c) { return Tensors{reusing(c.grad)}; });
  };
  EXPECT_REFUSED(backward(through(a) * 2 + through(b) * 3), "while the walk still needed it");
  for (const Tensor& leaf : {a, b}) register_hook(leaf, reusing);
  EXPECT_REFUSED(backward(a * 2 + b * 3), "while the walk still needed it");
  EXPECT_FALSE(a.grad().defined() || b.grad().defined());
}

TEST_P(Writes, AHookCanChangeNeitherTheSeedNorWhatItsNodeSaved) {
  const Tensor x = learnable({3}), seed = constant({1}), factor = constant({2}), y = x + 1, z = x * factor;
  register_hook(y, [](const Tensor& gradient) { slice(gradient, 0, 0, 1) *= 2; });
  EXPECT_REFUSED(backward(y, {.seed = seed}), "a hook changed its gradient in place");
  EXPECT_CLOSE(seed, {1});
  register_hook(z, [&](const Tensor& /*gradient*/) { factor *= 2; });
  EXPECT_REFUSED(backward(z), "mul", "changed in place");
}

TEST_P(Writes, AnOldViewIsRefusedAsATarget) {
  const Tensor x = learnable({1, 1, 1}), buffer = zeros({3}, device()), head = slice(buffer, 0, 0, 2);
  buffer += x;
  EXPECT_REFUSED(head *= 5, "take the view again");
  EXPECT_REFUSED(fill_(head, 5), "take the view again");
  EXPECT_REFUSED(scaled_index_add_(head, indices({0}), constant({1})), "take the view again");
  EXPECT_CLOSE(buffer, {1, 1, 1});
}

TEST_P(Writes, AResultThatChangedThroughAConstantIsRefused) {
  const Tensor x = learnable({1, 2}), h = x * 2, raw = constant({1, 2});
  const Tensor head = [&] {
    const NoGrad no_grad;
    return slice(h, 0, 0, 1);
  }();
  head *= 5;
  EXPECT_REFUSED(sum(h), "through a constant that shares its memory");
  const Tensor y = record("same", raw, {x}, {}, [](const RuleContext& c) { return Tensors{c.grad}; });
  raw *= 5;
  EXPECT_REFUSED(backward(y, {.seed = ones_like(y)}), "through a constant that shares its memory");
}

TEST_P(Writes, AnOpOnADetachedAliasIsStillAView) {
  const Tensor h = learnable({1}) * 2;
  const Tensor y = record("same", detach(h), {h}, {}, [](const RuleContext& c) { return Tensors{c.grad}; });
  h *= 3;
  EXPECT_REFUSED(y + 1, "take the view again");
}

TEST_P(Writes, LeavesMayBeViewsOfOneBufferThatIsUpdated) {
  const Tensor flat = constant({1, 2}), w = slice(flat, 0, 0, 1).requires_grad(true);
  flat += 2;
  backward(w * w);
  EXPECT_CLOSE(w.grad(), {6});
}

TEST(Rules, CannotReadPastWhatTheyAreGiven) {
  const Tensor x = tensor(1.0).requires_grad(true);
  const auto walk = [&](const GradientRule& rule) { backward(record("mine", detach(x) * 2, {x}, {}, rule)); };
  EXPECT_REFUSED(walk([](const RuleContext& c) { return Tensors{c.saved[0]}; }), "mine", "element 0", "0 tensors");
  EXPECT_REFUSED(walk([](const RuleContext& c) { return Tensors{c.saved.back()}; }), "element 0");
  EXPECT_REFUSED(walk([](const RuleContext& c) { return Tensors{c.grads[1]}; }), "element 1", "1 tensors");
  EXPECT_REFUSED(walk([](const RuleContext& c) { return Tensors{c.needs(1) ? c.grad : Tensor()}; }), "input 1");
  walk([](const RuleContext& c) { return Tensors{c.grads[0] * 2}; });
  EXPECT_CLOSE(x.grad(), {2});
}

TEST_P(Freezing, KeepsTheGradientAndTheHooks) {
  const Tensor w = learnable({1});
  int calls = 0;
  register_hook(w, [&](const Tensor& /*gradient*/) { ++calls; });
  backward(w * 2);
  const Tensor recorded_before = w * 3;
  EXPECT_FALSE((w.requires_grad(false) * 2).requires_grad());
  EXPECT_CLOSE(w.grad(), {2});
  w.requires_grad(true);
  backward(recorded_before);
  EXPECT_CLOSE(w.grad(), {5});
  EXPECT_EQ(calls, 2);
  w.requires_grad(false).zero_grad();
  EXPECT_FALSE(w.requires_grad(true).grad().defined());
}

TEST_P(Freezing, AFrozenLeafGetsNothingAndRests) {
  const Tensor a = learnable({1}), b = learnable({1});
  const TensorMap parameters{{"a", a}, {"b", b}};
  nn::SGD optimizer(parameters, {.learning_rate = 0.1});
  const Tensor loss = a * b;
  backward(loss, {.retain_graph = true});
  b.requires_grad(false);
  backward(loss);
  EXPECT_CLOSE(cat({a.grad(), b.grad()}), {2, 1});
  EXPECT_CLOSE(nn::clip_grad_norm_(parameters, 10), {2});
  optimizer.step();
  EXPECT_CLOSE(cat({a, b}), {0.8, 1});
}

TEST_P(Freezing, SurvivesTyingAndConversion) {
  nn::Embedding table(1, 1);
  register_hook(table.weight, [](const Tensor& gradient) { return gradient * 10; });
  backward(table.weight * 2);
  table.weight.requires_grad(false);
  nn::Linear head(table.weight);
  head.to(DType::f64);
  head.to(device());
  EXPECT_FALSE(table.weight.requires_grad());
  backward(table.weight.requires_grad(true) * 3);
  EXPECT_CLOSE(head.weight.grad(), {50});
}

TEST(FrozenParameters, CanSwapTheirValues) {
  nn::LayerNorm norm(1);
  for (const auto& [name, parameter] : norm.parameters()) parameter.requires_grad(false);
  norm.load({{"bias", norm.weight}, {"weight", norm.bias}});
  EXPECT_CLOSE(cat({norm.weight, norm.bias}), {0, 1});
}

TEST(ConvertedParameters, RefuseAnOlderGraphThatDidNotSaveThem) {
  nn::LayerNorm norm(1);
  const Tensor loss = norm.bias + 1;
  norm.to(DType::f64);
  EXPECT_REFUSED(backward(loss), "Module::to");
  EXPECT_REFUSED(grad(loss, {norm.bias}), "Module::to");
}

TEST_P(Assigning, ToATemporaryCopiesTheValues) {
  const Tensor c = zeros({2, 3}, device()), w = learnable({1});
  select(c, 0, 1) = ones({3});
  slice(c, 1, 0, 1) = slice(c, 1, 2, 3) + 4;
  EXPECT_CLOSE(c, {4, 0, 0, 5, 1, 1});
  backward(w * 6);
  w.grad() = w.grad() / 3;
  EXPECT_CLOSE(w.grad(), {2});
  detach(w) = constant({7});
  EXPECT_CLOSE(w, {7});
}

TEST_P(Assigning, IsRefusedWhereItWouldBeLostOrWrong) {
  const Tensor c = constant({1, 2}), w = learnable({1, 2});
  EXPECT_REFUSED(w.grad() = c, "undefined temporary");
  EXPECT_REFUSED(index_select(c, 0, indices({0})) = constant({5}), "not a view");
  EXPECT_REFUSED(slice(w, 0, 0, 1) = constant({5}), "the target is a view");
  EXPECT_REFUSED(slice(c, 0, 0, 2) = w, "the target is a view");
  EXPECT_REFUSED(slice(c, 0, 0, 1) = c, "does not broadcast");
  backward(sum(w));
  EXPECT_REFUSED(w.grad() = Tensor(), "zero_grad()");
  EXPECT_CLOSE(cat({c, w}), {1, 2, 1, 2});
}

static_assert(std::is_nothrow_move_assignable_v<Tensor> && std::is_nothrow_move_constructible_v<Tensor>);
static_assert(std::copyable<Tensor> && std::permutable<Tensors::iterator>);

TEST(AssigningToAVariable, StillChangesOnlyTheHandle) {
  const Tensor one = tensor(1.0), two = tensor(2.0);
  Tensor a = one, b = two;
  std::swap(a, b);
  EXPECT_TRUE(a.is_same(two) && b.is_same(one));
  std::tie(a, b) = std::pair(one, two);
  EXPECT_TRUE(a.is_same(one) && b.is_same(two));
  Tensors list{two, one, two};
  list.insert(list.begin(), one);
  list.erase(list.begin() + 1);
  std::ranges::sort(list, std::greater(), [](const Tensor& x) { return x.item<double>(); });
  EXPECT_CLOSE(stack(list), {2, 1, 1});
  a = {};
  EXPECT_FALSE(a.defined());
  EXPECT_CLOSE(stack({one, two}), {1, 2});
}

TEST(Leaves, AreCompleteAfterTheirLastUseInTapeOrder) {
  Tensors leaves;
  std::vector<std::string> events;
  const auto watch = [&](const Tensor& x, const char* name) {
    register_hook(x, [&events, name](const Tensor& g) { events.push_back(printed(name, "=", g.item<int>())); });
    return x;
  };
  leaves.reserve(4);
  for (const char* name : {"w0", "w1", "w2", "w3"}) leaves.push_back(watch(tensor(1.0).requires_grad(true), name));
  const Tensor h = watch(leaves[2] * leaves[0], "h"), k = watch(h * leaves[3], "k"), loss = k * leaves[1] + leaves[0];
  grad(loss, leaves, {.retain_graph = true});
  EXPECT_THAT(std::exchange(events, {}), ElementsAre("w1=1", "k=1", "w3=1", "h=1", "w2=1", "w0=2"));
  backward(loss);
  EXPECT_THAT(events, ElementsAre("w1=1", "k=1", "w3=1", "h=1", "w2=1", "w0=2"));
}

TEST_P(Summing, SixteenBitGradientsAddUpInFloat32) {
  for (const auto& [dtype, ways] : {std::pair(DType::bf16, 512), std::pair(DType::f16, 2560)}) {
    const Tensor x = learnable({1}, {1}, dtype), h = x * 1;
    const Tensor loss = sum(to(cat(Tensors(ways, h)), DType::f32) * to(x, DType::f32));
    const Tensor slope = grad(loss, {h}, {.create_graph = true})[0];
    EXPECT_EQ(slope.dtype(), dtype);
    EXPECT_EQ(slope.item<int>(), ways);
    EXPECT_EQ(grad(slope, {x}, {.retain_graph = true})[0].item<int>(), ways);
    backward(loss);
    EXPECT_EQ(x.grad().dtype(), dtype);
    EXPECT_EQ(x.grad().item<int>(), 2 * ways);
  }
}

TEST_P(Summing, PartsMayOverflowOnTheWayOrBeAbsent) {
  const Tensor x = learnable({0}, {1}, DType::f16);
  const Tensor absent = record("none", detach(x), {x}, {}, [](const RuleContext& /*c*/) { return Tensors(1); });
  const Tensor down = x * -40000, up = x * 40000, up_again = x * 40000;
  Tape tape(absent + down + up + up_again);
  while (tape.step()) EXPECT_TRUE(!tape.grad(x).defined() || tape.grad(x).dtype() == DType::f16);
  EXPECT_EQ(tape.grad(x).item<int>(), 40000);
}

TEST(Advice, ForAParameterThatWasReplacedIsToUpdateItInPlace) {
  Tensor w = tensor(1.0).requires_grad(true);
  backward(w * w);
  w = w - 0.1 * w.grad();
  backward(w * w);
  EXPECT_REFUSED(w.grad(), "To update a parameter", "NoGrad", "w -= ");
  EXPECT_REFUSED(backward(w * w), "updates a parameter", "NoGrad");
  {
    const NoGrad no_grad;
    w = w - 0.1;
  }
  EXPECT_REFUSED(backward(w * w), "updated in place");
}

TEST_P(Writes, AnOptimizerStepThatFailsChangesNothing) {
  const TensorMap parameters{{"a", ones({1000}, device()).requires_grad(true)},
                             {"b", ones({1000}, device()).requires_grad(true)}};
  nn::AdamW optimizer(parameters, {.learning_rate = 0.5, .weight_decay = 0}), later(parameters);
  backward(sum(parameters.at("a") + parameters.at("b")));
  const int64_t limit = memory_limit(device()), before = memory_stats(device()).allocated;
  for (const int64_t room : {100, 5000, 9000, 13000}) {
    set_memory_limit(before + room, device());
    EXPECT_REFUSED(optimizer.step(), "memory limit");
    set_memory_limit(limit, device());
    EXPECT_EQ(memory_stats(device()).allocated, before);
    EXPECT_EQ(optimizer.state().size(), 1);
    EXPECT_NO_THROW(later.load(optimizer.state()));
  }
  optimizer.step();
  for (const auto& [name, parameter] : parameters) EXPECT_CLOSE(parameter, full_like(parameter, 0.5));
}

}  // namespace
}  // namespace lacuna::test
