#include <lacuna/inspect/matchers.h>

#include "lacuna/engine/detail/node.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using Function = std::function<Tensor(const Tensor&)>;

LACUNA_DEVICE_SUITE(Culprits);

std::string at(int line) { return printed(" at ", __FILE__, ":", line); }

/// No line calls an op twice, so a name and a line tell its ops apart.
Tensor transformer_layer(const Tensor& x, const nn::ModuleList<nn::Linear>& layers, std::size_t first) {
  const Tensor h = layer_norm(x);
  const Tensor q = layers[first](h);
  const Tensor k = layers[first + 1](h);
  const Tensor v = layers[first + 2](h);
  const Tensor mixed = attention(q, k, v, patterns::causal(x.size(1)));
  const Tensor attended = x + layers[first + 3](mixed);
  const Tensor normal = rms_norm(attended);
  const Tensor gate = gelu(layers[first + 4](normal));
  return attended + layers[first + 5](gate * normal);
}

/// Makes the last gradient that the rule of the nth op behind `out` returns 1% too large, and says which op that is.
std::string spoil_a_rule(const Tensor& out, std::size_t nth) {
  detail::Node& node = *nodes_behind(*detail::impl(out).slot).at(nth);
  node.rule = [right = node.rule](const RuleContext& c) {
    Tensors gradients = right(RuleContext(c));  // Given a copy, it cannot add in the gradients of other ops.
    const auto last = std::find_if(gradients.rbegin(), gradients.rend(), std::mem_fn(&Tensor::defined));
    if (last != gradients.rend()) *last = *last * 1.01;
    return gradients;
  };
  return printed(node.name, " at ", node.location);
}

TEST_P(Culprits, AWrongRuleInAnyOpOfATransformerIsNamed) {
  nn::ModuleList<nn::Linear> layers;
  // The keys get no bias, since its gradient is zero and stays so when it is spoilt.
  for (int i = 0; i < 12; ++i) layers.emplace_back(16, 16, nn::LinearOptions{.bias = i % 6 != 1});
  layers.to(device());
  const Tensor x = randn({2, 6, 16}, device()).requires_grad(true);
  const auto model = [&](const Tensors& in) {
    return transformer_layer(transformer_layer(in[0], layers, 0), layers, 6);
  };
  EXPECT_THAT(model, HasCorrectGradients({x}, layers, {.fast = true}));
  const std::size_t ops = Tape(model({x})).size();
  ASSERT_GE(ops, 20);
  for (std::size_t wrong = 0; wrong < ops; ++wrong) {
    std::string guilty;
    const auto spoilt = [&](const Tensors& in) {
      Tensor out = model(in);
      if (out.requires_grad()) guilty = spoil_a_rule(out, wrong);
      return out;
    };
    const CheckResult result = gradcheck(spoilt, {x}, layers);
    EXPECT_FALSE(result);
    EXPECT_THAT(result.message, EndsWith("\nthe gradient rule of " + guilty + " is wrong"));
  }
}

TEST_P(Culprits, AWrongRuleIsNamedInsideCheckpointAndFuseAndInFloat32) {
  const int line = __LINE__ + 2;
  const auto cube = [](const Tensor& x) {
    return record("cube", pow(detach(x), 3), {x}, {x},
                  [](const RuleContext& c) { return Tensors{c.grad * c.saved[0]}; }, {__FILE__, line});
  };
  const auto plain = [&](const Tensors& in) { return tanh(cube(sin(in[0]))) * in[0]; };
  const std::vector<std::function<Tensor(const Tensors&)>> functions{
      plain, [&](const Tensors& in) { return checkpoint(plain, in); },
      [&](const Tensors& in) { return fuse([&] { return plain(in); }); },
      [&](const Tensors& in) { return dropout(plain({(in[0] + 1) += in[0]}) + 1, 0.2); }};
  for (const auto& function : functions) {
    for (const DType dtype : {DType::f64, DType::f32}) {
      EXPECT_THAT(gradcheck(function, {randn({9}, device())}, {.dtype = dtype}).message,
                  EndsWith("the gradient rule of cube" + at(line) + " is wrong"));
    }
  }
}

TEST_P(Culprits, ADetachAHookAndANanAreNamed) {
  const Tensor x = randn({3, 4}, device());
  const int line = __LINE__ + 2;
  const auto cut = [](const Tensor& in) {
    const Tensor top = detach(amax(in));
    const Tensor stable = log(sum(exp(in - top))) + top;
    return stable + mean(in * detach(sin(in)));
  };
  EXPECT_THAT(gradcheck(cut, std::tuple(x)).message,
              EndsWith("\nmul" + at(line + 2) +
                       " reads a constant that changes with the input: the way is cut by a detach()" + at(line + 2)));
  EXPECT_THAT(gradcheck([](const Tensor& in) { return detach(in) * 2; }, std::tuple(x)).message,
              EndsWith("cut by a detach()" + at(__LINE__ - 1)));
  const auto hooked = [](const Tensor& in) {
    const Tensor h = sin(in);
    register_hook(h, [](const Tensor& gradient) { return gradient / 2; });
    return exp(h);
  };
  EXPECT_THAT(gradcheck(hooked, std::tuple(x)).message, HasSubstr("a hook changes the gradient of an input of exp"));
  EXPECT_THAT(gradcheck([](const Tensor& in) { return in + sqrt(in * 0); }, std::tuple(x)).message,
              EndsWith("stops being finite in sqrt" + at(__LINE__ - 1)));
}

/// A causal language model with one more step between its two blocks.
struct Gpt {
  explicit Gpt(Device device) : table(randn({11, 8}, device).requires_grad(true)) { block.to(device); }

  /// The message for token ids, which must name the same op as that for embeddings. All three sizes are equal.
  CheckResult check(const Function& step) const {
    const auto on_embeddings = [&](const Tensor& h) { return block(step(block(h, causal)), causal); };
    const auto on_ids = [&](const Tensor& ids) { return linear(on_embeddings(embedding(ids, table)), table); };
    const Tensor ids = randint(0, 11, {8, 8}, {DType::i64, table.device()});
    CheckResult result = is_causal(on_ids, ids);
    const CheckResult other = depends_only_on(on_embeddings, causal, randn({3, 8, 8}, table.device()));
    const auto last_line = [](const std::string& message) { return message.substr(message.rfind('\n') + 1); };
    EXPECT_EQ(other.passed, result.passed);
    EXPECT_EQ(last_line(other.message), last_line(result.message));
    return result;
  }

  const Tensor table;
  const Pattern causal = patterns::causal(8);
  nn::TransformerBlock block{8, 2, {.dropout = 0.1}};
};

TEST_P(Culprits, TheOpWhereALeakBeginsIsNamed) {
  set_deterministic(true);
  const Gpt gpt(device());
  const auto expect = [&](const Function& step, const std::string& op, int line = __builtin_LINE()) {
    EXPECT_THAT(gpt.check(step).message,
                AllOf(HasSubstr("which comes later"), HasSubstr("begins in " + op + at(line))));
  };
  expect([](const Tensor& h) { return h - mean(h, 1, {.keepdim = true}); }, "mean");
  expect([](const Tensor& h) { return h + roll(h, -1, 1); }, "split");  // The tape holds roll's parts.
  expect([](const Tensor& h) { return h + attention(h, h, h, patterns::window(8, 1)); }, "attention");
  expect([](const Tensor& h) { return softmax(h, 1); }, "softmax");
  expect([](const Tensor& h) { return h * detach(flip(h, {1})); }, "mul");
  expect([](const Tensor& h) { return cumsum(flip(tanh(flip(h, {1})), {1}), 1) + softmax(h, 1); }, "softmax");
  expect([](const Tensor& h) { return matmul(softmax(matmul(h, transpose(h, 1, 2)) / 8), h); }, "softmax");
  EXPECT_THAT(gpt.check([](const Tensor& h) { return h * detach(flip(h, {1})); }).message, HasSubstr("a detach()"));
  EXPECT_TRUE(gpt.check([](const Tensor& h) { return cumsum(h, 1); }));
}

TEST_P(Culprits, ALeakBetweenSamplesIsNamed) {
  set_deterministic(true);
  const int line = __LINE__ + 1;
  const auto mix = [](const Tensor& h) { return h - mean(h, 0); };
  EXPECT_THAT(Gpt(device()).check(mix).message,
              AllOf(HasSubstr("sample 0 of the output depends on sample 1"), HasSubstr("begins in mean" + at(line))));
  const Tensor x = randn({2, 5, 4}, device());
  EXPECT_THAT(mix, AllOf(Not(IsCausal(x)), IsCausal(x, {.samples_mix = true})));
  EXPECT_THAT([](const Tensor& h) { return cumsum(h, 0); }, IsCausal(x[0]));
  EXPECT_REFUSED(is_causal(relu, slice(x, 1, 0, 1)), "is_causal", "at least two positions");
  EXPECT_REFUSED(is_causal([](const Tensor& h) { return slice(h, 1, 0, 2); }, x), "[2, 5] positions");
}

}  // namespace
}  // namespace lacuna::test
