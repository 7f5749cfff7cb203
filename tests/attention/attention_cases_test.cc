// Every route of attention against the formula, written out in loops.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

/// Whether query i may attend to key j, in matrix p of the pattern.
using Rule = bool (*)(int64_t p, int64_t i, int64_t j);

/// Slopes are inputs times this, which keeps their gradients near the size of the others.
constexpr double kSlopeUnit = 1.0 / 64;

/// A selection with padding, repeats, empty rows, and a block that all the other rows take.
struct Choice {
  BlockSelectionOptions options = {};
  int64_t listed = 0;  ///< 0 for ranges.
  Index matrices = {};

  int64_t block(int64_t matrix, int64_t list, int64_t slot, int64_t keys) const {
    if (list % 11 == 2 || (list + slot) % 7 == 6) return -1;
    return slot == 1 ? 0 : (list * 13 + slot * slot * 7 + matrix * (slot + 1)) % ((keys - 1) / options.block_size + 1);
  }

  /// Documents of 150 tokens, with some ranges that are far off, backwards or beyond the ends.
  static std::array<int64_t, 2> range(int64_t matrix, int64_t i) {
    if (i < 60 && i % 9 == 4) return {i * 37 % 301 - 20, i * i % 433};
    return {i / 150 * 150 + matrix, i + 1 + 70 * matrix};
  }

  bool has(int64_t matrix, int64_t i, int64_t j, int64_t keys, int64_t offset) const {
    if (listed == 0) return range(matrix, i)[0] <= j && j < range(matrix, i)[1];
    for (int64_t slot = 0; slot < listed; ++slot) {
      if (block(matrix, i / options.queries, slot, keys) == j / options.block_size)
        return !options.causal || j <= i + offset;
    }
    return false;
  }

  Selection selection(int64_t queries, int64_t keys, Device device) const {
    Index shape = matrices;
    shape.insert(shape.end(), {(queries - 1) / options.queries + 1, listed == 0 ? 2 : listed});
    const Array values(shape, [&](const Index& at) {
      const int64_t matrix = matrices.empty() ? 0 : at[0] * 2 + at[1], list = at.end()[-2];
      return static_cast<double>(listed == 0 ? range(matrix, list).at(at.back())
                                             : block(matrix, list, at.back(), keys));
    });
    const Tensor x = to(tensor(values.values, shape), {DType::i32, device});
    return listed == 0 ? Selection::ranges(select(x, -1, 0), select(x, -1, 1)) : Selection::blocks(x, options);
  }
};

struct Setting {
  std::string name;
  Rule rule = nullptr;
  int64_t queries, keys;
  int64_t width = 16, value_width = width;
  int64_t batch = 1, heads = 2, key_heads = heads;
  Index pattern_batch = {};
  std::optional<Shape> bias = {};
  std::optional<Shape> entry_bias_batch = {};
  std::optional<double> scale = {};
  double dropout = 0;
  std::optional<Shape> mask = {};
  double softcap = 0;
  bool alibi = false;
  std::optional<int64_t> radius = {};  ///< Of a relative bias.
  bool sinks = false;
  std::optional<int64_t> query_offset = {};
  bool with_lse = false;              ///< As a further column of the result, with 0 for -inf.
  std::optional<Choice> choice = {};  ///< In place of the rule.
  bool is_on_a_grid = false;          ///< The pattern is built as runs, in which the grid shows.

  /// It hides the first row, most of the second tile of 64 keys, all of the third, and a scattering of the others.
  static Array mask_values(const Shape& shape) {
    return {Index(shape.begin(), shape.end()), [&](const Index& at) {
              const int64_t j = at.back(), i = at.size() > 1 ? at.end()[-2] : 0,
                            sum = std::reduce(at.begin(), at.end());
              const bool is_hidden =
                  (j >= 66 + at[0] % 3 && j < 192) || ((j >= 32 || shape[-1] == 1) && (sum * 7 + i * j) % 5 == 0);
              return is_hidden || (i == 0 && at.size() > 1 && shape[-2] > 1) ? 0 : 1;
            }};
  }

  Array pattern() const {
    if (choice) {
      return {{batch, heads, queries, keys}, [&](const Index& at) {
                const Index& own = choice->matrices;
                const int64_t matrix = own.empty() ? 0 : at[0] % own[0] * 2 + at[1] / (heads / own[1]);
                return choice->has(matrix, at[2], at[3], keys, query_offset.value_or(keys - queries)) ? 1 : 0;
              }};
    }
    Index shape = pattern_batch;
    shape.insert(shape.end(), {queries, keys});
    return {shape,
            [&](const Index& i) { return rule(i.size() == 2 ? 0 : i[0] * 5 + i[1], i.end()[-2], i.back()) ? 1 : 0; }};
  }
};

/// The tables that follow q, k and v among a case's inputs. Those that it lacks are null.
template <class T>
struct Tables {
  Tables(const Setting& s, const std::vector<T>& inputs) {
    std::size_t next = 3;
    const auto take = [&](bool is_given) { return is_given ? &inputs[next++] : nullptr; };
    bias = take(s.bias.has_value()), entry_bias = take(s.entry_bias_batch.has_value());
    slopes = take(s.alibi), relative = take(s.radius.has_value()), sinks = take(s.sinks);
  }

  const T *bias, *entry_bias, *slopes, *relative, *sinks;
};

/// With -inf outside the pattern and the mask.
Array scores_of(const Setting& s, const Arrays& x) {
  const Tables tables(s, x);
  const Array pattern = s.pattern(), mask = s.mask ? Setting::mask_values(*s.mask) : Array({}, std::vector{1.0});
  Array entry_numbers = pattern;
  double count = 0;
  for (double& value : entry_numbers.values) value = value == 0 ? -1 : count++;
  return {{s.batch, s.heads, s.queries, s.keys}, [&](const Index& at) {
            if (pattern(at) == 0 || mask(at) == 0) return -kInf;
            const int64_t b = at[0], h = at[1], key_head = h / (s.heads / s.key_heads);
            const int64_t distance = at[3] - at[2] - s.query_offset.value_or(s.keys - s.queries);
            const double* q = x[0].values.data() + ((b * s.heads + h) * s.queries + at[2]) * s.width;
            const double* k = x[1].values.data() + ((b * s.key_heads + key_head) * s.keys + at[3]) * s.width;
            double score = 0;
            for (int64_t d = 0; d < s.width; ++d) score += q[d] * k[d];
            score *= s.scale.value_or(1 / std::sqrt(std::max<int64_t>(s.width, 1)));
            if (s.softcap != 0) score = s.softcap * std::tanh(score / s.softcap);
            if (s.bias) score += (*tables.bias)(at);
            if (s.entry_bias_batch) score += (*tables.entry_bias)({b, h, static_cast<int64_t>(entry_numbers(at))});
            if (s.alibi) score -= kSlopeUnit * tables.slopes->values[h] * static_cast<double>(std::abs(distance));
            if (s.radius) score += (*tables.relative)({h, std::clamp(distance, -*s.radius, *s.radius) + *s.radius});
            return score;
          }};
}

double log_sum_or_zero(const std::vector<double>& scores) {
  double sum = 0;
  for (const double score : scores) sum += std::exp(score);
  return sum == 0 ? 0 : std::log(sum);
}

Array formula(const Setting& s, const Arrays& x) {
  const Array scores = scores_of(s, x);
  const std::vector<double> kept = dropout(ones(scores.shape, DType::f64), s.dropout).to_vector<double>();
  const int64_t rows = s.batch * s.heads * s.queries, keys = s.keys, width = s.value_width,
                pitch = width + (s.with_lse ? 1 : 0);
  std::vector<double> out(rows * pitch);
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<double> own(scores.values.begin() + row * keys, scores.values.begin() + (row + 1) * keys);
    if (s.sinks) own.push_back(Tables(s, x).sinks->values[row / s.queries % s.heads]);
    const std::vector<double> weights = softmax_of(own);
    const double* v = x[2].values.data() + row / s.queries / (s.heads / s.key_heads) * keys * width;
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t d = 0; d < width && weights[j] != 0; ++d)
        out[row * pitch + d] += weights[j] * kept[row * keys + j] * v[j * width + d];
    }
    if (s.with_lse) out[row * pitch + width] = log_sum_or_zero(own);
  }
  return {with(scores.shape, 3, pitch), out};
}

std::vector<Input> inputs_of(const Setting& s) {
  std::vector<Input> inputs{{{s.batch, s.heads, s.queries, s.width}, -1.5, 1.5},
                            {{s.batch, s.key_heads, s.keys, s.width}, -1.5, 1.5},
                            {{s.batch, s.key_heads, s.keys, s.value_width}}};
  if (s.bias) inputs.push_back({*s.bias});
  if (s.entry_bias_batch) {
    inputs.push_back({*s.entry_bias_batch});
    inputs.back().shape.push_back(static_cast<int64_t>(total(s.pattern().values)));
  }
  if (s.alibi) inputs.push_back({{s.heads}, 0.5, 3});
  if (s.radius) inputs.push_back({{s.heads, 2 * *s.radius + 1}});
  if (s.sinks) inputs.push_back({{s.heads}, 0, 4});
  return inputs;
}

AttentionOptions options_of(const Setting& s, const Tensors& x) {
  const auto given = [](const Tensor* table) { return table == nullptr ? Tensor() : *table; };
  const Tables tables(s, x);
  return {.scale = s.scale,
          .bias = given(tables.bias),
          .entry_bias = given(tables.entry_bias),
          .dropout = s.dropout,
          .mask = s.mask ? to(tensor(Setting::mask_values(*s.mask).values, *s.mask), {DType::boolean, x[0].device()})
                         : Tensor(),
          .softcap = s.softcap,
          .alibi_slopes = s.alibi ? *tables.slopes * kSlopeUnit : Tensor(),
          .relative_bias = given(tables.relative),
          .sinks = given(tables.sinks),
          .query_offset = s.with_lse ? s.query_offset.value_or(s.keys - s.queries) : s.query_offset};
}

Tensor beside_lse(const AttentionResult& result) {
  return cat({result.out, unsqueeze(to(where(isfinite(result.lse), result.lse, 0), result.out.dtype()), -1)}, -1);
}

OpCase case_for(const Setting& s) {
  const auto op = [s, pattern = std::make_shared<std::optional<Pattern>>()](const Tensors& x) {
    if (s.choice) {
      const Selection selection = s.choice->selection(s.queries, s.keys, x[0].device());
      return s.with_lse ? beside_lse(attention_with_lse(x[0], x[1], x[2], selection, options_of(s, x)))
                        : attention(x[0], x[1], x[2], selection, options_of(s, x));
    }
    if (!pattern->has_value() && s.is_on_a_grid) {
      const Tensor dense = tensor(s.pattern().values, s.pattern().shape) > 0;
      *pattern =
          patterns::from_rule(s.queries, s.keys, [&](const Tensor& i, const Tensor& j) { return take(dense, {i, j}); });
    }
    if (!pattern->has_value()) *pattern = Pattern::from_dense(tensor(s.pattern().values, s.pattern().shape));
    if (s.with_lse) return beside_lse(attention_with_lse(x[0], x[1], x[2], **pattern, options_of(s, x)));
    return attention(x[0], x[1], x[2], **pattern, options_of(s, x));
  };
  return {s.name, inputs_of(s), op, [s](const Arrays& x) { return formula(s, x); }, true};
}

/// The keys in three parts. The first rows have nothing in the second, and no row has anything in the third.
OpCase merging_case(const Setting& s) {
  const auto op = [s](const Tensors& x) {
    const Pattern whole = Pattern::from_dense(tensor(s.pattern().values, s.pattern().shape));
    std::vector<AttentionResult> parts;
    for (const auto& [begin, end] : {std::pair<int64_t, int64_t>(0, 9), {9, s.queries}, {s.queries, s.keys}})
      parts.push_back(attention_with_lse(x[0], slice(x[1], 2, begin, end), slice(x[2], 2, begin, end),
                                         slice(whole, 1, begin, end)));
    return beside_lse(merge_attention(parts));
  };
  return {s.name, inputs_of(s), op, [s](const Arrays& x) { return formula(s, x); }};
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
bool band_with_strays(int64_t /*p*/, int64_t i, int64_t j) {
  return (i < 100 && j < 64) || (i > 40 && (i * 79 + j * j) % 397 == 0);
}

bool dilated(int64_t /*p*/, int64_t i, int64_t j) { return (i - j) % 3 == 0 && std::abs(i - j) <= 60; }
bool axial(int64_t /*p*/, int64_t i, int64_t j) { return i / 10 == j / 10 || i % 10 == j % 10; }
bool shifted_windows(int64_t /*p*/, int64_t i, int64_t j) {
  return (i / 14 + 3) / 7 == (j / 14 + 3) / 7 && (i % 14 + 3) / 7 == (j % 14 + 3) / 7;
}
bool neighbours_in_space(int64_t /*p*/, int64_t i, int64_t j) {
  return std::abs(i / 63 - j / 63) <= 1 && std::abs(i / 9 % 7 - j / 9 % 7) <= 2 && std::abs(i % 9 - j % 9) <= 2;
}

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
      {.name = "grouped_alike", .rule = causal, .queries = 135, .keys = 140, .width = 40, .heads = 4, .key_heads = 1},
      {.name = "grouped_with_options",
       .rule = causal,
       .queries = 70,
       .keys = 130,
       .width = 72,
       .batch = 2,
       .heads = 6,
       .key_heads = 2,
       .mask = Shape(2, 1, 70, 130),
       .softcap = 2,
       .sinks = true},
      {.name = "narrow_heads",
       .rule = hubs,
       .queries = 70,
       .keys = 45,
       .width = 8,
       .value_width = 20,
       .heads = 11,
       .entry_bias_batch = Shape(),
       .dropout = 0.2,
       .sinks = true,
       .with_lse = true},
      {.name = "width_96", .rule = causal, .queries = 200, .keys = 195, .width = 96, .value_width = 88, .heads = 1},
      {.name = "pattern_per_sample", .rule = scattered, .queries = 33, .keys = 40, .batch = 3, .pattern_batch = {3, 1}},
      {.name = "negative_scale", .rule = window, .queries = 40, .keys = 40, .scale = -0.3},
      {.name = "zero_scale", .rule = window, .queries = 40, .keys = 40, .scale = 0},
      {.name = "bias", .rule = causal, .queries = 135, .keys = 135, .batch = 2, .bias = Shape(1, 2, 135, 135)},
      {.name = "bias_of_many", .rule = causal, .queries = 67, .keys = 21, .batch = 20, .bias = Shape(1, 2, 67, 21)},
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
      {.name = "very_wide", .rule = window, .queries = 20, .keys = 20, .width = 300, .value_width = 520},
      {.name = "entry_bias",
       .rule = scattered,
       .queries = 30,
       .keys = 45,
       .batch = 2,
       .bias = Shape(45),
       .entry_bias_batch = Shape(1, 2),
       .dropout = 0.2},
      {.name = "entry_bias_per_head",
       .rule = window,
       .queries = 30,
       .keys = 30,
       .batch = 2,
       .pattern_batch = {1, 2},
       .entry_bias_batch = Shape()},
      {.name = "hubs",
       .rule = hubs,
       .queries = 560,
       .keys = 540,
       .width = 8,
       .value_width = 24,
       .pattern_batch = {1, 2},
       .entry_bias_batch = Shape()},
      {.name = "hubs_in_runs",
       .rule = window_with_hubs,
       .queries = 560,
       .keys = 560,
       .width = 8,
       .heads = 1,
       .dropout = 0.1},
      {.name = "alibi_with_dropout",
       .rule = window,
       .queries = 70,
       .keys = 70,
       .width = 56,
       .dropout = 0.2,
       .alibi = true},
      {.name = "wide_alibi", .rule = window, .queries = 70, .keys = 70, .width = 96, .heads = 6, .alibi = true},
      {.name = "wide_relative_bias", .rule = causal, .queries = 135, .keys = 135, .width = 72, .radius = 9},
      {.name = "wide_bias", .rule = causal, .queries = 135, .keys = 140, .width = 104, .bias = Shape(135, 140)},
      {.name = "wide_dropout", .rule = causal, .queries = 70, .keys = 70, .width = 72, .dropout = 0.2},
      {.name = "widest_dropout",
       .rule = causal,
       .queries = 70,
       .keys = 70,
       .width = 136,
       .key_heads = 1,
       .dropout = 0.2},
      {.name = "wide_with_a_cap", .rule = causal, .queries = 70, .keys = 70, .width = 160, .heads = 1, .softcap = 2},
      {.name = "width_136", .rule = causal, .queries = 70, .keys = 75, .width = 136, .value_width = 24, .heads = 1},
      {.name = "width_256", .rule = causal, .queries = 200, .keys = 195, .width = 256, .heads = 1},
      {.name = "wide_with_options",
       .rule = causal,
       .queries = 70,
       .keys = 70,
       .width = 192,
       .value_width = 128,
       .bias = Shape(70),
       .softcap = 2,
       .radius = 5},
      {.name = "shared_bias", .rule = everything, .queries = 70, .keys = 131, .batch = 5, .bias = Shape(1, 2, 70, 131)},
      {.name = "mixed",
       .rule = band_with_strays,
       .queries = 150,
       .keys = 700,
       .heads = 1,
       .sinks = true,
       .with_lse = true},
      {.name = "dilated_grid",
       .rule = dilated,
       .queries = 210,
       .keys = 210,
       .width = 64,
       .key_heads = 1,
       .is_on_a_grid = true},
      {.name = "ragged_grid",
       .rule = dilated,
       .queries = 100,
       .keys = 100,
       .heads = 1,
       .mask = Shape(100, 1),
       .is_on_a_grid = true},
      {.name = "axial_grid",
       .rule = axial,
       .queries = 240,
       .keys = 240,
       .heads = 1,
       .sinks = true,
       .with_lse = true,
       .is_on_a_grid = true},
      {.name = "window_grid",
       .rule = shifted_windows,
       .queries = 154,
       .keys = 154,
       .width = 32,
       .batch = 2,
       .heads = 1,
       .mask = Shape(2, 1, 1, 154),
       .softcap = 2,
       .is_on_a_grid = true},
      {.name = "space_grid",
       .rule = neighbours_in_space,
       .queries = 252,
       .keys = 252,
       .width = 72,
       .heads = 1,
       .is_on_a_grid = true},
      {.name = "softcap", .rule = causal, .queries = 131, .keys = 131, .width = 128, .heads = 1, .softcap = 1.5},
      {.name = "alibi", .rule = everything, .queries = 70, .keys = 141, .width = 64, .alibi = true},
      {.name = "relative_bias", .rule = everything, .queries = 135, .keys = 150, .width = 40, .radius = 37},
      {.name = "relative_bias_of_one", .rule = window, .queries = 40, .keys = 40, .radius = 0, .with_lse = true},
      {.name = "far_offset",
       .rule = window,
       .queries = 40,
       .keys = 40,
       .radius = 3,
       .query_offset = int64_t{1} << 40,
       .with_lse = true},
      {.name = "sinks", .rule = blocks, .queries = 140, .keys = 135, .width = 48, .sinks = true},
      {.name = "sinks_alone", .rule = nothing, .queries = 5, .keys = 4, .sinks = true, .with_lse = true},
      {.name = "mask_of_keys",
       .rule = everything,
       .queries = 135,
       .keys = 230,
       .width = 40,
       .batch = 2,
       .heads = 1,
       .mask = Shape(2, 1, 1, 230)},
      {.name = "mask_of_queries", .rule = causal, .queries = 135, .keys = 135, .mask = Shape(135, 1)},
      {.name = "mask_of_pairs",
       .rule = causal,
       .queries = 210,
       .keys = 200,
       .width = 40,
       .mask = Shape(1, 2, 210, 200)},
      {.name = "mask_and_patterns",
       .rule = window,
       .queries = 80,
       .keys = 80,
       .batch = 2,
       .pattern_batch = {1, 2},
       .bias = Shape(80, 80),
       .mask = Shape(2, 1, 1, 80)},
      {.name = "lse", .rule = window, .queries = 70, .keys = 75, .width = 40, .bias = Shape(70, 1), .with_lse = true},
      {.name = "decoding",
       .rule = everything,
       .queries = 2,
       .keys = 600,
       .width = 64,
       .batch = 2,
       .heads = 4,
       .key_heads = 2,
       .dropout = 0.1,
       .mask = Shape(2, 1, 1, 600),
       .softcap = 3,
       .with_lse = true},
      {.name = "every_option",
       .rule = causal,
       .queries = 133,
       .keys = 140,
       .width = 72,
       .value_width = 40,
       .key_heads = 1,
       .bias = Shape(133, 140),
       .dropout = 0.2,
       .mask = Shape(133, 140),
       .softcap = 2,
       .alibi = true,
       .radius = 20,
       .sinks = true,
       .query_offset = -3,
       .with_lse = true},
      {.name = "every_option_on_hubs",
       .rule = hubs,
       .queries = 300,
       .keys = 560,
       .width = 8,
       .entry_bias_batch = Shape(),
       .mask = Shape(560),
       .softcap = 2,
       .alibi = true,
       .radius = 9,
       .sinks = true,
       .with_lse = true},
      {.name = "every_option_very_wide",
       .rule = window,
       .queries = 20,
       .keys = 40,
       .width = 300,
       .mask = Shape(20, 40),
       .softcap = 2,
       .alibi = true,
       .radius = 9,
       .sinks = true},
  };
  std::vector<OpCase> all{
      merging_case({.name = "merged", .rule = causal, .queries = 20, .keys = 25, .with_lse = true})};
  for (const Setting& setting : settings) all.push_back(case_for(setting));
  return all;
}

std::vector<OpCase> selection_cases() {
  const auto with_options = [](Setting s) {
    s.name += "_with_options", s.bias = Shape(s.queries, s.keys), s.mask = Shape(1, s.heads, 1, s.keys),
                               s.dropout = 0.2;
    s.softcap = 2, s.alibi = s.sinks = s.with_lse = true, s.radius = 20, s.query_offset = -3;
    return s;
  };
  const Setting ranges{
      .name = "ranges", .queries = 210, .keys = 205, .width = 40, .choice = Choice{.matrices = {1, 2}}};
  const Setting by_token{.name = "blocks_by_token",
                         .queries = 75,
                         .keys = 150,
                         .width = 72,
                         .value_width = 40,
                         .heads = 4,
                         .key_heads = 2,
                         .choice = Choice{{24, 1, true}, 4, {1, 2}}};
  const Setting tiles{.name = "whole_tiles",
                      .queries = 270,
                      .keys = 300,
                      .width = 40,
                      .key_heads = 1,
                      .choice = Choice{{128, 128, true}, 3}};
  const std::vector<Setting> settings{
      ranges,
      with_options(ranges),
      by_token,
      with_options(by_token),
      tiles,
      with_options(tiles),
      {.name = "long_ranges", .queries = 460, .keys = 400, .width = 64, .heads = 1, .choice = Choice{}},
      {.name = "one_range",
       .queries = 1,
       .keys = 300,
       .batch = 2,
       .heads = 4,
       .key_heads = 1,
       .choice = Choice{.matrices = {2, 2}}},
      {.name = "single_keys", .queries = 300, .keys = 90, .width = 8, .choice = Choice{{}, 11}},
      {.name = "keys_of_many_heads",
       .queries = 14,
       .keys = 170,
       .width = 72,
       .value_width = 24,
       .heads = 70,
       .key_heads = 1,
       .sinks = true,
       .query_offset = 100,
       .with_lse = true,
       .choice = Choice{{1, 1, true}, 150}},
      {.name = "keys_in_fours",
       .queries = 23,
       .keys = 150,
       .width = 256,
       .heads = 6,
       .key_heads = 2,
       .choice = Choice{{4, 1, true}, 20, {1, 2}}},
      {.name = "keys_of_half_a_group",
       .queries = 40,
       .keys = 99,
       .width = 64,
       .batch = 2,
       .heads = 8,
       .key_heads = 1,
       .choice = Choice{{1, 3}, 70, {2, 2}}},
      {.name = "small_blocks",
       .queries = 50,
       .keys = 47,
       .batch = 2,
       .heads = 6,
       .key_heads = 3,
       .bias = Shape(47),
       .choice = Choice{{3, 4, true}, 5, {2, 2}}},
      {.name = "long_blocks", .queries = 100, .keys = 330, .width = 128, .heads = 1, .choice = Choice{{150, 3}, 2}},
      {.name = "block_of_all",
       .queries = 330,
       .keys = 70,
       .heads = 4,
       .key_heads = 1,
       .dropout = 0.1,
       .softcap = 3,
       .choice = Choice{{16}, 3}},
      {.name = "more_queries_than_keys",
       .queries = 90,
       .keys = 40,
       .batch = 2,
       .bias = Shape(2, 1, 1, 40),
       .choice = Choice{{8, 1, true}, 9, {1, 2}}},
      {.name = "tiles_of_16",
       .queries = 100,
       .keys = 107,
       .batch = 2,
       .heads = 4,
       .mask = Shape(2, 1, 1, 107),
       .choice = Choice{{32, 16, true}, 3, {1, 2}}},
      {.name = "tiles_of_64", .queries = 200, .keys = 200, .width = 128, .heads = 1, .choice = Choice{{64, 64}, 2}},
      {.name = "one_block", .queries = 20, .keys = 30, .choice = Choice{{1000, 1000}, 2}},
      {.name = "very_wide", .queries = 20, .keys = 40, .width = 300, .heads = 1, .choice = Choice{{8, 1, true}, 3}},
  };
  std::vector<OpCase> all;
  std::ranges::transform(settings, std::back_inserter(all), case_for);
  return all;
}

const bool kRegistered = register_cases("AttentionCases", cases) && register_cases("SelectionCases", selection_cases);

}  // namespace
}  // namespace lacuna::test
