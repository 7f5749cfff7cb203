// Attention, sddmm and spmm on scattered patterns, and batches of graphs.

#include <cmath>
#include <cstdlib>
#include <deque>
#include <set>

#include "benchmarks/gpu.h"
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
    const auto draw = [&] { return leaf({pattern.shape()[0], heads, width}, dtype, place); };
    const Tensor q = draw(), k = draw(), v = draw();
    const auto by_head = [](const Tensor& x) { return transpose(x, 0, 1); };
    return Work{.forward = [=] { return by_head(attention(by_head(q), by_head(k), by_head(v), pattern)); },
                .inputs = {q, k, v},
                .label = joined(attention_kernel(by_head(q), by_head(k), by_head(v), pattern)),
                .constants = [=] { return TensorMap{{"rows", pattern.rows()}, {"columns", pattern.columns()}}; },
                // Each of the three passes gathers two rows for each entry.
                .bytes = static_cast<double>(6 * pattern.nnz() * heads * width * element_size(dtype))};
  });
}

/// The largest of each node's neighbours.
Work max_aggregation(Device place) {
  const Pattern pattern = graph(20000, 70000, 1)(place);
  const CsrTensor edges(pattern, ones({pattern.nnz()}, place));
  const Tensor x = leaf({20000, 64}, DType::f32, place);
  return {.forward = [=] { return spmm(edges, x, Aggregation::max); },
          .inputs = {x},
          .constants = [=] { return TensorMap{{"rows", pattern.rows()}, {"columns", pattern.columns()}}; }};
}

/// The fused op and the three steps, with each head's rows together.
void add_beside_steps(const std::string& device, const std::string& name, const MakePattern& make, int64_t width) {
  for (const bool is_fused : {true, false}) {
    add_benchmarks(device, joined("beside_steps/", name, "/d", width, is_fused ? "/fused" : "/steps"),
                   [=](Device place) {
                     const Pattern pattern = make(place);
                     const auto draw = [&] { return leaf({8, pattern.shape()[0], width}, DType::f32, place); };
                     const Tensor q = draw(), k = draw(), v = draw();
                     return Work{[=] {
                                   return is_fused ? attention(q, k, v, pattern)
                                                   : spmm(softmax(sddmm(q, k, pattern) / std::sqrt(width)), v);
                                 },
                                 {q, k, v}};
                   });
  }
}

/// Lacuna's choice, and then cuSPARSE's fastest algorithm, on the same float32 operands of width 64.
void add_beside_cusparse(const std::string& name, const MakePattern& make) {
  for (const bool is_sddmm : {true, false}) {
    for (const bool is_peer : {false, true}) {
      const auto prepare = [=](Device place) {
        const Pattern pattern = make(place);
        const Tensor a = randn({pattern.shape()[0], 64}, place), b = randn({pattern.shape()[1], 64}, place);
        const CsrTensor sparse(pattern, randn({pattern.nnz()}, place));
        const auto own = [=] { return is_sddmm ? sddmm(a, b, pattern).values() : spmm(sparse, b); };
        if (!is_peer)
          return Work{.forward = own, .label = joined(is_sddmm ? sddmm_kernel(a, b, pattern) : spmm_kernel(sparse, b))};
        const Tensor expected = own(), result = is_sddmm ? sparse.values() : a;
        std::map<double, std::function<void()>> by_time;
        for (const std::function<void()>& call : cusparse_calls(is_sddmm, sparse, a, b)) {
          CapturedStep step(place, [&] { return call(), Tensor(); });
          by_time[median_seconds(place, [&] { step(); })] = call;
          if (!allclose(result, expected, {.rtol = 1e-3, .atol = 1e-2}))
            throw Error("cuSPARSE and Lacuna disagree on " + name);
        }
        return Work{[result, fastest = by_time.begin()->second] { return fastest(), result; }};
      };
      add_benchmarks("cuda",
                     joined("beside_cusparse/", name, is_sddmm ? "/sddmm/" : "/spmm/", is_peer ? "cusparse" : "lacuna"),
                     prepare, {Passes::forward});
    }
  }
}

/// The label is the kernel that would be chosen.
void add_products(const std::string& device, const std::string& name, const MakePattern& make, DType dtype,
                  const std::vector<ProductKernel>& kernels, int64_t width = 64) {
  for (const ProductKernel kernel : kernels) {
    for (const bool is_sddmm : {true, false}) {
      add_benchmarks(
          device, joined("products/", name, "/", dtype, is_sddmm ? "/sddmm/" : "/spmm/", kernel), [=](Device place) {
            const Pattern pattern = make(place);
            const Tensor a = leaf({pattern.shape()[0], width}, dtype, place),
                         b = leaf({pattern.shape()[1], width}, dtype, place);
            const CsrTensor sparse(pattern, leaf({pattern.nnz()}, dtype, place));
            if (is_sddmm)
              return Work{
                  [=] { return sddmm(a, b, pattern, {kernel}).values(); }, {a, b}, joined(sddmm_kernel(a, b, pattern))};
            return Work{
                [=] { return spmm(sparse, b, {kernel}); }, {sparse.values(), b}, joined(spmm_kernel(sparse, b))};
          });
    }
  }
}

/// Two layers of GraphSAGE, for 1,024 nodes with 25 neighbours each, and 10 for each of those.
struct SageBatch {
  SageBatch(const Pattern& edges, const Tensor& features, const Tensor& all_labels)
      : seeds(randint(0, features.size(0), {1024}, {DType::i64, edges.device()})),
        inner(compact_columns(sample_neighbors(edges, seeds, 25), seeds)),
        outer(compact_columns(sample_neighbors(edges, inner.columns, 10), inner.columns)),
        inputs(index_select(features, 0, outer.columns)),
        labels(index_select(all_labels, 0, seeds)) {}

  Tensor seeds;
  CompactColumns inner, outer;
  Tensor inputs, labels;
};

/// Making a batch, with its features; training on one whose plans are made; and both in turn.
void add_sage(const std::string& device, Passes passes) {
  constexpr int64_t kNodes = 2000000, kWidth = 128, kHidden = 256, kClasses = 48;
  const MakePattern make = kept(graph(kNodes, 48000000, 3));
  for (const std::string part : {"making", "training", "in_turn"}) {
    const auto prepare = [=](Device place) {
      const Pattern edges = make(place);
      const Tensor features = randn({kNodes, kWidth}, place),
                   labels = randint(0, kClasses, {kNodes}, {DType::i64, place});
      if (part == "making") return Work{[=] { return SageBatch(edges, features, labels).inputs[0]; }};
      const auto weight = [&](const Shape& shape) { return (randn(shape, place) / 16).requires_grad(true); };
      const Tensor first = weight({2 * kWidth, kHidden}), second = weight({2 * kHidden, kClasses});
      const auto train = [=,
                          optimizer = std::make_shared<nn::AdamW>(std::vector{first, second})](const SageBatch& batch) {
        const auto layer = [](const CompactColumns& hop, const Tensor& x, const Tensor& w) {
          return matmul(cat({index_select(x, 0, hop.kept), spmm(hop.pattern, x, Aggregation::mean)}, 1), w);
        };
        const Tensor loss =
            cross_entropy(layer(batch.inner, relu(layer(batch.outer, batch.inputs, first)), second), batch.labels);
        optimizer->zero_grad();
        backward(loss);
        optimizer->step();
        return detach(loss);
      };
      if (part == "in_turn") return Work{[=] { return train(SageBatch(edges, features, labels)); }};
      return Work{[=, batch = SageBatch(edges, features, labels)] { return train(batch); }};
    };
    add_benchmarks(device, "batches/sage/" + part, prepare, {passes});
  }
}

}  // namespace

void add_graph_benchmarks() {
  add_sage("cpu", Passes::forward);
  add_sage("cuda", Passes::launched);
  add_benchmarks("cpu", "max_aggregation", max_aggregation);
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
      if (on_gpu && name != "small") add_beside_cusparse(name, make);
      add_products(device, name, make, DType::f32,
                   on_gpu ? std::vector{rows, entries, cusparse, tiny} : std::vector{rows, entries});
    }
    const MakePattern few = on_gpu ? graphs[3].second : kept(graph(20000, 70000, 1));
    add_attention(device, "graph/narrow", few, 8, 8, DType::f32);
    for (const int64_t width : {8, 16, 32, 64}) {
      add_beside_steps(device, "short", few, width);
      add_beside_steps(device, "uniform", graphs[0].second, width);
    }
    for (const double fill : {0.3, 0.6, 1.0}) {
      const MakePattern make = kept(partly_filled(fill));
      for (const int64_t width : {64, 256})
        add_products(device, joined("fill", fill, "/d", width), make, on_gpu ? DType::bf16 : DType::f32, {rows, tiles},
                     width);
    }
  }

  add_beside_cusparse("band", [](Device /*device*/) { return patterns::window(500000, 13); });
  if (const char* folder = std::getenv("LACUNA_MATRICES")) {
    for (const std::filesystem::path& path :
         std::set<std::filesystem::path>(std::filesystem::directory_iterator(folder), {})) {
      if (path.extension() == ".mtx")
        add_beside_cusparse(path.stem(), [path](Device device) { return load_matrix_market(path, device).pattern(); });
    }
  }

  for (const int64_t size : {100000, 1000000}) {
    const auto window = [size](Device /*device*/) { return patterns::causal(size) & patterns::window(size, 255); };
    add_attention("cpu", joined("large/window256/n", size), window, 1, 32, DType::f32);
    add_attention("cpu", joined("large/graph/n", size), graph(size, 9 * size, 1), 1, 32, DType::f32);
  }
}

}  // namespace lacuna::benchmarks
