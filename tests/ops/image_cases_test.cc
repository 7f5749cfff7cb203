// Convolutions, pooling, resizing, and the ops on the norms of vectors, against plain loops.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Images);
LACUNA_DEVICE_SUITE(Distances);

double over(const Index& shape, const std::function<double(const Index&)>& term) {
  return total(Array(shape, term).values);
}

/// The same values, with the channels last in memory.
Tensor laid_out(const Tensor& x, bool has_channels_last) {
  if (!has_channels_last) return x;
  return x.dim() == 3 ? transpose(contiguous(transpose(x, 1, 2)), 1, 2)
                      : permute(contiguous(permute(x, {0, 2, 3, 1})), {0, 3, 1, 2});
}

/// conv1d or conv2d, by the number of dimensions.
OpCase convolution(const std::string& name, const Index& input, const Index& filter, Conv2dOptions o) {
  Index shape{input[0], filter[0]};
  for (std::size_t dim = 2; dim < input.size(); ++dim)
    shape.push_back((input[dim] + 2 * o.padding - (filter[dim] - 1) * o.dilation - 1) / o.stride + 1);
  const auto element = [=](const Arrays& x, const Index& i) {
    return x[2]({i[1]}) + over(with(filter, 0, 1), [&](const Index& tap) {
             Index at{i[0], i[1] / (filter[0] / o.groups) * filter[1] + tap[1]};
             for (std::size_t dim = 2; dim < input.size(); ++dim) {
               at.push_back(i[dim] * o.stride + tap[dim] * o.dilation - o.padding);
               if (at[dim] < 0 || at[dim] >= input[dim]) return 0.0;
             }
             return x[0](at) * x[1](with(tap, 0, i[1]));
           });
  };
  return {name,
          {{Shape(input)}, {Shape(filter)}, {{filter[0]}}},
          [=](const Tensors& x) { return x[0].dim() == 3 ? conv1d(x[0], x[1], x[2], o) : conv2d(x[0], x[1], x[2], o); },
          [=](const Arrays& x) { return Array(shape, [&](const Index& i) { return element(x, i); }); }};
}

/// The share of an input in an output, along one axis.
double share(int64_t output, int64_t input, int64_t in, int64_t out, InterpolateOptions options) {
  if (options.mode == Interpolation::nearest) return output * in / out == input ? 1 : 0;
  const auto real = [](int64_t x) { return static_cast<double>(x); };
  const double at = options.align_corners ? real(output * (in - 1)) / real(std::max<int64_t>(out - 1, 1))
                                          : real((2 * output + 1) * in - out) / real(2 * out);
  double found = 0;
  for (int64_t place = -3; place < in + 3; ++place) {
    if (std::clamp<int64_t>(place, 0, in - 1) != input) continue;
    constexpr double kA = -0.75;
    const double d = std::abs(at - real(place));
    if (options.mode == Interpolation::linear) {
      found += std::max(1 - d, 0.0);
    } else if (d < 2) {
      found += d < 1 ? (kA + 2) * d * d * d - (kA + 3) * d * d + 1 : kA * (d * d * d - 5 * d * d + 8 * d - 4);
    }
  }
  return found;
}

OpCase resized(const std::string& name, const Index& input, const Index& sizes, InterpolateOptions options,
               bool has_channels_last = false) {
  Index shape{input[0], input[1]};
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  const auto element = [=](const Array& x, const Index& i) {
    return over(with(with(input, 0, 1), 1, 1), [&](const Index& at) {
      double term = x(with(with(at, 0, i[0]), 1, i[1]));
      for (std::size_t dim = 2; dim < at.size(); ++dim) term *= share(i[dim], at[dim], input[dim], shape[dim], options);
      return term;
    });
  };
  return {name,
          {{Shape(input)}},
          [=](const Tensors& x) { return interpolate(laid_out(x[0], has_channels_last), Shape(sizes), options); },
          [=](const Arrays& x) { return Array(shape, [&](const Index& i) { return element(x[0], i); }); }};
}

OpCase averaged(const std::string& name, const Index& input, int64_t size, bool has_channels_last) {
  return {name,
          {{Shape(input), 0, 2}},
          [=](const Tensors& x) { return avg_pool2d(laid_out(x[0], has_channels_last), size); },
          [=](const Arrays& x) {
            return Array({input[0], input[1], input[2] / size, input[3] / size}, [&](const Index& i) {
              return over({size, size}, [&](const Index& t) {
                return x[0]({i[0], i[1], size * i[2] + t[0], size * i[3] + t[1]}) / static_cast<double>(size * size);
              });
            });
          }};
}

double norm_of(const std::vector<double>& line, double p) {
  double found = 0;
  for (const double x : line) found = p == kInf ? std::max(found, std::abs(x)) : found + std::pow(std::abs(x), p);
  return p == kInf ? found : std::pow(found, 1 / p);
}

OpCase normalized(const std::string& name, NormalizeOptions o) {
  return {name,
          {{{3, 5, 4}}},
          [=](const Tensors& x) { return normalize(x[0], o); },
          [=](const Arrays& x) {
            return Array(x[0].shape,
                         [&](const Index& i) { return x[0](i) / std::max(norm_of(x[0].line(i, o.dim), o.p), o.eps); });
          }};
}

OpCase distances(const std::string& name, double p) {
  return {name,
          {{{2, 1, 3, 5}}, {{2, 18, 5}}},
          [=](const Tensors& x) { return cdist(x[0], x[1], p); },
          [=](const Arrays& x) {
            return Array({2, 2, 3, 18}, [&](const Index& i) {
              const Array differences(
                  {5}, [&](const Index& k) { return x[0]({i[0], 0, i[2], k[0]}) - x[1]({i[1], i[3], k[0]}); });
              return norm_of(differences.values, p);
            });
          }};
}

std::vector<OpCase> cases() {
  constexpr auto kLinear = Interpolation::linear, kCubic = Interpolation::cubic;
  return {
      convolution("conv2d_dilated", {2, 4, 6, 5}, {3, 4, 2, 3}, {.padding = 3, .dilation = 2}),
      convolution("conv2d_pointwise", {2, 4, 3, 2}, {3, 4, 1, 1}, {}),
      convolution("conv2d_skipping", {2, 3, 8, 5}, {2, 3, 2, 1}, {.stride = 3}),
      convolution("conv2d_narrow_groups", {1, 8, 4, 6}, {12, 2, 2, 3}, {.stride = 2, .padding = 1, .groups = 4}),
      convolution("conv2d_many_depthwise", {1, 20, 3, 7}, {20, 1, 2, 2},
                  {.stride = 3, .padding = 2, .groups = 20, .dilation = 2}),
      convolution("conv2d_without_channels", {2, 0, 3, 3}, {2, 0, 2, 2}, {}),
      convolution("conv2d_of_eights", {2, 8, 3, 4}, {8, 8, 2, 3}, {.padding = 1}),
      convolution("conv1d_of_eights", {1, 16, 7}, {16, 8, 3}, {.stride = 2, .padding = 1, .groups = 2}),
      convolution("conv2d_many_pixels", {1, 8, 24, 11}, {9, 8, 1, 3}, {.padding = 1}),
      convolution("conv2d_long_depthwise", {1, 4, 2, 21}, {4, 1, 2, 6}, {.padding = 2, .groups = 4}),
      convolution("conv1d", {2, 3, 9}, {4, 3, 3}, {.stride = 2, .padding = 2, .dilation = 2}),
      convolution("conv1d_grouped", {2, 6, 5}, {4, 3, 1}, {.padding = 1, .groups = 2}),
      convolution("conv1d_depthwise", {2, 4, 9}, {4, 1, 4}, {.padding = 3, .groups = 4}),
      resized("interpolate_nearest", {2, 3, 5, 3}, {3, 19}, {}),
      resized("interpolate_linear", {1, 5, 3, 7}, {8, 3}, {kLinear}),
      resized("interpolate_linear_corners", {2, 3, 4, 3}, {1, 7}, {kLinear, true}, true),
      resized("interpolate_cubic", {1, 2, 5, 4}, {3, 18}, {kCubic}),
      resized("interpolate_cubic_corners", {2, 3, 1, 4}, {5, 7}, {kCubic, true}, true),
      resized("interpolate_signal", {2, 3, 6}, {17}, {kLinear}, true),
      resized("interpolate_volume", {1, 2, 3, 2, 3}, {4, 3, 2}, {kLinear}),
      averaged("avg_pool2d_channels_last", {2, 3, 7, 4}, 3, true),
      averaged("avg_pool2d_many_planes", {3, 3, 2, 5}, 2, false),
      averaged("avg_pool2d_many_channels", {2, 16, 2, 4}, 2, true),
      averaged("avg_pool2d_large", {1, 1, 18, 17}, 17, false),
      normalized("normalize", {}),
      normalized("normalize_1", {.p = 1, .dim = 2}),
      normalized("normalize_3_below_eps", {.p = 3, .dim = 0, .eps = 5}),
      normalized("normalize_infinity", {.p = kInf, .dim = 2}),
      distances("cdist", 2),
      distances("cdist_1", 1),
      distances("cdist_3", 3),
      {"unbind",
       {{{2, 3, 4}}},
       [](const Tensors& x) {
         const Tensors layers = unbind(x[0], -2);
         return layers[0] * layers[2];
       },
       [](const Arrays& x) {
         return Array({2, 4}, [&](const Index& i) { return x[0]({i[0], 0, i[1]}) * x[0]({i[0], 2, i[1]}); });
       }},
  };
}

const bool kRegistered = register_cases("ImagesAndDistances", cases);

/// What each tap of a window meets.
Tensors taps_of(const Tensor& x, int64_t rows, int64_t columns, Conv2dOptions o, double filling = 0) {
  const Tensor padded = pad(x, std::vector<int64_t>(4, o.padding), filling);
  const auto along = [&](const Tensor& whole, int dim, int64_t tap, int64_t size) {
    return slice(whole, dim, tap * o.dilation, whole.size(dim) - (size - 1 - tap) * o.dilation, o.stride);
  };
  Tensors taps;
  for (int64_t tap = 0; tap < rows * columns; ++tap)
    taps.push_back(along(along(padded, 2, tap / columns, rows), 3, tap % columns, columns));
  return taps;
}

/// conv2d as one product for each tap.
Tensor by_taps(const Tensor& x, const Tensor& weight, Conv2dOptions o) {
  const Tensors taps = taps_of(x, weight.size(2), weight.size(3), o),
                filters = unbind(reshape(weight, {o.groups, -1, weight.size(1), taps.size()}), -1);
  Tensor out = zeros({}, x.options());
  for (std::size_t tap = 0; tap < taps.size(); ++tap)
    out = out + matmul(filters[tap], reshape(taps[tap], {x.size(0), o.groups, weight.size(1), -1}));
  return reshape(out, {x.size(0), -1, taps[0].size(2), taps[0].size(3)});
}

void expect_same_op(const Tensor& actual, const Tensor& expected, const Tensors& inputs) {
  EXPECT_CLOSE(actual, expected);
  const Tensor seed = randn_like(expected);
  const Tensors found = grad(actual, inputs, {.seed = seed}), wanted = grad(expected, inputs, {.seed = seed});
  for (std::size_t i = 0; i < inputs.size(); ++i) EXPECT_CLOSE(found[i], wanted[i]);
}

TEST_P(Images, ALongSignalIsConvolvedInPieces) {
  const TensorOptions options(DType::f64, device());
  const Tensor x = randn({2, 9, 2061}, options).requires_grad(true),
               weight = randn({10, 9, 3}, options).requires_grad(true);
  const Tensor expected = by_taps(unsqueeze(pad(x, {2, 2}), 2), unsqueeze(weight, 2), {.dilation = 2});
  expect_same_op(conv1d(x, weight, {}, {.padding = 2, .dilation = 2}), squeeze(expected, 2), {x, weight});
}

TEST_P(Images, TooLargeForOneChunkAreConvolvedInSeveral) {
  const int64_t side = device().is_cpu() ? 57 : 353, threads = num_threads();
  set_num_threads(1);
  for (const auto& [batch, groups, stride] :
       {std::array<int64_t, 3>{2, 1, 1}, {7, 1, 2}, {1, 2, 1}, {1, 5, 2}, {1, 8, 1}}) {
    const TensorOptions options(DType::f64, device());
    const int64_t width = groups == 8 ? 1 : 4;
    const Tensor x = randn({batch, groups * width, side, groups == 8 ? 150 : side}, options).requires_grad(true),
                 weight = randn({groups * 3, width, 5, 5}, options).requires_grad(true);
    expect_same_op(conv2d(x, weight, {}, {stride, 2, groups}), by_taps(x, weight, {stride, 2, groups}), {x, weight});
  }
  set_num_threads(static_cast<int>(threads));
}

TEST_P(Images, WithManyChannelsAreConvolvedInEveryPrecision) {
  for (const Conv2dOptions options :
       {Conv2dOptions{1, 1, 1, 1}, {2, 0, 1, 1}, {1, 3, 2, 2}, {1, 5, 2, 1}, {2, 1, 2, 1}}) {
    // Sums of such whole numbers are exact in any order, and with TF32 too.
    const auto drawn = [](const Shape& shape) {
      return to(randint(-2, 3, shape), {DType::f64, device()}).requires_grad(true);
    };
    const Tensors exact{drawn({2, 48, 17, 21}), drawn({80, 48 / options.groups, 3, 4}), drawn({80})};
    const Tensor expected = by_taps(exact[0], exact[1], options) + reshape(exact[2], {-1, 1, 1}),
                 seed = detach(drawn(expected.shape()));
    const Tensors wanted = grad(expected, exact, {.seed = seed});
    for (const auto& [dtype, tf32] :
         {std::pair{DType::f32, false}, {DType::f32, true}, {DType::f16, false}, {DType::bf16, false}}) {
      set_allow_tf32(tf32);
      const Tensor out = conv2d(to(exact[0], dtype), to(exact[1], dtype), to(exact[2], dtype), options);
      const Tensors found = grad(out, exact, {.seed = to(seed, dtype)});
      set_allow_tf32(false);
      EXPECT_CLOSE(out, to(expected, dtype));
      for (int i = 0; i < 3; ++i) EXPECT_CLOSE(to(found[i], dtype), to(wanted[i], dtype));
    }
  }
}

TEST_P(Images, ShareTheGradientOfAMaximumAmongItsTies) {
  for (const bool has_channels_last : {false, true}) {
    for (const auto& [size, stride, padding] :
         {std::array<int64_t, 3>{2, 2, 0}, {3, 2, 1}, {5, 1, 2}, {6, 2, 1}, {2, 3, 1}}) {
      const Tensor draws =
          to(randint(0, 40, {3, stride == 2 ? 32 : 3, 6, size == 3 ? 19 : 41}), {DType::f32, device()});
      const Tensor x = where(eq(draws, 0), kNaN, floor(draws / 8)).requires_grad(true);
      expect_same_op(max_pool2d(laid_out(x, has_channels_last), size, {stride, padding}),
                     amax(stack(taps_of(x, size, size, {stride, padding}, -kInf)), 0), {x});
    }
  }
}

TEST_P(Images, TakeMemoryThatFollowsTheirSize) {
  const int64_t side = device().is_cpu() ? 384 : 1024, threads = num_threads();
  set_num_threads(1);
  const Tensor x = randn({1, 4, side, side}, device()).requires_grad(true),
               weight = randn({4, 4, 5, 5}, device()).requires_grad(true);
  for (const bool pools : {false, true}) {
    reset_peak_memory(device());
    const int64_t before = memory_stats(device()).allocated;
    grad(sum(pools ? max_pool2d(x, 13, {.stride = 1}) : conv2d(x, weight)), {x, weight});
    EXPECT_LT(memory_stats(device()).peak - before, 10 * 4 * x.numel());
  }
  set_num_threads(static_cast<int>(threads));
}

TEST_P(Images, KeepWhatAWeightOfZeroHidesOut) {
  const Tensor x = constant({1, kNaN, 3, kInf}, {1, 1, 4});
  for (const Interpolation mode : {Interpolation::linear, Interpolation::cubic})
    EXPECT_CLOSE(interpolate(x, {4}, {mode}), {1, kNaN, 3, kInf});
  EXPECT_CLOSE(interpolate(to(constant({1, 2, 3}, {1, 1, 3}), DType::i64), {5}), {1, 1, 2, 2, 3});
}

TEST(Arguments, OfOpsOnImagesAndDistancesAreChecked) {
  const Tensor x = ones({1, 2, 5});
  EXPECT_REFUSED(conv1d(x, ones({2, 2, 3}), {}, {.dilation = 3}), "conv1d", "[2, 2, 3]", "dilation 3");
  EXPECT_REFUSED(conv1d(x, ones({2, 2, 3}), {}, {.stride = 0}), "stride");
  EXPECT_REFUSED(conv2d(x, ones({2, 2, 3})), "[B, channels, rows, columns]");
  EXPECT_REFUSED(interpolate(x, {3, 3}), "[1, 2, 5]", "[3, 3]");
  EXPECT_REFUSED(interpolate(x, {0}), "size");
  EXPECT_REFUSED(interpolate(x, {3}, {.align_corners = true}), "align_corners");
  EXPECT_REFUSED(normalize(x, {.p = 0}), "positive");
  EXPECT_REFUSED(cdist(x, ones({2, 4})), "[1, 2, 5]", "[2, 4]");
  EXPECT_REFUSED(unbind(x, 3), "dim 3");
}

TEST_P(Distances, BetweenNearPointsFarFromTheOriginKeepTheirDigits) {
  const Tensor a = learnable({4096, 4096, 4096, 4096.5}, {2, 2});
  for (const double p : {2.0, 1.0, 3.0, 0.5, kInf}) {
    const Tensor found = cdist(a, a, p);
    EXPECT_CLOSE(found, {0, 0.5, 0.5, 0});
    EXPECT_CLOSE(grad(sum(found), {a})[0], {0, -2, 0, 2});
  }
  EXPECT_CLOSE(cdist(constant({3e30, 4e30}, {1, 2}), constant({0, 0}, {1, 2})), {5e30});
}

TEST_P(Distances, AVectorOfZerosIsNormalizedToZeros) {
  const Tensor x = learnable({0, 0, 0, 3}, {2, 2}), out = normalize(x, {.eps = 0.5});
  EXPECT_CLOSE(out, {0, 0, 0, 1});
  EXPECT_CLOSE(grad(sum(out), {x})[0], {2, 2, 1.0 / 3, 0});
}

}  // namespace
}  // namespace lacuna::test
