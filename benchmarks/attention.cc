// Attention on regular patterns.

#include <cmath>

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using MakePattern = std::function<Pattern(int64_t length)>;

constexpr std::array kKernels{AttentionKernel::tiles64, AttentionKernel::tiles32, AttentionKernel::tiles16,
                              AttentionKernel::rows, AttentionKernel::mixed};

/// Each token attends to `size` tokens: itself and those before it.
MakePattern causal_window(int64_t size) {
  return [size](int64_t n) { return patterns::causal(n) & patterns::window(n, size - 1); };
}

/// A share of the blocks, and those on the diagonal.
MakePattern random_blocks(int block, double density = 0.1) {
  return [=](int64_t n) {
    Generator generator;
    return BlockPattern::from_layout(
               patterns::with_self_loops(patterns::random(n / block, n / block, density, generator)), block)
        .pattern();
  };
}

MakePattern random_entries(double density) {
  return [=](int64_t n) {
    Generator generator;
    return patterns::random(n, n, density, generator);
  };
}

Pattern packed_documents(int64_t n) {
  return patterns::causal(n) & patterns::documents({301, 1600, 200, 2400, 700, 1800, n - 7001});
}

Pattern global_tokens(int64_t n) { return patterns::global(n, arange(16).to_vector<int64_t>()); }

/// Inputs are [batch, heads, length, width].
Work attention_on(Device device, const Shape& shape, const Pattern& pattern,
                  AttentionKernel kernel = AttentionKernel::automatic) {
  const auto draw = [&] { return leaf(shape, usual_dtype(device), device); };
  const Tensor q = draw(), k = draw(), v = draw();
  return {.forward = [=] { return attention(q, k, v, pattern, {.kernel = kernel}); },
          .inputs = {q, k, v},
          .label = joined(attention_kernel(q, k, v, pattern)),
          .constants = [=] { return TensorMap{{"mask", to_dense(pattern)}}; },
          .flops = 3.5 * 4 * static_cast<double>(shape[0] * shape[1] * shape[3] * pattern.nnz())};
}

void add(const std::string& device, const std::string& name, const Shape& shape, const MakePattern& make) {
  const auto prepare = [=](Device place) {
    Work work = attention_on(place, shape, make(shape[2]));
    // On a GPU, a call with one head makes the same plans and returns without waiting for its kernel.
    const Tensor head = detach(select(select(work.inputs[0], 0, 0), 0, 0)).requires_grad(true);
    if (place.is_cuda()) work.plan = [=] { attention(head, head, head, make(shape[2])); };
    return work;
  };
  add_benchmarks(device, joined(name, "/d", shape[3]), prepare, {Passes::forward, Passes::both, Passes::deterministic});
}

/// Every kernel on one pattern. The label is the one that would be chosen.
void add_dispatch(const std::string& device, const std::string& name, const Shape& shape, const MakePattern& make) {
  static std::pair<std::string, std::optional<Pattern>> latest;
  for (const AttentionKernel kernel : kKernels) {
    const auto prepare = [=](Device place) {
      if (latest.first != name || !latest.second) latest = {name, make(shape[2])};
      return attention_on(place, shape, *latest.second, kernel);
    };
    add_benchmarks(device, joined("dispatch/", name, "/", kernel), prepare, {Passes::both});
  }
}

void add_dispatches(const std::string& device, const std::string& suffix, const Shape& shape,
                    const std::vector<double>& densities) {
  for (const double density : densities) {
    const int64_t radius = std::llround(static_cast<double>(shape[2]) * (1 - std::sqrt(1 - density)));
    add_dispatch(device, joined("entries", suffix, "/", density), shape, random_entries(density));
    add_dispatch(device, joined("blocks16", suffix, "/", density), shape, random_blocks(16, density));
    add_dispatch(device, joined("window", suffix, "/", density), shape,
                 [=](int64_t n) { return patterns::window(n, radius); });
  }
}

}  // namespace

void add_attention_benchmarks() {
  add("cpu", "causal", {1, 4, 4096, 64}, patterns::causal);
  add("cpu", "window256", {1, 4, 4096, 64}, causal_window(256));
  for (const int block : {64, 16}) add("cpu", joined("blocks", block), {1, 4, 4096, 64}, random_blocks(block));
  for (const int64_t width : {64, 128}) {
    const Shape shape(2, 16, 8192, width);
    add("cuda", "causal", shape, patterns::causal);
    for (const int window : {1024, 256, 4096}) add("cuda", joined("window", window), shape, causal_window(window));
    for (const Shape& other : {Shape(8, 16, 2048, width), Shape(1, 8, 32768, width)}) {
      add("cuda", joined("causal/n", other[2]), other, patterns::causal);
      add("cuda", joined("window1024/n", other[2]), other, causal_window(1024));
    }
    add("cuda", "documents", shape, packed_documents);
    for (const int block : {128, 64, 32, 16}) add("cuda", joined("blocks", block), shape, random_blocks(block));
  }

  const std::map<std::string, MakePattern> parts{
      {"window", causal_window(1024)}, {"global", global_tokens}, {"random", random_entries(32.0 / 8192)}};
  const MakePattern whole = [parts](int64_t n) {
    return parts.at("window")(n) | parts.at("global")(n) | parts.at("random")(n);
  };
  for (const auto& [name, make] : {std::pair<const std::string, MakePattern>("whole", whole), *parts.find("window"),
                                   *parts.find("global"), *parts.find("random")}) {
    add_benchmarks("cuda", "mixed/" + name,
                   [make = make](Device place) { return attention_on(place, {2, 16, 8192, 64}, make(8192)); },
                   {Passes::both});
  }

  for (const std::string device : {"cpu", "cuda"}) {
    for (const int64_t length : {8192, 131072}) {
      for (const int64_t window : {256, 1024, 4096}) {
        const auto prepare = [=](Device place) {
          return attention_on(place, {1, place.is_cuda() ? 16 : 1, length, 64}, causal_window(window)(length));
        };
        add_benchmarks(device, joined("scaling/window", window, "/n", length), prepare, {Passes::both});
      }
    }
    add_dispatches(device, "", device == "cuda" ? Shape(2, 16, 4096, 64) : Shape(1, 2, 4096, 64),
                   {0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0});
  }
  // The costs were not fitted to these.
  add_dispatches("cuda", "_1008x128", {8, 12, 1008, 128}, {0.01, 0.03, 0.1});
  add_dispatches("cuda", "_12000x32", {1, 8, 12000, 32}, {0.003, 0.01, 0.03});
}

}  // namespace lacuna::benchmarks
