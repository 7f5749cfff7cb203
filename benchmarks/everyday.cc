// Attention as models call it: with options, other dtypes and other shapes. The label is the route.

#include "benchmarks/timing.h"
#include "lacuna/sparse/attention/route/control.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using MakePattern = std::function<Pattern(int64_t queries, int64_t keys)>;

using patterns::rectangular::causal;

MakePattern window_of(int64_t size) {
  return [size](int64_t /*queries*/, int64_t n) { return patterns::causal(n) & patterns::window(n, size - 1); };
}

struct Call {
  Shape q, k = q;
  MakePattern pattern;
  std::function<AttentionOptions(Device)> options = [](Device) { return AttentionOptions(); };
  std::optional<DType> dtype = {};
};

void add(const std::string& device, const std::string& name, const Call& call,
         const std::vector<Passes>& passes = {Passes::forward, Passes::both}) {
  const auto prepare = [=](Device place) {
    const auto draw = [&](const Shape& shape) { return leaf(shape, call.dtype.value_or(usual_dtype(place)), place); };
    const Tensor q = draw(call.q), k = draw(call.k), v = draw(call.k);
    const Pattern pattern = call.pattern(call.q[-2], call.k[-2]);
    const AttentionOptions options = call.options(place);
    Work work{.forward = [=] { return attention(q, k, v, pattern, options); }, .inputs = {q, k, v}};
    work.constants = [=] {
      TensorMap all{{"mask", options.mask}, {"slopes", options.alibi_slopes}};
      std::erase_if(all, [](const auto& named) { return !named.second.defined(); });
      return all;
    };
    for (const Tensor& table : {options.relative_bias, options.sinks}) {
      if (table.defined()) work.inputs.push_back(table);
    }
    const detail::RouteControl control;
    work.forward();
    work.label = joined(control.taken);
    return work;
  };
  add_benchmarks(device, name, prepare, passes);
}

void add_options(const std::string& device, const Shape& shape, const Shape& narrow, const MakePattern& window) {
  const int64_t heads = shape[1];
  const auto with = [&](const char* name, const Shape& own, const std::function<AttentionOptions(Device)>& options) {
    add(device, joined("everyday/window_", name), {.q = own, .pattern = window, .options = options});
  };
  add(device, "everyday/window", {.q = shape, .pattern = window});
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

/// One token after 32,768 others.
Work decoding(Device place) {
  const auto draw = [&](int64_t heads, int64_t rows) { return randn({1, heads, rows, 128}, {DType::bf16, place}); };
  const Tensor q = draw(32, 1), k = draw(8, 32768), v = draw(8, 32768);
  return {.forward = [=] { return attention(q, k, v); },
          .constants = [=] { return TensorMap{{"q", q}, {"k", k}, {"v", v}}; },
          .bytes = static_cast<double>(4 * k.numel())};
}

/// The same as the cache fills, so that each call has a pattern that is new.
Work growing_decoding(Device place) {
  const auto draw = [&](int64_t heads, int64_t rows) { return randn({1, heads, rows, 128}, {DType::bf16, place}); };
  const Tensor q = draw(32, 1), k = draw(8, 32768), v = draw(8, 32768);
  return {[=, calls = std::make_shared<int64_t>(0)] {
    const int64_t keys = 32256 + ++*calls % 512;
    return attention(q, slice(k, 2, 0, keys), slice(v, 2, 0, keys), causal(1, keys));
  }};
}

Work block_chain(Device place) {
  const auto draw = [&] { return leaf({2, 16, 8192, 64}, DType::bf16, place); };
  const Tensor q = draw(), k = draw(), v = draw();
  const Pattern layout = patterns::random(128, 128, 0.1);
  const BlockPattern blocks = BlockPattern::from_layout(layout, 64);
  return {.forward = [=] { return spmm(softmax(sddmm(q, k, blocks) / 8), v); },
          .inputs = {q, k, v},
          .constants = [=] { return TensorMap{{"rows", layout.rows()}, {"columns", layout.columns()}}; },
          // The steps read or write the scores 15 times.
          .bytes = static_cast<double>(15 * 2 * 32 * blocks.nnz())};
}

/// Mixes of all that PyTorch's scaled_dot_product_attention takes too. Each one's name says what it is.
void add_sweep() {
  Generator generator(14);
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[randint(0, std::ssize(choices), {}, generator, DType::i64).template item<int64_t>()];
  };
  for (int mix = 0; mix < 100; ++mix) {
    const DType dtype = pick({DType::bf16, DType::bf16, DType::f16, DType::f32});
    const int width = pick({16, 32, 40, 64, 64, 80, 96, 128, 128, 160, 192, 256}), heads = pick({4, 8, 12, 16, 32}),
              key_heads = heads / pick({1, 1, 1, 2, 4}), keys = pick({77, 128, 197, 512, 1000, 1024, 2048, 4096, 8192});
    const bool is_causal = pick({false, true});
    const int queries = is_causal ? keys : pick({keys, keys, keys, 16, 256});
    const int batch = std::max(1, pick({1 << 14, 1 << 16, 1 << 18}) / heads / keys);
    const std::string option = pick({"plain", "plain", "plain", "dropout", "padding", "bias"});
    const auto options = [=](Device place) {
      AttentionOptions chosen{.dropout = option == "dropout" ? 0.1 : 0};
      if (option == "bias") chosen.bias = randn({1, heads, queries, keys}, {dtype, place});
      const int64_t shortest = keys / 2;
      if (option == "padding")
        chosen.mask =
            arange(keys, place) * batch < reshape(arange(batch, 2 * batch, 1, place), {batch, 1, 1, 1}) * shortest;
      return chosen;
    };
    add("cuda",
        joined("sweep/", mix, "/", dtype, "/b", batch, "/h", heads, "/hk", key_heads, "/m", queries, "/n", keys, "/d",
               width, is_causal ? "/causal/" : "/full/", option),
        {{batch, heads, queries, width},
         {batch, key_heads, keys, width},
         is_causal ? causal : patterns::full,
         options,
         dtype},
        {Passes::both});
  }
}

}  // namespace

void add_everyday_benchmarks() {
  const MakePattern window = window_of(1024);
  add_options("cpu", {1, 4, 4096, 64}, {1, 4, 4096, 64}, window);
  add_options("cuda", {2, 16, 8192, 128}, {2, 16, 8192, 64}, window);
  add("cuda", "everyday/window_width96", {.q = {2, 16, 8192, 96}, .pattern = window});
  add("cuda", "everyday/window_width256", {.q = {2, 8, 8192, 256}, .pattern = window});
  add("cuda", "everyday/window_grouped", {.q = {2, 16, 8192, 128}, .k = {2, 2, 8192, 128}, .pattern = window});
  add("cuda", "everyday/window_float32", {.q = {2, 16, 8192, 64}, .pattern = window, .dtype = DType::f32});
  add("cuda", "everyday/dense_float32", {.q = {16, 8, 1024, 64}, .pattern = causal, .dtype = DType::f32});
  add("cuda", "everyday/padded_batch", {.q = {64, 12, 512, 64}, .pattern = patterns::full, .options = padding});
  add("cuda", "everyday/causal_dropout",
      {.q = {8, 12, 1024, 64}, .pattern = causal, .options = [](Device) { return AttentionOptions{.dropout = 0.1}; }});
  add_benchmarks("cuda", "everyday/decode_32k", decoding, {Passes::forward, Passes::launched});
  add_benchmarks("cuda", "everyday/decode_growing", growing_decoding, {Passes::launched});
  add_benchmarks("cuda", "everyday/block_chain", block_chain);
  add_sweep();

  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto prepare = [=](Device) {
      const Tensor x = randn({1, 576}, dtype), weight = randn({16384, 576}, dtype);
      return Work{.forward = [=] { return linear(x, weight); },
                  .constants = [=] { return TensorMap{{"x", x}, {"weight", weight}}; },
                  .bytes = static_cast<double>(weight.numel() * element_size(dtype))};
    };
    add_benchmarks("cpu", joined("linear/", dtype), prepare, {Passes::forward});
  }
}

}  // namespace lacuna::benchmarks
