#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using MakePattern = std::function<Pattern(int64_t length)>;

/// Each token attends to `size` tokens: itself and those before it.
MakePattern causal_window(int64_t size) {
  return [size](int64_t n) { return patterns::causal(n) & patterns::window(n, size - 1); };
}

/// A tenth of the blocks, and those on the diagonal.
MakePattern random_blocks(int block) {
  return [block](int64_t n) {
    return BlockPattern::from_layout((rand({n / block, n / block}) < 0.1) | eye(n / block, DType::boolean), block)
        .pattern();
  };
}

Pattern packed_documents(int64_t n) {
  return patterns::causal(n) & patterns::documents({301, 1600, 200, 2400, 700, 1800, n - 7001});
}

/// Inputs are [batch, heads, length, width], in bf16 on a GPU and in float32 on the CPU.
void add(const std::string& device, const std::string& name, const Shape& shape, const MakePattern& make_pattern,
         AttentionKernel kernel = AttentionKernel::automatic) {
  add_benchmarks(device, joined(name, "/n", shape[2], "/d", shape[3]), [=](Device place) {
    const auto leaf = [&] {
      return randn(shape, {place.is_cuda() ? DType::bf16 : DType::f32, place}).requires_grad(true);
    };
    const Tensor q = leaf(), k = leaf(), v = leaf();
    const Pattern pattern = make_pattern(shape[2]);
    return Work{[=] { return attention(q, k, v, pattern, {.kernel = kernel}); },
                {q, k, v},
                joined(attention_kernel(q, k, v, pattern, {.kernel = kernel}))};
  });
}

}  // namespace

void add_attention_benchmarks() {
  add("cpu", "window256", {1, 4, 4096, 64}, causal_window(256));
  add("cpu", "causal", {1, 4, 4096, 64}, patterns::causal);
  for (const int block : {64, 16}) add("cpu", joined("blocks", block), {1, 4, 4096, 64}, random_blocks(block));
  for (const int64_t width : {64, 128}) {
    const Shape shape(2, 16, 8192, width);
    add("cuda", "window1024", shape, causal_window(1024));
    add("cuda", "causal", shape, patterns::causal);
    add("cuda", "documents", shape, packed_documents);
    for (const int block : {128, 64, 32, 16}) add("cuda", joined("blocks", block), shape, random_blocks(block));
  }

  for (const int64_t length : {8192, 131072}) {
    for (const int64_t window : {256, 1024, 4096}) {
      add("cpu", joined("scaling/window", window), {1, 1, length, 64}, causal_window(window));
      add("cuda", joined("scaling/window", window), {1, 16, length, 64}, causal_window(window));
    }
  }

  // Every kernel on one pattern of full tiles: the costs by which attention chooses among them.
  for (const AttentionKernel kernel :
       {AttentionKernel::tiles64, AttentionKernel::tiles32, AttentionKernel::tiles16, AttentionKernel::rows}) {
    add("cpu", joined("dispatch/", kernel), {1, 4, 4096, 64}, random_blocks(64), kernel);
    add("cuda", joined("dispatch/", kernel), {2, 16, 8192, 64}, random_blocks(64), kernel);
  }
}

}  // namespace lacuna::benchmarks
