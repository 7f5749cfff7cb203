#include "lacuna/sparse/attention/one_pass_proof.h"

#include "lacuna/engine/modes.h"
#include "lacuna/sparse/attention/fused.h"
#include "lacuna/sparse/attention/route_control.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// Long enough to go round the kernel's stages several times.
constexpr int64_t kLength = 700;

/// It draws from no generator, so a program's random numbers stay as they are.
Tensor noise(std::uint64_t key, int64_t width, TensorOptions options) {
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

bool agrees_with_two_passes(const Pattern& pattern, Variant variant, int64_t width, TensorOptions options) {
  const AttentionInputs inputs(noise(1, width, options), noise(2, width, options), noise(3, width, options), {});
  const AttentionCall call{pattern, AttentionKernel::tiles64, {inputs, default_scale(inputs.q), 0, 0}, {}};
  const RouteControl control(Route{.tile = 64, .variant = variant, .key_variant = variant});
  Attended attended = attend(call, inputs);
  const AttentionResult upstream{noise(4, width, options), {}};
  const AttentionInputs two = attention_gradients(call, inputs, attended, upstream, inputs);
  attended.route.one_pass = true;
  const AttentionInputs one = attention_gradients(call, inputs, attended, upstream, inputs);
  return agree(one.q, two.q) && agree(one.k, two.k) && agree(one.v, two.v);
}

}  // namespace

bool is_one_pass_proven(Device device) {
  static const bool proven = [&] {
    const Override outside(current_capture(), nullptr);
    const NoGrad unrecorded;
    const Pattern pattern = patterns::causal(kLength);
    for (const Variant variant : {Variant::plain, Variant::computed, Variant::general}) {
      for (const int64_t width : {64, 96, 128}) {
        for (const DType dtype : {DType::f16, DType::bf16}) {
          if (!agrees_with_two_passes(pattern, variant, width, {dtype, device})) return false;
        }
      }
    }
    return true;
  }();
  return proven;
}

}  // namespace lacuna::detail
