#include "lacuna/sparse/attention/node.h"

#include <algorithm>

#include "lacuna/engine/modes.h"
#include "lacuna/sparse/attention/run/run.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {
namespace {

/// Long enough to go round the kernel's stages several times.
constexpr int64_t kLength = 700;

/// It draws from no generator, so a program's random numbers stay as they are.
Tensor noise(uint64_t key, int64_t width, TensorOptions options) {
  std::vector<double> values(kLength * width);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = 4 * RandomStream{key}.uniform(static_cast<int64_t>(i)) - 2;
  return packed(tensor(values, {kLength, width}), options);
}

/// To within 0.3% of the norm. The two differ only in the order of their float32 sums, and so in rare roundings.
bool agree(const Tensor& found, const Tensor& expected) {
  const std::vector<double> a = found.to_vector<double>(), b = expected.to_vector<double>();
  double errors = 0, squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) errors += (a[i] - b[i]) * (a[i] - b[i]), squares += b[i] * b[i];
  return errors <= 1e-5 * squares;
}

/// The computed variant has a kernel for each term.
bool agrees_with_two_passes(const Pattern& pattern, Variant variant, Terms term, int64_t width, TensorOptions options) {
  AttentionInputs inputs(noise(1, width, options), noise(2, width, options), noise(3, width, options), {});
  const TensorOptions wide(DType::f32, options.device);
  if (term == Terms::alibi) inputs.alibi_slopes = full({1}, 1.0 / 64, wide);
  if (term == Terms::relative) inputs.relative_bias = narrowed(noise(5, 33, wide), 0, 0, 1);
  const double softcap = term == Terms::cap ? 2 : 0;
  const AttentionCall call{pattern, AttentionKernel::tiles64, {inputs, default_scale(inputs.q), softcap, 0}, {}};
  const Route route{
      .tile = 64, .plain_tiles = variant == Variant::plain, .computed_terms = variant == Variant::computed};
  Attended attended = attend(call, inputs, route);
  const AttentionResult upstream{noise(4, width, options), {}};
  const AttentionInputs two = attention_gradients(call, inputs, attended, upstream, inputs);
  attended.route.one_pass = 1;
  const AttentionInputs one = attention_gradients(call, inputs, attended, upstream, inputs);
  return std::ranges::equal(one.listed(), two.listed(),
                            [](const Tensor& a, const Tensor& b) { return !b.defined() || agree(a, b); });
}

}  // namespace

bool is_one_pass_proven(Device device) {
  static const bool proven = [&] {
    const NoCapture outside;
    const NoGrad unrecorded;
    const Pattern pattern = patterns::causal(kLength);
    using enum Variant;
    for (const auto& [variant, term] : {std::pair(plain, Terms::none),
                                        {computed, Terms::none},
                                        {computed, Terms::cap},
                                        {computed, Terms::alibi},
                                        {computed, Terms::relative},
                                        {general, Terms::none}}) {
      for (const int64_t width : {64, 96, 128}) {
        for (const DType dtype : {DType::f16, DType::bf16}) {
          if (!agrees_with_two_passes(pattern, variant, term, width, {dtype, device})) return false;
        }
      }
    }
    return true;
  }();
  return proven;
}

}  // namespace lacuna::detail
