// Evoformer attention, QuadTree attention and the fused slice ops.

#include <cmath>

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;

const std::vector kAllPasses{Passes::forward, Passes::both, Passes::deterministic};

double bytes_of(const std::vector<Tensor>& tensors) {
  double total = 0;
  for (const Tensor& x : tensors) total += static_cast<double>(x.numel() * element_size(x.dtype()));
  return total;
}

Tensor distinct(int64_t count, int64_t below, Device device) { return topk(rand({below}, device), count).indices; }

void add_evoformer(const std::string& device, int64_t rows, int64_t length, int64_t heads) {
  const auto prepare = [=](Device place) {
    const auto draw = [&](const Shape& shape) { return leaf(shape, usual_dtype(place), place); };
    const Shape shape(1, rows, length, heads, 32);
    const Tensor q = draw(shape), k = draw(shape), v = draw(shape), pair = draw({1, 1, heads, length, length});
    const Tensor mask = detach(draw({1, rows, 1, 1, length}));
    return Work{.forward = [=] { return evoformer_attention(q, k, v, {mask, pair}); },
                .inputs = {q, k, v, pair},
                .constants = [=] { return TensorMap{{"mask", mask}}; },
                .flops = 3.5 * 4 * static_cast<double>(q.numel() * length)};
  };
  add_benchmarks(device, joined("evoformer/", rows, "x", length), prepare, kAllPasses);
}

/// A larger map gets more levels, which keeps the coarsest, where every pair is scored, small.
void add_quadtree(const std::string& device, int64_t rows, int64_t columns, int levels) {
  const auto prepare = [=](Device place) {
    const auto draw = [&] { return leaf({1, rows, columns, 8, 32}, DType::f32, place); };
    const Tensor q = draw(), k = draw(), v = draw(), logits = zeros({levels}, place);
    return Work{
        [=] { return quadtree_attention_b(quadtree_pyramid(q, k, v, levels), std::vector(levels - 1, 8), logits); },
        {q, k, v}};
  };
  add_benchmarks(device, joined("quadtree/", rows, "x", columns), prepare, {Passes::both});
}

/// Each four siblings attend to 32 keys drawn at random.
Work quadtree_level(Device device) {
  constexpr int64_t kCells = 128 * 128;
  const Tensor q = leaf({4, kCells / 4, 4, 8, 32}, DType::f32, device),
               k = leaf({4, kCells, 8, 32}, DType::f32, device), v = leaf(k.shape(), DType::f32, device);
  const Tensor index = randint(0, kCells, {4, kCells / 4, 32, 8}, {DType::i64, device});
  return {
      .forward = [=] { return quadtree_aggregate(softmax(quadtree_scores(q, k, index) / std::sqrt(32), 3), v, index); },
      .inputs = {q, k, v},
      .constants = [=] { return TensorMap{{"index", index}}; },
      .bytes = bytes_of({q, k, v, q, index, q, k, v, q, index, q, k, v})};
}

Work scaled_add(Device device) {
  const Tensor x = leaf({96, 257, 1536}, DType::bf16, device), source = leaf({58, 257, 1536}, DType::bf16, device),
               scaling = leaf({1536}, DType::bf16, device);
  const Tensor index = distinct(58, 96, device);
  // The gradient of x is the upstream one, so it is left out: asking for it would only time a copy.
  return {.forward = [=] { return scaled_index_add(x, index, source, {scaling, 0.5}); },
          .inputs = {source, scaling},
          .constants = [=] { return TensorMap{{"index", index}, {"x", x}}; },
          .bytes = bytes_of({x, source, x, source, source, source})};
}

Work select_cat(Device device) {
  const std::vector<Tensor> sources{leaf({96, 257 * 1536}, DType::bf16, device),
                                    leaf({384, 50 * 1536}, DType::bf16, device)};
  const std::vector<Tensor> indices{distinct(57, 96, device), distinct(230, 384, device)};
  return {.forward = [=] { return index_select_cat(sources, indices); },
          .inputs = sources,
          .constants = [=] { return TensorMap{{"index0", indices[0]}, {"index1", indices[1]}}; },
          .bytes = 3 * bytes_of({index_select_cat(sources, indices)}) + bytes_of(sources)};
}

}  // namespace

void add_structured_benchmarks() {
  add_evoformer("cpu", 64, 128, 4);
  add_evoformer("cuda", 128, 256, 8);
  for (const int64_t length : {384, 768}) add_evoformer("cuda", length, length, 4);
  for (const char* device : {"cpu", "cuda"}) {
    add_quadtree(device, 60, 80, 3);
    add_quadtree(device, 192, 256, 5);
  }
  add_benchmarks("cuda", "quadtree_level", quadtree_level, kAllPasses);
  add_benchmarks("cuda", "scaled_index_add", scaled_add, kAllPasses);
  add_benchmarks("cuda", "index_select_cat", select_cat, kAllPasses);
}

}  // namespace lacuna::benchmarks
