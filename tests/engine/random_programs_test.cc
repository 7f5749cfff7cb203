// Random programs of views, writes in place, hooks, freezing, custom rules and checkpoints. Each must agree with finite
// differences or raise an Error. LACUNA_RANDOM_PROGRAMS sets their number.

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int kLeaves = 3;

enum class Kind {
  // Each of these makes a tensor with memory of its own.
  sine,
  product,
  sum,
  with_leaf,
  zeros,
  dropout,
  hooked,
  custom_rule,
  doubling_rule,
  reusing_rule,
  two_outputs,
  inner_grad,
  scaled_copy,
  written_raw,
  written_blindly,
  // Views.
  transpose,
  expand,
  pass_through,
  // Writes, and the rest.
  add,
  scale,
  multiply,
  copy,
  assign_row,
  freeze,
  checkpoint,
};

bool may_be_refused(Kind kind) {
  return kind == Kind::doubling_rule || kind == Kind::reusing_rule || kind == Kind::written_raw ||
         kind == Kind::written_blindly || kind >= Kind::add;
}

/// A tame program has none of those kinds, so it must not be refused.
bool is_tame(std::uint64_t seed) { return seed % 5 == 0; }

/// It reads the variables a and b, and most kinds append one. All are [2, 2].
struct Step {
  Kind kind;
  std::size_t a, b;
  int leaf;
  std::vector<Step> body = {};  ///< A checkpoint's. It is passed a, captures b, and returns its last two variables.
};

class Writer {
 public:
  explicit Writer(std::uint64_t seed) : generator_(seed), is_tame_(is_tame(seed)) {}

  std::vector<Step> steps(std::size_t variables, int depth) {
    std::vector<Step> list;
    for (int left = 2 + below(depth == 0 ? 10 : 5); left > 0; --left) {
      const auto recent = [&] { return variables - 1 - below(below(2) == 0 ? variables : 2); };
      Step step{kind(depth), recent(), recent(), below(kLeaves)};
      if (step.kind == Kind::checkpoint) step.body = steps(2, depth + 1);
      variables += step.kind == Kind::checkpoint ? 2 : step.kind < Kind::add ? 1 : 0;
      list.push_back(step);
    }
    return list;
  }

 private:
  int below(std::size_t count) { return randint(0, static_cast<int64_t>(count), {}, generator_).item<int>(); }

  Kind kind(int depth) {
    if (depth < 2 && below(6) == 0) return Kind::checkpoint;
    for (;;) {
      const auto drawn = static_cast<Kind>(below(static_cast<int>(Kind::checkpoint)));
      if (!may_be_refused(drawn)) return drawn;
      if (!is_tame_ && (drawn != Kind::freeze || depth == 0) && below(drawn < Kind::add ? 4 : 2) == 0) return drawn;
    }
  }

  Generator generator_;
  const bool is_tame_;
};

/// What a backward pass did.
struct Outcome {
  Tensors gradients;
  std::vector<std::pair<const void*, std::vector<double>>> hook_calls;
};

class Program {
 public:
  explicit Program(std::uint64_t seed) : seed_(seed), steps_(Writer(seed).steps(2, 0)) {
    Generator generator(seed);
    for (int i = 0; i < kLeaves; ++i) start_.push_back(randn({2, 2}, generator, DType::f64));
  }

  /// A tensor that a function captures holds that function in turn, once its result is added to the tensor in place.
  ~Program() {
    for (const auto& captured : captured_)
      if (const auto kept = captured.lock()) *kept = Tensor();
  }

  /// Empty if it raised an Error.
  std::optional<Outcome> differentiate(bool with_checkpoints) {
    mode_ = with_checkpoints ? Mode::checkpointed : Mode::plain;
    outcome_ = {};
    leaves_.clear();
    for (const Tensor& value : start_) leaves_.push_back(clone(value).requires_grad(true));
    register_hook(leaves_[0], halving(this));
    try {
      backward(loss());
    } catch (const Error& error) {
      refusal = error.what();
      for (const Tensor& leaf : leaves_) EXPECT_FALSE(leaf.grad().defined());
      return std::nullopt;
    }
    for (const Tensor& leaf : leaves_) outcome_.gradients.push_back(leaf.grad());
    return outcome_;
  }

  /// What a leaf's gradient should give along a direction. It needs a call of differentiate() first.
  double slope(int leaf, const Tensor& direction) {
    constexpr double kStep = 1e-6;
    const NoGrad no_grad;
    mode_ = Mode::numeric;
    const auto loss_at = [&](double distance) {
      leaves_ = start_;
      leaves_[leaf] = start_[leaf] + distance * direction;
      return loss().item<double>();
    };
    const auto central = [&](double step) { return (loss_at(step) - loss_at(-step)) / (2 * step); };
    // Nested sines can curve too sharply for one difference, so a second cancels its leading error.
    const double found = (4 * central(kStep / 2) - central(kStep)) / 3;
    return is_frozen_.at(leaf) ? 0 : leaf == 0 ? found / 2 : found;
  }

  std::string refusal;

 private:
  enum class Mode { plain, checkpointed, numeric };

  Hook halving(const void* id) {
    return [this, id](const Tensor& gradient) {
      outcome_.hook_calls.emplace_back(id, gradient.to_vector<double>());
      return gradient / 2;
    };
  }

  Tensor loss() {
    manual_seed(seed_);
    is_frozen_ = {};
    const Tensors variables = run(steps_, {leaves_[0] + 1, leaves_[1] * 2});
    Tensor total = sum(sin(variables.back())) + sum(leaves_[0]);
    for (std::size_t i = seed_ % 3; i < variables.size(); i += 3)
      total = total + sum(variables[i] * start_[i % kLeaves]);
    return total;
  }

  Tensors run(const std::vector<Step>& steps, Tensors variables) {
    for (const Step& step : steps) {
      const Tensor a = variables[step.a], b = variables[step.b];
      if (step.kind < Kind::add) {
        variables.push_back(result_of(step, a, b));
      } else if (step.kind == Kind::checkpoint) {
        const auto kept = std::make_shared<Tensor>(b);
        captured_.push_back(kept);
        const auto function = [this, &step, kept](const Tensors& in) {
          const Tensors own = run(step.body, {in[0], *kept});
          return Tensors(own.end() - 2, own.end());
        };
        for (const Tensor& out : mode_ == Mode::checkpointed ? checkpoint(function, {a}) : function({a}))
          variables.push_back(out);
      } else {
        change(step, a, b);
      }
    }
    return variables;
  }

  Tensor result_of(const Step& step, const Tensor& a, const Tensor& b) {
    switch (step.kind) {
      case Kind::sine: return sin(a);
      case Kind::product: return tanh(a * b);
      case Kind::sum: return a + b;
      case Kind::with_leaf:
        return a * (mode_ == Mode::numeric && is_frozen_.at(step.leaf) ? start_ : leaves_)[step.leaf];
      case Kind::zeros: return zeros_like(a);
      case Kind::dropout: return dropout(a, 0.3);
      case Kind::hooked: return hooked(step, a + 0.5);
      case Kind::custom_rule:
        return record("cosine", cos(detach(a)), {a}, {a},
                      [](const RuleContext& c) { return Tensors{-c.grad * sin(c.saved[0])}; });
      case Kind::doubling_rule:
        return record("twice", detach(a) * 2, {a}, {}, [](const RuleContext& c) { return Tensors{c.grad *= 2}; });
      case Kind::reusing_rule:
        return record("negate", -detach(a), {a}, {},
                      [this](const RuleContext& c) { return Tensors{copy_(buffer_, -c.grad)}; });
      case Kind::two_outputs:
        return record("pair", {detach(a) * 2, detach(b) * 3}, {a, b}, {},
                      [](const RuleContext& c) { return Tensors{c.grads[0] * 2, c.grads[1] * 3}; })[step.leaf % 2];
      case Kind::inner_grad: {
        const GradMode recording(true);
        const Tensor own = ones_like(a).requires_grad(true);
        const Tensor slope = grad(sum(sin(own * a)), {own}, {.create_graph = true})[0];
        return mode_ == Mode::numeric ? clone(detach(slope)) : slope * 1;
      }
      case Kind::scaled_copy: return (clone(a) += b) *= 0.5;
      case Kind::written_raw: {
        const Tensor raw = -detach(a);
        Tensor out = record("negate", raw, {a}, {}, [](const RuleContext& c) { return Tensors{-c.grad}; });
        raw *= 2;
        return out;
      }
      case Kind::written_blindly: {
        Tensor out = a + b;
        const Tensor row = [&] {
          const NoGrad no_grad;
          return select(out, 0, 1);
        }();
        row *= 2;
        return out;
      }
      case Kind::transpose: return transpose(a, 0, 1);
      case Kind::expand: return expand(slice(a, 0, 1, 2), {2, 2});
      default: return pass_through(a);
    }
  }

  static Tensor pass_through(const Tensor& a) {
    if (!a.requires_grad()) return reshape(a, {2, 2});
    return record("same", detach(a), {a}, {}, [](const RuleContext& c) { return Tensors{c.grad}; });
  }

  /// Halving a gradient is moving half as far from where the tensor was.
  Tensor hooked(const Step& step, const Tensor& x) {
    if (mode_ == Mode::numeric) return (x + hooked_at_.at(&step)) / 2;
    hooked_at_.try_emplace(&step, clone(detach(x)));
    if (x.requires_grad()) register_hook(x, halving(&step));
    return x;
  }

  void change(const Step& step, const Tensor& a, const Tensor& b) {
    switch (step.kind) {
      case Kind::add: a += b; break;
      case Kind::scale: a *= 0.5; break;
      case Kind::multiply: a *= sin(b); break;
      case Kind::copy: copy_(a, b); break;
      case Kind::assign_row: select(a, 0, 0) = ones({2}, DType::f64); break;
      default:
        is_frozen_.at(step.leaf) = !is_frozen_.at(step.leaf);
        if (mode_ != Mode::numeric) leaves_[step.leaf].requires_grad(!is_frozen_.at(step.leaf));
    }
  }

  const std::uint64_t seed_;
  const std::vector<Step> steps_;
  const Tensor buffer_ = zeros({2, 2}, DType::f64);
  Tensors start_, leaves_;
  std::vector<std::weak_ptr<Tensor>> captured_;
  Mode mode_ = Mode::plain;
  std::array<bool, kLeaves> is_frozen_{};
  std::map<const Step*, Tensor> hooked_at_;
  Outcome outcome_;
};

void expect_slopes(Program& program, const Outcome& outcome) {
  for (int leaf = 0; leaf < kLeaves; ++leaf) {
    const Tensor direction = randn({2, 2}, DType::f64), &gradient = outcome.gradients[leaf];
    const double found = gradient.defined() ? sum(gradient * direction).item<double>() : 0;
    const double expected = program.slope(leaf, direction);
    EXPECT_NEAR(found, expected, 1e-4 * (0.1 + std::abs(expected))) << "leaf " << leaf;
  }
}

TEST(RandomPrograms, AgreeWithFiniteDifferencesOrAreRefused) {
  const char* wanted = std::getenv("LACUNA_RANDOM_PROGRAMS");
  const int count = wanted == nullptr ? 500 : std::stoi(wanted);
  int plain_count = 0, checkpointed_count = 0;
  for (int seed = 0; seed < count && !HasFailure(); ++seed) {
    SCOPED_TRACE(printed("seed ", seed));
    set_memory_checks(seed % 2 == 0);
    Program program(seed);
    const std::optional<Outcome> plain = program.differentiate(false), checkpointed = program.differentiate(true);
    if (plain) ++plain_count, expect_slopes(program, *plain);
    if (checkpointed) ++checkpointed_count, expect_slopes(program, *checkpointed);
    if (!plain || !checkpointed) {
      EXPECT_FALSE(is_tame(seed)) << program.refusal;
      continue;
    }
    EXPECT_EQ(checkpointed->hook_calls, plain->hook_calls);
    for (int leaf = 0; leaf < kLeaves; ++leaf) {
      const Tensor &found = checkpointed->gradients[leaf], &expected = plain->gradients[leaf];
      EXPECT_TRUE(expected.defined() ? found.defined() && equal(found, expected) : !found.defined()) << "leaf " << leaf;
    }
  }
  RecordProperty("agreed", printed(plain_count, " plain and ", checkpointed_count, " with checkpoints of ", count));
  EXPECT_GT(std::min(plain_count, checkpointed_count), count * 2 / 5);
}

}  // namespace
}  // namespace lacuna::test
