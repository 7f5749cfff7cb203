// Evoformer attention, QuadTree attention and the fused slice ops.

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;

Tensor leaf(const Shape& shape, DType dtype, Device device) {
  return randn(shape, {dtype, device}).requires_grad(true);
}

void add_evoformer(const std::string& device, int64_t rows, int64_t length, int64_t heads) {
  add_benchmarks(device, joined("evoformer/", rows, "x", length), [=](Device place) {
    const auto draw = [&](const Shape& shape) {
      return leaf(shape, place.is_cuda() ? DType::bf16 : DType::f32, place);
    };
    const Shape shape(1, rows, length, heads, 32);
    const Tensor q = draw(shape), k = draw(shape), v = draw(shape), pair = draw({1, 1, heads, length, length});
    const Tensor mask = detach(draw({1, rows, 1, 1, length}));
    return Work{[=] { return evoformer_attention(q, k, v, {mask, pair}); }, {q, k, v, pair}};
  });
}

/// A larger map gets more levels, which keeps the coarsest, where every pair is scored, small.
void add_quadtree(const std::string& device, int64_t rows, int64_t columns, int levels) {
  add_benchmarks(device, joined("quadtree/", rows, "x", columns), [=](Device place) {
    const Shape shape(1, rows, columns, 8, 32);
    const Tensor q = leaf(shape, DType::f32, place), k = leaf(shape, DType::f32, place),
                 v = leaf(shape, DType::f32, place);
    const Tensor logits = zeros({levels}, place);
    return Work{
        [=] { return quadtree_attention_b(quadtree_pyramid(q, k, v, levels), std::vector(levels - 1, 8), logits); },
        {q, k, v}};
  });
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
  add_benchmarks("cuda", "scaled_index_add", [](Device place) {
    const Tensor x = leaf({192, 50, 1536}, DType::f16, place), source = leaf({115, 50, 1536}, DType::f16, place),
                 scaling = leaf({1536}, DType::f16, place);
    const Tensor index = topk(rand({192}, place), 115).indices;
    return Work{[=] { return scaled_index_add(x, index, source, {scaling, 0.73}); }, {source, scaling}};
  });
}

}  // namespace lacuna::benchmarks
