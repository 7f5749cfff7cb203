#include <cfloat>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(AttentionEdges);

/// Calls body(dtype, options) for every kernel in every dtype that it takes, with a scale of 1.
void for_routes(Device device, const std::function<void(DType, AttentionOptions)>& body) {
  for (const DType dtype : kFloats) {
    for (const AttentionKernel kernel : kAttentionKernels) {
      if (runnable(kernel, empty({}, {dtype, device})) != kernel) continue;
      SCOPED_TRACE(printed(dtype, " ", kernel));
      body(dtype, {.scale = 1, .kernel = kernel});
    }
  }
}

Pattern pattern_of(const std::vector<int>& mask, const Shape& shape) {
  return Pattern::from_dense(tensor(mask, shape));
}

TEST_P(AttentionEdges, AnEmptyRowGivesZeros) {
  for_routes(device(), [](DType dtype, const AttentionOptions& options) {
    const Tensor q = learnable({0, 0}, {2, 1}, dtype), k = learnable({1, 2}, {2, 1}, dtype),
                 v = learnable({1, 3}, {2, 1}, dtype);
    const Tensor out = attention(q, k, v, pattern_of({1, 1, 0, 0}, {2, 2}), options);
    backward(sum(out));
    EXPECT_CLOSE(out, {2, 0});
    EXPECT_CLOSE(q.grad(), {0.5, 0});
    EXPECT_CLOSE(k.grad(), std::vector{0.0, 0.0});
    EXPECT_CLOSE(v.grad(), {0.5, 0.5});
  });
}

TEST_P(AttentionEdges, AFiniteMaskOverAWholeRowIsAPlainSoftmax) {
  for_routes(device(), [](DType dtype, AttentionOptions options) {
    for (const double mask : {-1e9, -double{FLT_MAX}, -kInf}) {
      const Tensor q = learnable({0}, {1, 1}, dtype), k = learnable({0, 0}, {2, 1}, dtype),
                   v = learnable({1, 3}, {2, 1}, dtype);
      options.bias = learnable({mask, mask}, {2}, dtype == DType::f64 ? dtype : DType::f32);
      const Tensor out = attention(q, k, v, options);
      backward(sum(out));
      const double share = mask == -kInf ? 0 : 0.5;
      EXPECT_CLOSE(out, std::vector{4 * share}) << mask;
      EXPECT_CLOSE(v.grad(), {share, share}) << mask;
      EXPECT_CLOSE(options.bias.grad(), {-share, share}) << mask;
    }
  });
}

TEST_P(AttentionEdges, HugeScoresPickOneKey) {
  for_routes(device(), [](DType dtype, AttentionOptions options) {
    options.scale = 1.3;
    const Tensor q = learnable({30000, -30000}, {2, 1}, dtype), k = learnable({30000, 20000}, {2, 1}, dtype),
                 v = learnable({1, 3}, {2, 1}, dtype);
    const Tensor out = attention(q, k, v, options);
    backward(sum(out));
    EXPECT_CLOSE(out, {1, 3});
    EXPECT_CLOSE(v.grad(), {1, 1});
  });
}

TEST_P(AttentionEdges, ScoresMayRiseSlowlyOrLeapFromTileToTile) {
  for_routes(device(), [](DType dtype, const AttentionOptions& options) {
    // A warp decides for its 16 rows together.
    const Tensor slopes = constant({0.01, 0.1, 0.2, 4, -0.1, 30}, {6, 1}, dtype),
                 q = reshape(expand(slopes, {6, 16}), {96, 1});
    const Tensor k = reshape(arange(256, q.options()), {256, 1});
    const Tensor v = randn({256, 3}, q.options()).requires_grad(true), upstream = randn({96, 3}, q.options()) / 4;
    const Tensor weights = softmax(linear(to(q, DType::f64), to(k, DType::f64))), out = attention(q, k, v, options);
    EXPECT_CLOSE(out, matmul(weights, to(v, DType::f64)));
    EXPECT_CLOSE(grad(out, {v}, {.seed = upstream})[0], matmul(transpose(weights, 0, 1), to(upstream, DType::f64)));
  });
}

TEST_P(AttentionEdges, TheRowKernelNeverReadsAMaskedKey) {
  for (const DType dtype : kFloats) {
    const Tensor q = learnable({1}, {1, 1}, dtype), k = learnable({0, kNaN}, {2, 1}, dtype),
                 v = learnable({5, kNaN}, {2, 1}, dtype);
    const Tensor out = attention(q, k, v, pattern_of({1, 0}, {1, 2}), {.kernel = AttentionKernel::rows});
    backward(sum(out));
    EXPECT_CLOSE(out, std::vector{5.0});
    EXPECT_CLOSE(q.grad(), std::vector{0.0});
    EXPECT_CLOSE(v.grad(), {1, 0});
  }
}

TEST_P(AttentionEdges, ANaNInsideThePatternReachesOnlyItsRow) {
  for_routes(device(), [](DType dtype, const AttentionOptions& options) {
    const Tensor q = constant({kNaN, 0}, {2, 1}, dtype), v = constant({1, 3}, {2, 1}, dtype);
    EXPECT_CLOSE(attention(q, v, v, options), {kNaN, 2});
  });
}

TEST_P(AttentionEdges, NoEntryIsDroppedForAlignment) {
  const Pattern pattern = pattern_of({1, 1, 0, 1, 1, 0, 1, 1, 1}, {3, 3});
  EXPECT_EQ(pattern.nnz(), 7);
  for_routes(device(), [&](DType dtype, const AttentionOptions& options) {
    const Tensor zero = zeros({3, 1}, {dtype, device()});
    EXPECT_CLOSE(attention(zero, zero, constant({3, 6, 9}, {3, 1}, dtype), pattern, options), {4.5, 4.5, 6});
  });
}

TEST_P(AttentionEdges, BackwardReplaysTheDropoutMask) {
  for_routes(device(), [](DType dtype, AttentionOptions options) {
    options.dropout = 0.5;
    const Tensor q = randn({65, 4}, {dtype, device()}), v = eye(65, q.options()).requires_grad(true);
    const Tensor out = attention(q, q, v, patterns::causal(65), options);
    backward(sum(out));
    EXPECT_CLOSE(v.grad(), expand(unsqueeze(sum(out, 0), 1), {65, 65}));
  });
}

TEST_P(AttentionEdges, ReadsHeadsInPlaceAndKeepsTheirOrder) {
  for_routes(device(), [](DType dtype, const AttentionOptions& options) {
    const Tensor packed = (randn({2, 70, 3, 4, 16}, {dtype, device()}) / 2).requires_grad(true);
    const auto part = [&](int which) { return transpose(select(packed, 2, which), 1, 2); };
    const Tensor out = attention(part(0), part(1), part(2), patterns::causal(70), options), upstream = randn_like(out);
    const Tensor expected = attention(clone(part(0)), clone(part(1)), clone(part(2)), patterns::causal(70), options);
    EXPECT_TRUE(transpose(out, 1, 2).is_contiguous());
    EXPECT_TRUE(equal(out, expected));
    EXPECT_TRUE(equal(grad(out, {packed}, {.seed = upstream})[0], grad(expected, {packed}, {.seed = upstream})[0]));
  });
}

TEST_P(AttentionEdges, GradientsOfOneProjectionNeedNoJoining) {
  for_routes(device(), [](DType dtype, const AttentionOptions& options) {
    for (const int key_heads : {4, 2}) {
      const Tensor x = (randn({2, 70, 64 + 32 * key_heads}, {dtype, device()}) / 2).requires_grad(true);
      const std::vector<Tensor> parts = split_with_sizes(x, {64, 16 * key_heads, 16 * key_heads}, -1);
      std::vector<const void*> places(3);
      for (int i = 0; i < 3; ++i)
        register_hook(parts[i], [&, i](const Tensor& found) { places[i] = found.data_ptr(); });
      const Tensor upstream = randn({2, 4, 70, 16}, x.options());
      const auto gradient = [&](bool copies) {
        const auto heads = [&](const Tensor& part) {
          return transpose(reshape(copies ? clone(part) : part, {2, 70, -1, 16}), 1, 2);
        };
        const Tensor out = attention(heads(parts[0]), heads(parts[1]), heads(parts[2]), patterns::causal(70), options);
        return grad(out, {x}, {.seed = upstream, .retain_graph = true})[0];
      };
      const Tensor expected = gradient(true), found = gradient(false);
      EXPECT_TRUE(equal(found, expected));
      if (key_heads == 4 && device().is_cuda()) {
        EXPECT_EQ(places[2], slice(found, -1, 128, 192).data_ptr());
      }
    }
  });
}

TEST_P(AttentionEdges, TakesExpandedInputsAndMoreThan65535Heads) {
  for_routes(device(), [](DType dtype, AttentionOptions options) {
    if (options.kernel != AttentionKernel::rows && (dtype != DType::bf16 || device().is_cpu())) return;
    const Tensor v = learnable({1, 3}, {1, 2, 1}, dtype), wide = expand(v, {70000, 2, 1});
    options.bias = expand(constant({0}, {}, dtype), {70000, 2, 2});
    const Tensor out = attention(zeros_like(wide), wide, wide, patterns::causal(2), options);
    EXPECT_CLOSE(select(out, 0, -1), {1, 2});
    EXPECT_CLOSE(grad(sum(select(out, 0, -1)), {v})[0], {1.5, 0.5});
  });
}

TEST_P(AttentionEdges, GradientsAreRepeatable) {
  set_deterministic(true);
  const Pattern pattern = patterns::window(600, 9) | patterns::global(600, {0});
  for_routes(device(), [&](DType dtype, AttentionOptions options) {
    if (dtype == DType::f16) return;
    const Tensor x = (randn({3, 600, 8}, {dtype, device()}) / 2).requires_grad(true), upstream = randn_like(x);
    options.bias = randn({600}, {dtype == DType::f64 ? dtype : DType::f32, device()}).requires_grad(true);
    const auto gradients = [&] {
      return grad(attention(x, x, x, pattern, options), {x, options.bias}, {.seed = upstream});
    };
    const Tensors first = gradients();
    for (int run = 0; run < 3; ++run) {
      const Tensors again = gradients();
      EXPECT_TRUE(equal(first[0], again[0]) && equal(first[1], again[1]));
    }
    set_deterministic(false);
    EXPECT_CLOSE(gradients()[1], first[1]);
    set_deterministic(true);
  });
}

TEST_P(AttentionEdges, ManyRowsThatLieFarApartGiveTheSameResult) {
  const Pattern graph = patterns::random(1500, 1500, 0.01);
  const auto apart = [](int64_t heads, int64_t width) {
    return transpose(slice(randn({1500, heads, 128}, device()), 2, 0, width), 0, 1);
  };
  const Tensors given{apart(4, 32), apart(2, 32), apart(2, 16), randn({graph.nnz()}, device()), apart(4, 16)};
  const auto results = [&](bool together) {
    Tensors x;
    for (const Tensor& each : given) x.push_back(detach(together ? contiguous(each) : each).requires_grad(true));
    const Tensor out = attention(x[0], x[1], x[2], graph, {.entry_bias = x[3]});
    Tensors found = grad(out, {x[0], x[1], x[2], x[3]}, {.seed = detach(x[4])});
    found.push_back(out);
    return found;
  };
  const Tensors found = results(false), expected = results(true);
  for (std::size_t i = 0; i < found.size(); ++i) EXPECT_CLOSE(found[i], expected[i]) << "result " << i;
}

TEST_P(AttentionEdges, MemoryFollowsTheLength) {
  constexpr int64_t kLength = 50000;
  const Pattern pattern = patterns::causal(kLength) & patterns::window(kLength, 40);
  for (const DType dtype : {DType::f64, device().is_cpu() ? DType::f32 : DType::bf16}) {
    const Tensor x = randn({kLength, 16}, {dtype, device()}).requires_grad(true);
    reset_peak_memory(device());
    const int64_t before = memory_stats(device()).allocated;
    const Tensor out = attention(x, x, x, pattern);
    EXPECT_EQ(Tape(out).size(), 1);
    backward(out, {.seed = x});
    EXPECT_LT(memory_stats(device()).peak - before, 7 * x.numel() * element_size(dtype));
  }
}

TEST_P(AttentionEdges, DispatchFollowsTheStructure) {
  const Tensor x = empty({1024, 64}, {DType::bf16, device()});
  const auto chosen = [&](const Pattern& pattern) { return attention_kernel(x, x, x, pattern); };
  EXPECT_EQ(chosen(patterns::causal(1024)), runnable(AttentionKernel::tiles64, x));
  EXPECT_EQ(chosen(BlockPattern::from_layout(rand({64, 64}) < 0.05, 16).pattern()), AttentionKernel::tiles16);
  EXPECT_EQ(chosen(Pattern::from_dense(rand({1024, 1024}) < 0.003)), AttentionKernel::rows);
  const Tensor wide = to(x, DType::f64);
  EXPECT_EQ(attention_kernel(wide, wide, wide, patterns::causal(1024)), AttentionKernel::rows);
  EXPECT_REFUSED(attention(wide, wide, wide, {.kernel = AttentionKernel::tiles32}), "tiles32 cannot run");
}

TEST_P(AttentionEdges, TheWeightsAreThoseThatItApplies) {
  const Pattern pattern = unsqueeze(patterns::stack({patterns::causal(9), patterns::window(9, 1)}), 0);
  const Tensor q = randn({3, 2, 9, 4}, device()), k = randn({3, 1, 9, 4}, device()),
               identity = expand(eye(9, device()), {3, 1, 9, 9});
  const AttentionOptions options{.bias = randn({3, 1, 1, 9}, device()), .entry_bias = randn({pattern.nnz()}, device())};
  EXPECT_CLOSE(to_dense(attention_weights(q, k, pattern, options)), attention(q, k, identity, pattern, options));
}

TEST_P(AttentionEdges, ABlockPatternActsAsItsPattern) {
  const Tensor x = randn({2, 50, 8}, device());
  const Pattern pattern = patterns::window(50, 3);
  EXPECT_TRUE(equal(attention(x, x, x, BlockPattern(pattern, 7)), attention(x, x, x, pattern)));
}

TEST(Attention, ThreadsDoNotChangeTheAnswer) {
  const int threads = num_threads();
  const Tensor x = randn({3, 300, 32}).requires_grad(true), bias = randn({300, 300}).requires_grad(true),
               upstream = randn_like(x);
  for (const AttentionKernel kernel : kAttentionKernels) {
    for (const Tensor& given : {Tensor(), bias}) {
      const auto gradients = [&](int count) {
        set_num_threads(count);
        return grad(attention(x, x, x, patterns::causal(300), {.bias = given, .kernel = kernel}), {x, bias},
                    {.seed = upstream});
      };
      const Tensors alone = gradients(1), shared = gradients(5);
      EXPECT_CLOSE(shared[0], alone[0]);
      EXPECT_CLOSE(shared[1], alone[1]);
    }
  }
  set_num_threads(threads);
}

TEST(Attention, RefusesWhatDoesNotFit) {
  const Tensor x = zeros({2, 3, 4, 8});
  const Pattern pattern = patterns::causal(4);
  EXPECT_REFUSED(attention(x, x, x, patterns::causal(8)), "attention", "[8, 8]", "[4, 4]", "attention_test.cc");
  EXPECT_REFUSED(attention(x, x, x, patterns::stack({pattern, pattern, pattern})), "[3, 4, 4]", "unsqueeze");
  EXPECT_REFUSED(attention(x, x, x, expand(pattern, {3, 2, 4, 4})), "[3, 2, 4, 4]", "does not broadcast");
  EXPECT_REFUSED(attention(x, zeros({2, 3, 4, 7}), x), "[2, 3, 4, 7]");
  EXPECT_REFUSED(attention(x, zeros({2, 2, 4, 8}), zeros({2, 2, 4, 8})), "3 heads");
  EXPECT_REFUSED(attention(x, to(x, DType::f64), x), "f32", "f64");
  EXPECT_REFUSED(attention(x, x, Tensor()), "v is undefined");
  EXPECT_REFUSED(attention(x, x, x, {.bias = zeros({5})}), "bias", "[5]");
  EXPECT_REFUSED(attention(x, x, x, {.bias = zeros({4}, DType::boolean)}), "bias", "bool");
  EXPECT_REFUSED(attention(x, x, x, pattern, {.entry_bias = zeros({1})}), "10 entries");
  EXPECT_REFUSED(attention(x, x, x, {.scale = kNaN}), "scale");
  EXPECT_REFUSED(attention(x, x, x, {.dropout = 1.5}), "dropout", "1.5");
  EXPECT_EQ(default_generator().draws(), 0);
}

}  // namespace
}  // namespace lacuna::test
