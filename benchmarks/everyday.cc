// Attention as models call it: with options, other dtypes and other shapes. The label is the route.

#include "benchmarks/timing.h"
#include "lacuna/sparse/attention/route_control.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using MakePattern = std::function<Pattern(int64_t queries, int64_t keys)>;

Pattern causal(int64_t /*queries*/, int64_t n) { return patterns::causal(n); }
MakePattern window_of(int64_t size) {
  return [size](int64_t /*queries*/, int64_t n) { return patterns::causal(n) & patterns::window(n, size - 1); };
}

struct Call {
  Shape q, k = q;
  MakePattern pattern;
  std::function<AttentionOptions(Device)> options = [](Device) { return AttentionOptions(); };
  std::optional<DType> dtype = {};
  std::vector<Passes> passes = {Passes::forward, Passes::both};
};

void add(const std::string& device, const std::string& name, const Call& call) {
  const auto prepare = [=](Device place) {
    const auto draw = [&](const Shape& shape) { return leaf(shape, call.dtype.value_or(usual_dtype(place)), place); };
    const Tensor q = draw(call.q), k = draw(call.k), v = draw(call.k);
    const Pattern pattern = call.pattern(call.q[-2], call.k[-2]);
    const AttentionOptions options = call.options(place);
    Work work{.forward = [=] { return attention(q, k, v, pattern, options); }, .inputs = {q, k, v}};
    for (const Tensor& table : {options.relative_bias, options.sinks}) {
      if (table.defined()) work.inputs.push_back(table);
    }
    const detail::RouteControl control;
    work.forward();
    work.label = joined(control.taken);
    return work;
  };
  add_benchmarks(device, "everyday/" + name, prepare, call.passes);
}

void add_options(const std::string& device, const Shape& shape, const Shape& narrow, const MakePattern& window) {
  const int64_t heads = shape[1];
  const auto with = [&](const char* name, const Shape& own, const std::function<AttentionOptions(Device)>& options) {
    add(device, joined("window_", name), {.q = own, .pattern = window, .options = options});
  };
  add(device, "window", {.q = shape, .pattern = window});
  with("softcap", shape, [](Device) { return AttentionOptions{.softcap = 50}; });
  with("sinks", shape, [=](Device place) { return AttentionOptions{.sinks = leaf({heads}, DType::f32, place)}; });
  with("alibi", shape, [=](Device place) {
    return AttentionOptions{.alibi_slopes = to(patterns::alibi_slopes(heads), {DType::f32, place})};
  });
  with("relative_bias", narrow,
       [=](Device place) { return AttentionOptions{.relative_bias = leaf({heads, 255}, DType::f32, place)}; });
}

AttentionOptions padding(Device place) {
  return {.mask = arange(512, place) < reshape(128 + 6 * arange(64, place), {64, 1, 1, 1})};
}

}  // namespace

void add_everyday_benchmarks() {
  add_options("cpu", {1, 4, 4096, 64}, {1, 4, 4096, 64}, window_of(256));

  const MakePattern window = window_of(1024);
  add_options("cuda", {2, 16, 8192, 128}, {2, 16, 8192, 64}, window);
  add("cuda", "window_width96", {.q = {2, 16, 8192, 96}, .pattern = window});
  add("cuda", "window_width256", {.q = {2, 8, 8192, 256}, .pattern = window});
  add("cuda", "window_grouped", {.q = {2, 16, 8192, 128}, .k = {2, 2, 8192, 128}, .pattern = window});
  add("cuda", "window_float32", {.q = {2, 16, 8192, 64}, .pattern = window, .dtype = DType::f32});
  add("cuda", "dense_float32", {.q = {16, 8, 1024, 64}, .pattern = causal, .dtype = DType::f32});
  add("cuda", "padded_batch", {.q = {64, 12, 512, 64}, .pattern = patterns::full, .options = padding});
  add("cuda", "causal_dropout",
      {.q = {8, 12, 1024, 64}, .pattern = causal, .options = [](Device) { return AttentionOptions{.dropout = 0.1}; }});
  add("cuda", "decode_32k",
      {.q = {1, 32, 1, 128}, .k = {1, 8, 32768, 128}, .pattern = patterns::full, .passes = {Passes::forward}});
}

}  // namespace lacuna::benchmarks
