// What each row of attention's table of routes gains, on the work that it exists for. The label is the route.

#include "benchmarks/timing.h"
#include "lacuna/sparse/attention/route/control.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using enum AttentionKernel;

struct Call {
  Shape q;
  std::function<AttentionStructure(Device)> structure;
  AttentionKernel rival = automatic;  ///< For a row that is a family of kernels: the next best family.
  std::optional<DType> dtype = {};
  std::optional<Shape> k = {}, bias = {};
  double softcap = 0;
  bool learns = true;
};

void add(const std::string& device, const std::string& row, const Call& call) {
  for (const bool is_used : {true, false}) {
    const auto prepare = [=](Device place) {
      const auto draw = [&](const Shape& shape) {
        return randn(shape, {call.dtype.value_or(usual_dtype(place)), place}).requires_grad(call.learns);
      };
      const Tensor q = draw(call.q), k = draw(call.k.value_or(call.q)), v = draw(k.shape());
      const AttentionOptions options{.bias = call.bias ? draw(*call.bias) : Tensor(),
                                     .kernel = is_used ? automatic : call.rival,
                                     .softcap = call.softcap};
      const auto attend = [=, structure = call.structure(place)] { return attention(q, k, v, structure, options); };
      const detail::RouteControl control;
      attend();
      const detail::Route route = is_used || call.rival != automatic ? control.taken : control.next_best.at(row);
      Work work;
      work.label = joined(route);
      work.forward = [=] {
        const detail::RouteControl forced(route);
        return attend();
      };
      for (const Tensor& input : {q, k, v, options.bias}) {
        if (input.requires_grad()) work.inputs.push_back(input);
      }
      return work;
    };
    add_benchmarks(device, joined("routes/", row, is_used ? "/with" : "/without"), prepare,
                   {call.learns ? Passes::both : Passes::forward});
  }
}

Pattern window(int64_t length, int64_t size) { return patterns::causal(length) & patterns::window(length, size - 1); }

auto blocks(int64_t length, int size) {
  return [=](Device) {
    return BlockPattern::from_layout(patterns::with_self_loops(patterns::random(length / size, length / size, 0.1)),
                                     size);
  };
}

auto graph(int64_t nodes, int64_t degree) {
  return [=](Device place) {
    const auto ends = [&] { return randint(0, nodes, {nodes * degree}, {DType::i64, place}); };
    return Pattern::from_coo(ends(), ends(), {nodes, nodes});
  };
}

auto chosen_blocks(const Shape& lists, int size) {
  return [=](Device place) {
    return Selection::blocks(randint(0, lists[-2] / size, lists, {DType::i64, place}), {.block_size = size});
  };
}

Pattern window_and_strays(int64_t length) { return window(length, 1024) | patterns::random(length, length, 0.004); }

}  // namespace

void add_route_benchmarks() {
  const Shape narrow(2, 16, 8192, 64), wide(2, 16, 8192, 128), one_query(1, 32, 1, 128), cache(1, 8, 32768, 128);
  const auto recent = [](Device) { return window(8192, 1024); };
  const auto every_pair = [](Device) { return EveryPair(); };
  add("cuda", "tiles64", {narrow, blocks(8192, 64), tiles32});
  add("cuda", "tiles32", {narrow, blocks(8192, 32), tiles16});
  add("cuda", "tiles16", {narrow, blocks(8192, 16), tiles32});
  add("cuda", "tiles32_wide_float32", {{1, 4, 8192, 256}, recent, rows, DType::f32});
  add("cuda", "mixed", {narrow, [](Device) { return window_and_strays(8192); }, tiles64});
  add("cuda", "windows", {{64, 3, 3136, 32}, [](Device) { return patterns::swin({56, 56}, 7, 3); }, tiles64});
  add("cuda", "gathered", {{1, 16, 8192, 128}, chosen_blocks({1, 16, 8192, 8}, 64), rows});
  add("cuda", "gathered_keys",
      {.q = {1, 16, 8192, 64}, .structure = chosen_blocks({8192, 512}, 1), .rival = rows, .k = Shape(1, 1, 8192, 64)});
  add("cuda", "listed_forward",
      {.q = {1, 16, 32768, 64},
       .structure = chosen_blocks({32768, 16}, 64),
       .k = Shape(1, 1, 32768, 64),
       .learns = false});
  add("cuda", "plain_tiles", {narrow, recent});
  add("cuda", "computed_terms", {.q = wide, .structure = recent, .softcap = 50});
  add("cuda", "shared_bias", {.q = {384, 4, 384, 32}, .structure = every_pair, .bias = Shape(1, 4, 384, 384)});
  add("cuda", "staged_biases", {.q = {16, 8, 1024, 64}, .structure = every_pair, .bias = Shape(1, 8, 1024, 1024)});
  add("cuda", "plain_rows", {{8, 8192, 64}, graph(8192, 82), automatic, DType::f32});
  add("cuda", "narrow_rows", {{8, 200000, 8}, graph(200000, 10)});
  add("cuda", "one_pass", {wide, recent});
  add("cuda", "folds",
      {.q = {16, 32, 512, 128},
       .structure = [](Device) { return patterns::causal(512); },
       .k = Shape(16, 8, 512, 128)});
  for (const char* row : {"packed_heads", "splits"})
    add("cuda", row, {.q = one_query, .structure = every_pair, .k = cache, .learns = false});

  const Shape small(1, 4, 4096, 64);
  add("cpu", "tiles64", {small, [](Device) { return patterns::causal(4096); }, tiles32});
  add("cpu", "tiles32", {small, blocks(4096, 32), tiles16});
  add("cpu", "tiles16", {small, blocks(4096, 16), tiles32});
  add("cpu", "mixed", {small, [](Device) { return window_and_strays(4096); }, tiles64});
  add("cpu", "gathered", {small, chosen_blocks({1, 4, 4096, 8}, 64), rows});
  add("cpu", "gathered_keys",
      {.q = {1, 16, 2048, 64}, .structure = chosen_blocks({2048, 128}, 1), .rival = rows, .k = Shape(1, 1, 2048, 64)});
  add("cpu", "narrow_rows", {{8, 20000, 8}, graph(20000, 5)});
  add("cpu", "stored_keys",
      {.q = {1, 64},
       .structure = [](Device) { return patterns::rectangular::window(1, 409600, 255); },
       .dtype = DType::bf16,
       .k = Shape(409600, 64),
       .learns = false});
  add("cpu", "one_pass", {{8, 8192, 64}, graph(8192, 82)});
}

}  // namespace lacuna::benchmarks
