#include <cmath>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Muon);

/// a times b, or times its transpose.
Array times(const Array& a, const Array& b, bool turns_b = false) {
  return {{a.size(0), b.size(turns_b ? 0 : 1)}, [&](const Index& at) {
            double sum = 0;
            for (int64_t k = 0; k < a.size(1); ++k) sum += a({at[0], k}) * (turns_b ? b({at[1], k}) : b({k, at[1]}));
            return sum;
          }};
}

Array mixed(double of_a, const Array& a, double of_b, const Array& b) {
  return {a.shape, [&](const Index& at) { return of_a * a(at) + of_b * b(at); }};
}

double norm_of(const Array& x) {
  double norm = 0;
  for (const double value : x.values) norm = std::hypot(norm, value);
  return norm;
}

struct Reference {
  explicit Reference(const Tensor& matrix) : start(matrix), value(start), momentum(mixed(0, start, 0, start)) {}

  void step(const Array& grad, const nn::MuonOptions& options) {
    const auto [a, b, c] = options.ns_coefficients;
    const auto rows = static_cast<double>(grad.size(0)), columns = static_cast<double>(grad.size(1));
    momentum = mixed(options.momentum, momentum, 1 - options.momentum, grad);
    Array x = options.nesterov ? mixed(options.momentum, momentum, 1 - options.momentum, grad) : momentum;
    x = mixed(1 / std::max(norm_of(x), options.eps), x, 0, x);
    for (int i = 0; i < options.ns_steps; ++i) {
      const Array gram = times(x, x, true);
      x = mixed(a, x, 1, times(mixed(b, gram, c, times(gram, gram)), x));
    }
    const double scale =
        options.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
    value = mixed(1 - options.learning_rate * options.weight_decay, value, -options.learning_rate * scale, x);
  }

  Array start, value, momentum;
};

/// As a share of the way that the matrix should have moved.
double error_of(const Tensor& matrix, const Array& start, const Array& expected) {
  return norm_of(mixed(1, Array(matrix), -1, expected)) / norm_of(mixed(1, start, -1, expected));
}

constexpr double kErrorOfBf16 = 0.05;

double allowed_error(const Tensor& x) {
  if (x.dtype() == DType::f64) return 1e-10;
  return x.device().is_cuda() ? kErrorOfBf16 : x.dtype() == DType::f32 ? 1e-4 : 5e-3;
}

const std::map<std::string, nn::MuonOptions> kSettings{
    {"usual", {.learning_rate = 0.1}},
    {"plain", {.learning_rate = 0.1, .momentum = 0.5, .weight_decay = 0.5, .nesterov = false, .ns_steps = 3}},
    {"matched", {.learning_rate = 0.1, .match_rms_adamw = true}}};

TEST_P(Muon, FollowsItsRuleOnMatricesOfEveryShapeAndDtype) {
  for (const auto& [kind, options] : kSettings) {
    Tensors matrices;
    for (const DType dtype : kFloats) {
      for (const Shape& shape : {Shape{4, 11}, Shape{11, 4}, Shape{4, 11}})
        matrices.push_back(0.1 * randn(shape, {dtype, device()}));
      matrices.push_back(transpose(0.1 * randn({11, 4}, {dtype, device()}), 0, 1));
    }
    // Their one singular value starts at 1, where the iteration magnifies the rounding of bf16.
    for (const Shape& shape : {Shape{1, 5}, Shape{1, 1}}) matrices.push_back(randn(shape, {DType::f64, device()}));
    std::vector<Reference> references(matrices.begin(), matrices.end());
    for (const Tensor& matrix : matrices) matrix.requires_grad(true);
    nn::Muon optimizer(matrices, options);
    for (int step = 0; step < 3; ++step) {
      for (std::size_t i = 0; i < matrices.size(); ++i) {
        matrices[i].set_grad(randn_like(matrices[i]) * static_cast<double>(1 + i));
        references[i].step(Array(matrices[i].grad()), options);
      }
      optimizer.step();
    }
    const TensorMap state = optimizer.state();
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      SCOPED_TRACE(printed(kind, " ", i));
      const Tensor exact = element_size(matrices[i].dtype()) == 2 ? state.at(printed("master.0.", i)) : matrices[i];
      EXPECT_LT(error_of(exact, references[i].start, references[i].value), allowed_error(matrices[i]));
      EXPECT_TRUE(equal(to(exact, matrices[i].dtype()), matrices[i]));
      EXPECT_CLOSE(state.at(printed("0.", i, ".momentum")), references[i].momentum.values);
    }
  }
}

TEST_P(Muon, AgreesWithPyTorchWhichIteratesInBf16) {
  const std::filesystem::path path = "tests/data/muon/pytorch.npz";
  if (!exists(path)) GTEST_SKIP() << "run from the repository's root";
  const TensorMap stored = load_npz(path);
  for (const std::string name : {"wide.", "tall."}) {
    for (const auto& [kind, options] : kSettings) {
      const Tensor start = stored.at(name + "start"), matrix = clone(to(start, device())).requires_grad(true);
      nn::Muon optimizer({matrix}, options);
      for (const Tensor& grad : unbind(stored.at(name + "grads"))) {
        matrix.set_grad(to(grad, device()));
        optimizer.step();
      }
      EXPECT_LT(error_of(matrix, Array(start), Array(stored.at(name + kind))), kErrorOfBf16) << name << kind;
      EXPECT_CLOSE(optimizer.state().at("0.0.momentum"), stored.at(name + kind + ".momentum"));
    }
  }
}

TEST_P(Muon, ALargeMatrixMovesAlongOrthogonalRows) {
  // The rows are orthogonal already, so each only changes its length, as a singular value does.
  const Tensor lengths = linspace(1, 4, 256, device()), matrix = zeros({256, 512}, device()).requires_grad(true);
  const Tensor rows = cat({eye(256, device()), -eye(256, device())}, 1) / std::sqrt(2.0);
  matrix.set_grad(unsqueeze(lengths, 1) * rows);
  nn::Muon({matrix}, {.learning_rate = 1}).step();
  std::vector<double> expected = lengths.to_vector<double>();
  const double norm = norm_of(Array(lengths));
  for (double& s : expected) {
    s /= norm;
    for (int i = 0; i < 5; ++i) s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
  }
  const Array moved(-unsqueeze(constant(expected), 1) * rows);
  EXPECT_LT(error_of(matrix, mixed(0, moved, 0, moved), moved), allowed_error(matrix));
}

TEST_P(Muon, AGradientOfZerosOnlyDecaysAndTheOthersRest) {
  const Tensor zero = learnable({2, 4}, {1, 2}), unused = learnable({2, 4}, {1, 2}), none = learnable({}, {0, 2});
  nn::Muon optimizer({zero, unused, none}, {.learning_rate = 0.5, .weight_decay = 0.5});
  zero.set_grad(zeros_like(zero)), none.set_grad(zeros_like(none));
  optimizer.step();
  EXPECT_CLOSE(cat({zero, unused}), {1.5, 3, 2, 4});
}

/// A table, two matrices of one shape and one of another, and vectors.
struct Network : nn::Module {
  explicit Network(Device device) {
    Generator generator(1);
    add_module("table", table), add_module("first", first), add_module("second", second), add_module("last", last);
    for (const auto& [name, parameter] : parameters()) {
      copy_(detach(parameter), randn(parameter.shape(), generator));
      (parameter.dim() == 2 && name != "table.weight" ? matrices : others)[name] = parameter;
    }
    to(device);
  }

  void find_gradients(const Tensor& tokens) const {
    zero_grad();
    backward(cross_entropy(last(tanh(second(tanh(first(table(tokens)))))), tokens));
  }

  nn::Embedding table{5, 4, {.sparse = true}};
  nn::Linear first{4, 4}, second{4, 4}, last{4, 5};
  TensorMap matrices, others;
};

constexpr nn::MuonAdamWOptions kBoth{.muon = {.learning_rate = 0.04}, .adamw = {.learning_rate = 0.01, .beta1 = 0.8}};

TensorMap snapshot(const nn::Module& model, const nn::Optimizer& optimizer) {
  TensorMap all = optimizer.state();
  all.merge(model.parameters());
  for (auto& [name, x] : all) x = clone(detach(x));
  return all;
}

void expect_same(const TensorMap& found, const TensorMap& expected) {
  EXPECT_EQ(found.size(), expected.size());
  for (const auto& [name, x] : expected) EXPECT_TRUE(equal(found.at(name), x)) << name;
}

TEST_P(Muon, WithAdamWItIsTheTwoApartUnderOneScheduleAndOneClipping) {
  Network together(device()), apart(device());
  together.to(DType::f64), apart.to(DType::f64);
  nn::MuonAdamW both(together.matrices, together.others, kBoth);
  nn::Muon muon(apart.matrices, kBoth.muon);
  nn::AdamW adamw(apart.others, kBoth.adamw);
  for (int step = 1; step <= 4; ++step) {
    together.find_gradients(indices({0, step, 2})), apart.find_gradients(indices({0, step, 2}));
    both.set_learning_rate(0.04 / step), muon.set_learning_rate(0.04 / step), adamw.set_learning_rate(0.01 / step);
    const Tensor norm = nn::clip_grad_norm_(apart.parameters(), 0.1 * step);
    EXPECT_GT(norm.item<double>(), 0.1 * step);
    EXPECT_CLOSE(both.clipped_step(0.1 * step), norm);
    muon.step(), adamw.step();
  }
  for (const auto& [name, x] : apart.parameters()) EXPECT_CLOSE(together.parameters().at(name), x) << name;
}

TEST_P(Muon, AReplayAndAResumedRunHaveTheBitsOfPlainSteps) {
  set_deterministic(true);
  const std::filesystem::path path = fresh_folder() / "run.safetensors";
  Network whole(device()), resumed(device());
  nn::MuonAdamW of_whole(whole.matrices, whole.others, kBoth), of_resumed(resumed.matrices, resumed.others, kBoth);
  CapturedStep captured(device(), [&](const Tensor& tokens) {
    resumed.find_gradients(tokens);
    return of_resumed.clipped_step(1);
  });
  for (int step = 0; step < 9; ++step) {
    if (step == 3) save_checkpoint(path, whole, of_whole);
    of_whole.set_learning_rate(0.04 / (1 + step));
    whole.find_gradients(indices({step % 5, 1}));
    of_whole.clipped_step(1);
  }
  load_checkpoint(path, resumed, of_resumed);
  for (int step = 3; step < 9; ++step) {
    of_resumed.set_learning_rate(0.04 / (1 + step));
    captured(indices({step % 5, 1}));
  }
  expect_same(snapshot(resumed, of_resumed), snapshot(whole, of_whole));
  set_deterministic(false);

  nn::MuonAdamW other(whole.matrices, whole.others, {.muon = {0.04, 0.9}, .adamw = kBoth.adamw});
  EXPECT_REFUSED(load_checkpoint(path, whole, other), "muon.momentum = 0.95");
  nn::AdamW adamw({{whole.matrices}, {whole.others}});
  EXPECT_REFUSED(load_checkpoint(path, whole, adamw), "another kind");
}

TEST_P(Muon, NothingChangesAfterABadIndex) {
  const Network model(device());
  nn::MuonAdamW optimizer(model.matrices, model.others, kBoth);
  const auto train = [&](int64_t token) {
    model.find_gradients(indices({0, token}));
    optimizer.step();
    synchronize(device());
  };
  train(1);
  const TensorMap before = snapshot(model, optimizer);
  EXPECT_REFUSED(train(5), "index 5");
  expect_same(snapshot(model, optimizer), before);
}

TEST(MuonOnTheCpu, AStepThatRunsOutOfMemoryChangesNothing) {
  const nn::Linear model(64, 128);
  nn::MuonAdamW optimizer({model.weight}, {model.bias});
  backward(sum(model(randn({3, 64}))));
  const TensorMap before = snapshot(model, optimizer);
  const int64_t usual = memory_limit();
  set_memory_limit(memory_stats().allocated + 100'000);  // The moments fit, but not the products.
  EXPECT_REFUSED(optimizer.step(), "memory");
  set_memory_limit(usual);
  expect_same(snapshot(model, optimizer), before);
}

TEST(MuonSettings, AreChecked) {
  const nn::Linear layer(2, 2);
  EXPECT_REFUSED(nn::Muon(layer.parameters()), "Muon", "only matrices, but bias has shape [2]");
  EXPECT_REFUSED(nn::Muon({layer.weight}, {.momentum = 1}), "momentum");
  EXPECT_REFUSED(nn::Muon({layer.weight}, {.ns_steps = -1}), "ns_steps");
  EXPECT_REFUSED(nn::Muon({layer.weight}, {.ns_coefficients = {1, kNaN, 1}}), "ns_coefficients");
  EXPECT_REFUSED(nn::Muon({layer.weight}, {.eps = 0}), "eps");
  EXPECT_REFUSED(nn::MuonAdamW({layer.weight}, layer.parameters()), "MuonAdamW", "weight is in two groups");
  EXPECT_REFUSED(nn::MuonAdamW({layer.weight}, {layer.bias}, {.muon = {.learning_rate = 0}}), "cannot be 0");
}

}  // namespace
}  // namespace lacuna::test
