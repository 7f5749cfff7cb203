// Attention, sddmm and spmm on scattered patterns.

#include <deque>

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using MakePattern = std::function<Pattern(Device)>;

/// Random edges and self-loops. Ends are drawn as uniform^skew, so a skew above 1 makes hubs.
MakePattern graph(int64_t nodes, int64_t edges, double skew) {
  return [=](Device device) {
    const Tensor shuffled = topk(rand({nodes}, DType::f64), nodes).indices;
    const auto ends = [&] {
      const Tensor drawn = to(pow(rand({edges}, DType::f64), skew) * static_cast<double>(nodes), DType::i64);
      return to(cat({index_select(shuffled, 0, drawn), arange(nodes)}), device);
    };
    const Tensor rows = ends();
    return Pattern::from_coo(rows, ends(), {nodes, nodes});
  };
}

/// This share of the entries in a tenth of the tiles of 16.
MakePattern partly_filled(double fill) {
  return [=](Device /*device*/) {
    return BlockPattern::from_layout(patterns::random(512, 512, 0.1), 16).pattern() &
           patterns::random(8192, 8192, fill);
  };
}

/// Built once, since that takes longer than all the timing.
MakePattern kept(const MakePattern& make) {
  static std::deque<std::pair<MakePattern, std::optional<Pattern>>> all;
  return [entry = &all.emplace_back(make, std::nullopt)](Device device) {
    auto& [build, pattern] = *entry;
    return pattern.has_value() ? *pattern : pattern.emplace(build(device));
  };
}

void add_attention(const std::string& device, const std::string& name, const MakePattern& make, int64_t heads,
                   int64_t width, DType dtype) {
  add_benchmarks(device, joined(name, "/", dtype), [=](Device place) {
    const Pattern pattern = make(place);
    const auto leaf = [&] {
      return detach(transpose(randn({pattern.shape()[0], heads, width}, {dtype, place}), 0, 1)).requires_grad(true);
    };
    const Tensor q = leaf(), k = leaf(), v = leaf();
    return Work{[=] { return attention(q, k, v, pattern); }, {q, k, v}, joined(attention_kernel(q, k, v, pattern))};
  });
}

/// The label is the kernel that would be chosen.
void add_products(const std::string& device, const std::string& name, const MakePattern& make, DType dtype,
                  const std::vector<ProductKernel>& kernels, int64_t width = 64) {
  for (const ProductKernel kernel : kernels) {
    for (const bool is_sddmm : {true, false}) {
      add_benchmarks(
          device, joined("products/", name, "/", dtype, is_sddmm ? "/sddmm/" : "/spmm/", kernel), [=](Device place) {
            const Pattern pattern = make(place);
            const auto leaf = [&](const Shape& shape) { return randn(shape, {dtype, place}).requires_grad(true); };
            const Tensor a = leaf({pattern.shape()[0], width}), b = leaf({pattern.shape()[1], width});
            const CsrTensor sparse(pattern, leaf({pattern.nnz()}));
            if (is_sddmm)
              return Work{
                  [=] { return sddmm(a, b, pattern, {kernel}).values(); }, {a, b}, joined(sddmm_kernel(a, b, pattern))};
            return Work{
                [=] { return spmm(sparse, b, {kernel}); }, {sparse.values(), b}, joined(spmm_kernel(sparse, b))};
          });
    }
  }
}

}  // namespace

void add_graph_benchmarks() {
  using enum ProductKernel;
  for (const std::string device : {"cpu", "cuda"}) {
    const bool on_gpu = device == "cuda";
    const std::vector<std::pair<std::string, MakePattern>> graphs{{"uniform", kept(graph(8192, int64_t{8192} * 82, 1))},
                                                                  {"skewed", kept(graph(200000, 4000000, 3))},
                                                                  {"short_rows", kept(graph(1000000, 1000000, 1))},
                                                                  {"rows_of_10", kept(graph(200000, 1800000, 1))},
                                                                  {"small", kept(graph(2000, 10000, 2))}};
    for (const auto& [name, make] : graphs) {
      if (name == "uniform" || (on_gpu && name == "skewed")) {
        add_attention(device, "graph/" + name, make, 8, 64, DType::f32);
        if (on_gpu) add_attention(device, "graph/" + name, make, 8, 64, DType::bf16);
      }
      add_products(device, name, make, DType::f32,
                   on_gpu ? std::vector{rows, entries, cusparse} : std::vector{rows, entries});
    }
    for (const double fill : {0.3, 0.6, 1.0}) {
      const MakePattern make = kept(partly_filled(fill));
      for (const int64_t width : {64, 256})
        add_products(device, joined("fill", fill, "/d", width), make, on_gpu ? DType::bf16 : DType::f32, {rows, tiles},
                     width);
    }
  }

  for (const int64_t size : {100000, 1000000}) {
    const auto window = [size](Device /*device*/) { return patterns::causal(size) & patterns::window(size, 255); };
    add_attention("cpu", joined("large/window256/n", size), window, 1, 32, DType::f32);
    add_attention("cpu", joined("large/graph/n", size), graph(size, 9 * size, 1), 1, 32, DType::f32);
  }
}

}  // namespace lacuna::benchmarks
