// Ops whose kernels change with the size: long lines are cut into pieces, and large tensors are fused.

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(LongLines);

/// Whole numbers, which every dtype holds, and of which many tie.
Tensor drawn(const Shape& shape, DType dtype, Device device, int64_t bound = 100) {
  Generator generator(shape.numel());
  return to(randint(-bound, bound, shape, generator, {DType::i64, device}), dtype);
}

/// Applies `turn` to each line along the middle of x [outer, length, inner].
template <class Turn>
std::vector<double> by_lines(const Tensor& x, const Turn& turn) {
  const std::vector<double> values = x.to_vector<double>();
  const int64_t length = x.size(1), inner = x.size(2);
  std::vector<double> results, line(length);
  for (int64_t at = 0; at < x.size(0) * inner; ++at) {
    for (int64_t i = 0; i < length; ++i) line[i] = values[(at / inner * length + i) * inner + at % inner];
    const std::vector<double> turned = turn(line);
    results.resize(x.size(0) * inner * turned.size());
    for (int64_t i = 0; i < std::ssize(turned); ++i)
      results[(at / inner * turned.size() + i) * inner + at % inner] = turned[i];
  }
  return results;
}

std::vector<Shape> line_shapes() {
  return {{1, 70000, 1}, {3, 9001, 1}, {37, 5, 1}, {2, 700, 24}, {1, 5000, 3}, {3, 9, 531}};
}

TEST_P(LongLines, AreSummedAndSearched) {
  for (const Shape& shape : line_shapes()) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::i64, DType::boolean}) {
      SCOPED_TRACE(printed(shape, ' ', dtype));
      const Tensor x = drawn(shape, dtype, device(), dtype == DType::boolean ? 1 : 100);
      const auto place = [](auto& line, auto at) { return std::vector{static_cast<double>(at - line.begin())}; };
      EXPECT_EQ(argmax(x, 1).to_vector<double>(),
                by_lines(x, [&](auto& line) { return place(line, std::ranges::max_element(line)); }));
      EXPECT_EQ(argmin(x, 1).to_vector<double>(),
                by_lines(x, [&](auto& line) { return place(line, std::ranges::min_element(line)); }));
      const double tolerance = dtype == DType::bf16 ? 0x1p-8 : 0;
      EXPECT_CLOSE(sum(x, 1),
                   by_lines(x, [](auto& line) { return std::vector{std::reduce(line.begin(), line.end())}; }),
                   tolerance);
      const auto running = [](auto line) { return std::partial_sum(line.begin(), line.end(), line.begin()), line; };
      EXPECT_CLOSE(cumsum(x, 1), by_lines(x, running), tolerance);
      if (dtype != DType::f32) continue;
      const auto from_the_end = [](auto line) {
        return std::partial_sum(line.rbegin(), line.rend(), line.rbegin()), line;
      };
      const Tensor leaf = clone(x).requires_grad(true);
      EXPECT_EQ(grad(cumsum(leaf, 1), {leaf}, {.seed = x})[0].to_vector<double>(), by_lines(x, from_the_end));
    }
  }
}

TEST_P(LongLines, AreSortedStably) {
  for (const Shape& shape : {Shape(70, 33, 1), Shape(3, 500, 1), Shape(2, 1500, 1), Shape(2, 8000, 1),
                             Shape(3, 9001, 1), Shape(1, 40003, 1)}) {
    for (const auto& [dtype, largest] : {std::pair{DType::f32, true}, {DType::f64, false}, {DType::i64, true}}) {
      const Tensor x = drawn(shape, dtype, device(), shape[1] / 4);
      const auto ranking = [is_descending = largest](const auto& line) {
        std::vector<std::size_t> order(line.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, {}, [&](std::size_t i) { return is_descending ? -line[i] : line[i]; });
        return std::vector<double>(order.begin(), order.end());
      };
      const Tensor order = tensor(by_lines(x, ranking), shape);
      for (const int64_t k : {int64_t{1}, int64_t{7}, int64_t{33}, shape[1] / 2, shape[1]}) {
        EXPECT_EQ(topk(x, k, {.dim = 1, .largest = largest}).indices.to_vector<double>(),
                  slice(order, 1, 0, k).to_vector<double>())
            << shape << ' ' << dtype << ' ' << k;
      }
    }
  }
}

TEST_P(LongLines, AreCountedAndListed) {
  const Tensor x = drawn({7, 3, 1001}, DType::i32, device(), 2),
               numbers = abs(drawn({30000}, DType::i64, device(), 9000));
  std::vector<int64_t> places, counts(9001);
  const auto values = x.to_vector<int64_t>();
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (values[i] != 0) places.insert(places.end(), {i / 3003, i / 1001 % 3, i % 1001});
  }
  EXPECT_EQ(nonzero(x).to_vector<int64_t>(), places);
  for (const int64_t number : numbers.to_vector<int64_t>()) ++counts[number];
  EXPECT_EQ(bincount(numbers, {.minlength = 9001}).to_vector<int64_t>(), counts);
  EXPECT_REFUSED(bincount(numbers - 5).to_vector<int64_t>(), "out of range");
}

TEST_P(LongLines, AreReducedAlongDimensionsThatLieApart) {
  const Tensor x = drawn({5, 3, 4, 9}, DType::f32, device()), together = reshape(transpose(x, 0, 1), {3, -1, 1});
  const auto average = [](auto& line) { return std::vector{std::reduce(line.begin(), line.end()) / 180}; };
  EXPECT_CLOSE(mean(x, {0, 2, 3}), by_lines(together, average));
  EXPECT_CLOSE(sum(x, {0, 2, 3}) / 180, by_lines(together, average));
  EXPECT_CLOSE(amax(x, {3, 0, 2}), by_lines(together, [](auto& line) { return std::vector{std::ranges::max(line)}; }));
}

TEST_P(LongLines, AreCopiedAndCombinedWithAnyStrides) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::i32, DType::boolean}) {
    for (const Shape& shape : {Shape(1, 4111, 1), Shape(3, 70, 131), Shape(9, 9, 16), Shape(2, 300, 3)}) {
      SCOPED_TRACE(printed(shape, ' ', dtype));
      const Tensor x = drawn(shape, dtype, device(), dtype == DType::boolean ? 1 : 100);
      const auto reversed = [](auto line) { return std::ranges::reverse(line), line; };
      EXPECT_EQ(flip(x, 1).to_vector<double>(), by_lines(x, reversed));
      EXPECT_EQ(flip(x, {0, 1, 2}).to_vector<double>(), reversed(x.to_vector<double>()));
      const Tensor turned = transpose(clone(transpose(x, 1, 2)), 1, 2);
      EXPECT_EQ(turned.to_vector<double>(), x.to_vector<double>());
      const auto larger = [](auto line) {
        for (double& value : line) value = std::max(value, line[0]);
        return line;
      };
      EXPECT_EQ(maximum(turned, slice(x, 1, 0, 1)).to_vector<double>(), by_lines(x, larger));
      for (const Tensor& other : {slice(x, 1, 0, 1), slice(x, 2, 0, 1), shape[0] == shape[1] ? transpose(x, 0, 1) : x})
        EXPECT_TRUE(equal(minimum(x, other), to(minimum(to(x, DType::f64), to(other, DType::f64)), dtype)));
      EXPECT_TRUE(equal(((!(0 < x)) & (0 != x)) | (x > 0), x != 0));
    }
  }
}

TEST_P(LongLines, GiveTheSameWhenFused) {
  const int64_t rows = device().is_cpu() ? 256 : 8192, few = 8;
  const TensorOptions options(DType::f32, device());
  const Tensor targets = rand({few, 256}, options), inputs = 0.05 + 0.9 * rand({few, 256}, options);
  const auto tiled = [&](const Tensor& x) { return reshape(clone(expand(x, {rows / few, -1, -1})), {rows, -1}); };
  const auto norm = [](const Tensor& x, const Tensor& y) {
    nn::BatchNorm layer(256);
    layer.to(x.device());
    return layer(x) * y;
  };
  const std::map<std::string, Tensor (*)(const Tensor&, const Tensor&)> ops{
      {"var", [](auto& x, auto&) { return var(x, 1) + mean(var(x, 0, {.correction = 0})); }},
      {"logsumexp", [](auto& x, auto&) { return logsumexp(x, 1); }},
      {"amax", [](auto& x, auto&) { return amax(x, 1); }},
      {"clamp", [](auto& x, auto& y) { return clamp(maximum(x, y), 0.2, 0.7); }},
      {"pow", [](auto& x, auto& y) { return pow(x, y) + pow(x, 3) + pow(x, -1.5); }},
      {"log_softmax", [](auto& x, auto& y) { return log_softmax(x) * y; }},
      {"mse_loss", [](auto& x, auto& y) { return mse_loss(x, y); }},
      {"binary_cross_entropy", [](auto& x, auto& y) { return binary_cross_entropy(x, y); }},
      {"with_logits", [](auto& x, auto& y) { return binary_cross_entropy_with_logits(x, y); }},
      {"kl_div", [](auto& x, auto& y) { return kl_div(x, y); }},
      {"cross_entropy", [](auto& x, auto& y) { return cross_entropy(x, y, {.label_smoothing = 0.1}); }},
      {"BatchNorm", norm}};
  for (const auto& [name, op] : ops) {
    SCOPED_TRACE(name);
    // The mean over many copies of some rows is that over those rows.
    const auto derivatives = [&, call = op](bool is_large) {
      const Tensor x = clone(inputs).requires_grad(true);
      const Tensor out = mean(pow(is_large ? call(tiled(x), tiled(targets)) : call(x, targets), 2));
      const Tensor plain = grad(out, {x}, {.retain_graph = true})[0], slope = grad(out, {x}, {.create_graph = true})[0];
      return Tensors{out, plain, grad(sum(slope * targets), {x})[0]};
    };
    const Tensors large = derivatives(true), small = derivatives(false);
    for (int i = 0; i < 3; ++i) EXPECT_CLOSE(large[i], small[i].to_vector<double>(), 1e-3);
  }
}

TEST_P(LongLines, AreRoundedAndDividedAlikeWhenFused) {
  const Tensor whole = drawn({999}, DType::i64, device()), x = to(whole, DType::f32) / 4;
  const auto results = [&] {
    return Tensors{whole % 7,      floor_divide(whole, -3),    floor(x), round(x), isfinite(1 / x),
                   isnan(sqrt(x)), tril(expand(x, {5, -1}), 9)};
  };
  const Tensors plain = results(), fused = fuse(results);
  for (std::size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(equal(plain[i], fused[i])) << i;
  EXPECT_TRUE(equal(plain[1] * -3 + whole % -3, whole));
}

TEST_P(LongLines, AreDroppedAlikeOnEveryDevice) {
  const auto dropped = [](Device place) {
    Generator generator(1);
    return to(dropout(ones({1031, 1021}, {DType::bf16, place}), 0.5, generator), Device::cpu());
  };
  EXPECT_TRUE(equal(dropped(device()), dropped(Device::cpu())));
}

TEST_P(LongLines, OfRandomNumbersAreThoseOfFloat64) {
  const auto draw = [](TensorOptions options, bool normal) {
    Generator generator(2);
    return to(normal ? randn({20000}, generator, options) : rand({20000}, generator, options),
              {DType::f64, Device::cpu()});
  };
  EXPECT_LT(amax(abs(draw(device(), true) - draw(DType::f64, true))).item<double>(), 5e-6);
  EXPECT_TRUE(equal(draw(device(), false), floor(draw(DType::f64, false) * 0x1p24) / 0x1p24));
}

TEST_P(LongLines, OfImagesKeepTheirLayoutInBatchNorm) {
  nn::BatchNorm norm(3);
  norm.to(device());
  const Tensor pixels = randn({2, 5, 4, 3}, device()).requires_grad(true), x = permute(pixels, {0, 3, 1, 2});
  const Tensor seed = randn_like(x), out = norm(x), plain = norm(contiguous(x));
  EXPECT_EQ(out.strides(), x.strides());
  EXPECT_CLOSE(out, plain);
  EXPECT_CLOSE(grad(out, {pixels}, {.seed = seed, .retain_graph = true})[0],
               grad(plain, {pixels}, {.seed = seed, .retain_graph = true})[0]);
}

TEST_P(LongLines, OfFloat32FunctionsKeepTheirDigits) {
  const Tensor x = to(arange(-6000, 6000, 1, {DType::f64, device()}) / 1000 + 1e-4, DType::f32);
  using Function = Tensor (*)(const Tensor&);
  for (const Function f : std::initializer_list<Function>{
           [](auto& a) { return erf(a); }, [](auto& a) { return sin(a * 64); }, [](auto& a) { return cos(a * 8192); },
           [](auto& a) { return expm1(a * 8); }, [](auto& a) { return log(abs(a)); },
           [](auto& a) { return log1p(a / 8); }, [](auto& a) { return pow(a, -7); },
           [](auto& a) { return pow(abs(a), a * 4); }}) {
    const Tensor exact = f(to(x, DType::f64)), error = abs(to(f(x), DType::f64) - exact);
    EXPECT_LT(amax(error / (abs(exact) + 1e-3)).item<double>(), 1e-6);
  }
}

TEST_P(LongLines, AreShuffledEvenly) {
  const TensorOptions options(DType::i64, device());
  Generator generator(3);
  const auto spread = [](const Tensor& counts) {
    const Tensor found = to(counts, DType::f64);
    return (sum(pow(found - mean(found), 2)) / mean(found)).item<double>();
  };
  // Each bound is the chi-squared that chance passes about once in 10,000 times.
  Tensors orders;
  for (int i = 0; i < 1200; ++i) orders.push_back(randperm(4, generator, options));
  const Tensor counts = unique(sum(stack(orders) * indices({1, 4, 16, 64}), 1)).counts;
  EXPECT_EQ(counts.numel(), 24);
  EXPECT_LT(spread(counts), 57);

  const int64_t count = 50000;
  const Tensor order = randperm(count, generator, options), places = arange(count, options);
  EXPECT_TRUE(equal(sort(order).values, places));
  const auto tenth = [&](const Tensor& x) { return floor_divide(x * 10, count); };
  for (const Tensor& pairs :
       {tenth(order) * 10 + tenth(places), order % 10 * 10 + places % 10, tenth(order) * 10 + tenth(roll(order, 1, 0)),
        (order - roll(order, 256, 0) + count) % 100})
    EXPECT_LT(spread(bincount(pairs)), 160);
}

}  // namespace
}  // namespace lacuna::test
