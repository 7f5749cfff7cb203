// Calls whose cost should follow what they touch, each at one size and at ten times that size.

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;

CsrTensor weighted(const Pattern& edges) { return {edges, ones({edges.nnz()}, edges.device())}; }

Work sample_hubs(Device place, int64_t scale) {
  const CsrTensor hubs = weighted(to(patterns::full(512, 10000 * scale), place));
  return {[=, nodes = arange(512, {DType::i64, place})] { return sample_neighbors(hubs, nodes, 10).values(); }};
}

Work cut_subgraph(Device place, int64_t scale) {
  const TensorOptions whole(DType::i64, place);
  const int64_t size = 10000000 * scale;
  const Tensor all = arange(size, whole), nodes = randint(0, size, {1000}, whole);
  const CsrTensor edges = weighted(Pattern::from_coo(cat({all, nodes}), cat({all, roll(nodes, 1, 0)}), {size, size}));
  return {[=] { return subgraph(edges, nodes).values(); }};
}

/// One query reads the last 256 keys.
Work few_keys(Device place, int64_t scale) {
  const int64_t keys = 409600 * scale;
  const Tensor q = randn({1, 64}, {DType::bf16, place}), k = randn({keys, 64}, {DType::bf16, place}), v = clone(k);
  return {[=, recent = patterns::rectangular::window(1, keys, 255)] { return attention(q, k, v, recent); }};
}

Work loop_over_slices(Device place, int64_t scale) {
  const Tensor x = leaf({1024 * scale, 32, 64}, DType::f32, place);
  return {[=] {
    Tensor state = x[0];
    for (int64_t t = 1; t < x.size(0); ++t) state = tanh(state + x[t]);
    return grad(sum(state), {x})[0];
  }};
}

Work wide_pooling(Device place, int64_t scale) {
  const Tensor images = leaf({scale, 32, 128, 128}, DType::f32, place);
  return {[=] { return grad(sum(max_pool2d(images, 13, {.stride = 1})), {images})[0]; }};
}

Work find_nonzero(Device place, int64_t scale) {
  return {[mask = rand({10000000 * scale}, place) < 0.01] { return nonzero(mask); }};
}

}  // namespace

void add_growth_benchmarks() {
  for (const auto& [name, make] : {std::pair("sample_hubs", &sample_hubs), std::pair("subgraph", &cut_subgraph),
                                   std::pair("few_keys", &few_keys), std::pair("slices", &loop_over_slices),
                                   std::pair("max_pool", &wide_pooling), std::pair("nonzero", &find_nonzero)}) {
    for (const int64_t scale : {1, 10}) {
      const auto prepare = [make, scale](Device place) { return make(place, scale); };
      add_benchmarks("cpu", joined("growth/", name, "/x", scale), prepare, {Passes::forward});
      add_benchmarks("cuda", joined("growth/", name, "/x", scale), prepare, {Passes::launched});
    }
  }
}

}  // namespace lacuna::benchmarks
