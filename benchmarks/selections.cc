// Structure that is new at every call. Each time includes drawing or choosing it, and planning it.

#include "benchmarks/timing.h"
#include "lacuna/sparse/attention/route/control.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using Attend = std::function<Tensor(const Tensor& q, const Tensor& k, const Tensor& v)>;

void add(const std::string& device, const std::string& name, const Shape& shape, int64_t key_heads,
         const std::function<Attend(Device)>& make) {
  const auto prepare = [=](Device place) {
    const auto draw = [&](int64_t heads) {
      return leaf({shape[0], heads, shape[2], shape[3]}, usual_dtype(place), place);
    };
    const Tensor q = draw(shape[1]), k = draw(key_heads), v = draw(key_heads);
    Work work{.forward = [=, attend = make(place)] { return attend(q, k, v); }, .inputs = {q, k, v}};
    const detail::RouteControl control;
    work.forward();
    work.label = joined(control.taken);
    return work;
  };
  add_benchmarks(device, "selections/" + name, prepare);
}

/// Documents of 64 to 2,048 tokens. A model would get their starts from its data loader.
Attend documents(int64_t length, Device place) {
  std::vector<int64_t> begins;
  for (int64_t i = 1; std::ssize(begins) < length; ++i)
    begins.insert(begins.end(), 64 + i * 797 % 1985, std::ssize(begins));
  begins.resize(length);
  return [begins = tensor(begins, place), ends = arange(1, length + 1, 1, {DType::i64, place})](
             auto& q, auto& k, auto& v) { return attention(q, k, v, Selection::ranges(begins, ends)); };
}

Tensor eighth_of_blocks(const Tensor& q, const Tensor& k, const Tensor& v) {
  const int64_t blocks = q.size(2) / 128;
  const Tensor chosen = topk(rand({q.size(0), q.size(1), blocks, blocks}, q.device()), blocks / 8).indices;
  return attention(q, k, v, Selection::blocks(chosen, {.block_size = 128, .queries = 128}));
}

Tensor single_keys(const Tensor& q, const Tensor& k, const Tensor& v) {
  return attention(q, k, v, Selection::blocks(randint(0, k.size(2), {q.size(2), 64}, {DType::i64, q.device()})));
}

/// The first block, a token's own and the one before, and 13 others at random. As for the peers, they are drawn once.
Attend nsa_blocks(int64_t length, Device place) {
  const auto score = [&](int64_t begin, int64_t end, int64_t blocks) {
    return rand({1, 4, end - begin, blocks}, place);
  };
  const Selection chosen = top_blocks(empty({4, length, 1}, place), score, length, 16,
                                      {.block_size = 64, .causal = true, .first = 1, .last = 2});
  return [=](auto& q, auto& k, auto& v) { return attention(q, k, v, chosen); };
}

/// So many blocks of each token's earlier keys, which all the heads on a key head share. They are drawn once.
void add_listed(const std::string& device, const std::string& name, const Shape& shape, int64_t key_heads, int size,
                int count) {
  add(device, name, shape, key_heads, [=](Device place) {
    const int64_t length = shape[2];
    const Selection chosen =
        top_blocks(randn({1, key_heads, length, 16}, place), randn({1, key_heads, length / size, 16}, place), length,
                   count, {.block_size = size, .causal = true});
    return [=](auto& q, auto& k, auto& v) { return attention(q, k, v, chosen); };
  });
}

/// With all three branches and the choice.
Attend whole_nsa(int64_t length, Device place) {
  const auto nsa = std::make_shared<nn::NSA>(64, 64, 128);
  nsa->to(place);
  return
      [=, x = randn({1, length, 64}, {DType::bf16, place})](auto& q, auto& k, auto& v) { return (*nsa)(x, q, k, v); };
}

void add_moba(const std::string& device, const Shape& shape, int block_size) {
  add(device, joined("moba/", shape[2]), shape, shape[1], [=](Device) {
    return [=](auto& q, auto& k, auto& v) { return nn::MoBA({.block_size = block_size, .blocks = 8})(q, k, v); };
  });
}

void add_causal(const std::string& device, const Shape& shape) {
  add(device, joined("causal/", shape[2]), shape, shape[1], [=](Device) {
    return [pattern = patterns::causal(shape[2])](auto& q, auto& k, auto& v) { return attention(q, k, v, pattern); };
  });
}

}  // namespace

void add_selection_benchmarks() {
  for (const int64_t n : {16384, 163840})
    add("cuda", joined("documents/", n), {1, 16, n, 64}, 16, [=](Device place) { return documents(n, place); });
  add("cuda", "blocks", {2, 16, 8192, 128}, 16, [](Device) { return eighth_of_blocks; });
  for (const int64_t n : {8192, 81920})
    add("cuda", joined("top64/", n), {1, 8, n, 64}, 8, [](Device) { return single_keys; });
  for (const int64_t n : {8192, 32768, 81920})
    add("cuda", joined("nsa/", n), {1, 64, n, 128}, 4, [=](Device place) { return nsa_blocks(n, place); });
  add("cuda", "whole_nsa/32768", {1, 64, 32768, 128}, 4, [](Device place) { return whole_nsa(32768, place); });
  add_listed("cuda", "dsa/64_on_1", {1, 64, 8192, 128}, 1, 1, 512);
  add_listed("cuda", "dsa/16_on_1", {1, 16, 8192, 64}, 1, 1, 512),
      add_listed("cpu", "dsa/16_on_1", {1, 16, 2048, 64}, 1, 1, 128);
  add_listed("cuda", "dsa/8_on_4", {1, 8, 8192, 96}, 4, 1, 256),
      add_listed("cpu", "dsa/4_on_4", {1, 4, 2048, 64}, 4, 1, 128);
  add_listed("cuda", "qsa", {1, 24, 8192, 256}, 2, 4, 512);
  add_listed("cuda", "blocks_of_16", {1, 32, 8192, 128}, 2, 16, 32),
      add_listed("cpu", "blocks_of_16", {1, 16, 2048, 64}, 1, 16, 8);
  add_moba("cuda", {2, 16, 32768, 128}, 128), add_causal("cuda", {2, 16, 32768, 128});
  add_moba("cpu", {1, 4, 8192, 64}, 64), add_causal("cpu", {1, 4, 8192, 64});
  const auto top_8 = [](Device place) { return Work{[x = randn({131072, 512}, place)] { return topk(x, 8).values; }}; };
  add_benchmarks("cuda", "selections/topk_8_of_512", top_8, {Passes::forward});
}

}  // namespace lacuna::benchmarks
