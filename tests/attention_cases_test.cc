// Every attention kernel against the formula, written out in loops.

#include <cmath>
#include <optional>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

/// Whether query i may attend to key j, in matrix p of the pattern.
using Rule = bool (*)(int64_t p, int64_t i, int64_t j);

struct Setting {
  std::string name;
  Rule rule;
  int64_t queries, keys;
  int64_t width = 16, value_width = width;
  int64_t batch = 1, heads = 2, key_heads = heads;
  Index pattern_batch = {};
  std::optional<Shape> bias = {};
  std::optional<Shape> entry_bias_batch = {};
  std::optional<double> scale = {};
  double dropout = 0;
  bool rows_only = false;

  Array mask() const {
    Index shape = pattern_batch;
    shape.insert(shape.end(), {queries, keys});
    return {shape,
            [&](const Index& i) { return rule(i.size() == 2 ? 0 : i[0] * 5 + i[1], i.end()[-2], i.back()) ? 1 : 0; }};
  }
};

/// The scores with both biases, and -inf outside the pattern.
Array scores_of(const Setting& setting, const Arrays& x) {
  const Array mask = setting.mask();
  Array entry_numbers = mask;
  double count = 0;
  for (double& value : entry_numbers.values) value = value == 0 ? -1 : count++;
  return {{setting.batch, setting.heads, setting.queries, setting.keys}, [&](const Index& at) {
            if (mask(at) == 0) return -kInf;
            const int64_t b = at[0], h = at[1], key_head = h / (setting.heads / setting.key_heads);
            const double* q = x[0].values.data() + ((b * setting.heads + h) * setting.queries + at[2]) * setting.width;
            const double* k =
                x[1].values.data() + ((b * setting.key_heads + key_head) * setting.keys + at[3]) * setting.width;
            double score = 0;
            for (int64_t d = 0; d < setting.width; ++d) score += q[d] * k[d];
            score *= setting.scale.value_or(1 / std::sqrt(std::max<int64_t>(setting.width, 1)));
            if (setting.bias) score += x[3](at);
            return setting.entry_bias_batch ? score + x.back()({b, h, static_cast<int64_t>(entry_numbers(at))}) : score;
          }};
}

Array formula(const Setting& setting, const Arrays& x) {
  const Array scores = scores_of(setting, x);
  const std::vector<double> kept = dropout(ones(scores.shape, DType::f64), setting.dropout).to_vector<double>();
  const int64_t rows = setting.batch * setting.heads * setting.queries, keys = setting.keys,
                width = setting.value_width;
  std::vector<double> out(rows * width);
  for (int64_t row = 0; row < rows; ++row) {
    const std::vector<double> weights =
        softmax_of({scores.values.begin() + row * keys, scores.values.begin() + (row + 1) * keys});
    const double* v = x[2].values.data() + row / setting.queries / (setting.heads / setting.key_heads) * keys * width;
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t d = 0; d < width && weights[j] != 0; ++d)
        out[row * width + d] += weights[j] * kept[row * keys + j] * v[j * width + d];
    }
  }
  return {with(scores.shape, 3, width), out};
}

OpCase case_for(const Setting& s, AttentionKernel kernel) {
  std::vector<Input> inputs{{{s.batch, s.heads, s.queries, s.width}, -1.5, 1.5},
                            {{s.batch, s.key_heads, s.keys, s.width}, -1.5, 1.5},
                            {{s.batch, s.key_heads, s.keys, s.value_width}}};
  if (s.bias) inputs.push_back({*s.bias});
  if (s.entry_bias_batch) {
    inputs.push_back({*s.entry_bias_batch});
    inputs.back().shape.push_back(static_cast<int64_t>(total(s.mask().values)));
  }
  const auto op = [s, kernel, pattern = std::make_shared<std::optional<Pattern>>()](const Tensors& x) {
    if (!pattern->has_value()) *pattern = Pattern::from_dense(tensor(s.mask().values, s.mask().shape));
    return attention(x[0], x[1], x[2], **pattern,
                     {s.scale, s.bias ? x[3] : Tensor(), s.entry_bias_batch ? x.back() : Tensor(), s.dropout,
                      runnable(kernel, x[0])});
  };
  return {printed(s.name, "_", kernel), inputs, op, [s](const Arrays& x) { return formula(s, x); }};
}

bool everything(int64_t /*p*/, int64_t /*i*/, int64_t /*j*/) { return true; }
bool nothing(int64_t /*p*/, int64_t /*i*/, int64_t /*j*/) { return false; }
bool causal(int64_t /*p*/, int64_t i, int64_t j) { return j <= i; }
bool window(int64_t p, int64_t i, int64_t j) { return j <= i && i - j < 20 + 9 * p; }
/// With empty rows and columns.
bool scattered(int64_t p, int64_t i, int64_t j) {
  return i % 7 != 3 && j % 11 != 5 && (i * 31 + j * j * 17 + p * 3) % 13 < 2;
}
/// Whole rows and columns of tiles are empty, and neighbouring rows of tiles share few.
bool blocks(int64_t /*p*/, int64_t i, int64_t j) { return i / 64 != 1 && j / 64 != 2 && (i / 64 + j / 64) % 2 == 0; }
/// Rows and columns long enough for a GPU to split.
bool hubs(int64_t p, int64_t i, int64_t j) { return i == j || i == 3 + p || j == 1 || (j == 9 && i % 2 == 0); }
bool window_with_hubs(int64_t p, int64_t i, int64_t j) { return hubs(p, i, j) || std::abs(i - j) < 12; }

std::vector<OpCase> cases() {
  const std::vector<Setting> settings{
      {.name = "causal_63", .rule = causal, .queries = 63, .keys = 63, .width = 32},
      {.name = "causal_64", .rule = causal, .queries = 64, .keys = 64, .width = 64},
      {.name = "causal_65", .rule = causal, .queries = 65, .keys = 65, .width = 128},
      {.name = "causal_long", .rule = causal, .queries = 330, .keys = 330, .width = 64, .heads = 1},
      {.name = "wide_and_long", .rule = everything, .queries = 200, .keys = 270, .width = 128, .heads = 1},
      {.name = "long_with_bias",
       .rule = window_with_hubs,
       .queries = 400,
       .keys = 400,
       .width = 32,
       .heads = 1,
       .bias = Shape(400)},
      {.name = "one_query", .rule = everything, .queries = 1, .keys = 150, .batch = 3},
      {.name = "one_key", .rule = everything, .queries = 17, .keys = 1, .bias = Shape(17, 1)},
      {.name = "odd_widths", .rule = window, .queries = 70, .keys = 45, .width = 5, .value_width = 72},
      {.name = "no_width", .rule = causal, .queries = 5, .keys = 5, .width = 0, .value_width = 3},
      {.name = "no_value_width", .rule = causal, .queries = 5, .keys = 5, .value_width = 0},
      {.name = "no_batch", .rule = causal, .queries = 5, .keys = 5, .batch = 0},
      {.name = "no_keys", .rule = causal, .queries = 5, .keys = 0},
      {.name = "no_entries", .rule = nothing, .queries = 5, .keys = 4, .bias = Shape(5, 4)},
      {.name = "scattered", .rule = scattered, .queries = 90, .keys = 131, .width = 40},
      {.name = "blocks", .rule = blocks, .queries = 260, .keys = 200, .heads = 1},
      {.name = "grouped_heads",
       .rule = window,
       .queries = 50,
       .keys = 50,
       .batch = 2,
       .heads = 6,
       .key_heads = 2,
       .pattern_batch = {1, 6}},
      {.name = "pattern_per_sample", .rule = scattered, .queries = 33, .keys = 40, .batch = 3, .pattern_batch = {3, 1}},
      {.name = "negative_scale", .rule = window, .queries = 40, .keys = 40, .scale = -0.3},
      {.name = "zero_scale", .rule = window, .queries = 40, .keys = 40, .scale = 0},
      {.name = "bias", .rule = causal, .queries = 135, .keys = 135, .batch = 2, .bias = Shape(2, 135, 135)},
      {.name = "bias_of_many", .rule = causal, .queries = 67, .keys = 21, .batch = 20, .bias = Shape(2, 67, 21)},
      {.name = "bias_per_key",
       .rule = window,
       .queries = 70,
       .keys = 75,
       .width = 64,
       .batch = 2,
       .bias = Shape(2, 1, 1, 75)},
      {.name = "bias_per_query", .rule = window, .queries = 20, .keys = 20, .bias = Shape(20, 1)},
      {.name = "dropout", .rule = causal, .queries = 130, .keys = 130, .width = 64, .key_heads = 1, .dropout = 0.3},
      {.name = "dropout_and_bias",
       .rule = scattered,
       .queries = 70,
       .keys = 66,
       .width = 128,
       .bias = Shape(1, 2, 70, 66),
       .dropout = 0.5},
      {.name = "very_wide",
       .rule = window,
       .queries = 20,
       .keys = 20,
       .width = 300,
       .value_width = 520,
       .rows_only = true},
      {.name = "entry_bias",
       .rule = scattered,
       .queries = 30,
       .keys = 45,
       .batch = 2,
       .bias = Shape(45),
       .entry_bias_batch = Shape(2),
       .dropout = 0.2,
       .rows_only = true},
      {.name = "entry_bias_per_head",
       .rule = window,
       .queries = 30,
       .keys = 30,
       .batch = 2,
       .pattern_batch = {1, 2},
       .entry_bias_batch = Shape(),
       .rows_only = true},
      {.name = "hubs",
       .rule = hubs,
       .queries = 560,
       .keys = 540,
       .width = 8,
       .value_width = 24,
       .pattern_batch = {1, 2},
       .entry_bias_batch = Shape(),
       .rows_only = true},
      {.name = "hubs_in_runs",
       .rule = window_with_hubs,
       .queries = 560,
       .keys = 560,
       .width = 8,
       .heads = 1,
       .dropout = 0.1,
       .rows_only = true},
  };
  std::vector<OpCase> all;
  for (const Setting& setting : settings) {
    for (const AttentionKernel kernel : kAttentionKernels) {
      if (kernel == AttentionKernel::rows || !setting.rows_only) all.push_back(case_for(setting, kernel));
    }
  }
  return all;
}

const bool kRegistered = register_cases("AttentionCases", cases);

}  // namespace
}  // namespace lacuna::test
