// Checks against public matrices and other projects' results. They are skipped unless LACUNA_SHARED names their folder.

#include <cmath>
#include <cstdlib>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

class SharedData : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    const char* given = std::getenv("LACUNA_SHARED");
    if (given == nullptr) GTEST_SKIP() << "LACUNA_SHARED is not set";
    folder = given;
  }

  fs::path folder;
};

INSTANTIATE_TEST_SUITE_P(, SharedData, testing::Values("cpu", "cuda"), [](const auto& each) { return each.param; });

/// q, k, v and the upstream gradient, then what they should give: the output and the three gradients.
struct Known {
  Tensors given, expected;
};

/// Runs every route to attention, in float32 and in float16 (which tensor cores need).
void expect_routes(const Known& known, const BlockPattern& blocks, Device device) {
  const Pattern pattern = blocks.pattern();
  for (const DType dtype : {DType::f32, DType::f16}) {
    Tensors x;
    for (const Tensor& input : known.given) x.push_back(detach(to(input, {dtype, device})).requires_grad(true));
    const Tensor &q = x[0], &k = x[1], &v = x[2];
    const auto expect = [&](const Tensor& out, const std::string& route) {
      Tensors found = grad(out, {q, k, v}, {.seed = detach(x[3])});
      found.insert(found.begin(), out);
      for (std::size_t i = 0; i < found.size(); ++i)
        EXPECT_CLOSE(found[i], known.expected[i]) << route << ", result " << i;
    };
    for (const AttentionKernel kernel : kAttentionKernels) {
      const Pattern own = pattern.shape().size() == 2 ? pattern : unsqueeze(pattern, 0);
      expect(attention(q, k, v, own, {.kernel = runnable(kernel, q)}), printed("fused ", kernel));
    }
    const double root = std::sqrt(q.size(-1));
    for (const ProductKernel kernel : kProductKernels) {
      const ProductOptions options{runnable(kernel, q, pattern)};
      expect(spmm(softmax(sddmm(q, k, pattern, options) / root), v, options), printed("CSR ", kernel));
    }
    expect(spmm(softmax(sddmm(q, k, blocks) / root), v), "blocks");
  }
}

/// Dense attention in float64, a few rows at a time.
Known dense_attention(const Pattern& pattern) {
  constexpr int64_t kWidth = 16, kRowsAtOnce = 256;
  const int64_t rows = pattern.shape()[0], columns = pattern.shape()[1];
  const auto draw = [](int64_t count) {
    return to(randn({count, kWidth}, DType::f16), DType::f64).requires_grad(true);
  };
  const Tensor q = draw(rows), k = draw(columns), v = draw(columns), upstream = detach(draw(rows));
  Tensors outs;
  for (int64_t top = 0; top < rows; top += kRowsAtOnce) {
    const auto some = [&](const auto& whole) { return slice(whole, 0, top, top + kRowsAtOnce); };
    const Tensor out =
        matmul(softmax(where(to_dense(some(pattern)), linear(some(q) / std::sqrt(kWidth), k), -kInf)), v);
    backward(out, {.seed = some(upstream)});
    outs.push_back(detach(out));
  }
  return {{q, k, v, upstream}, {cat(outs), q.grad(), k.grad(), v.grad()}};
}

TEST_P(SharedData, EveryRouteAgreesWithDenseAttentionOnRealMatrices) {
  const std::map<std::string, int64_t> entries{{"Erdos971", 2628},   {"Ragusa16", 81},   {"ash219", 438},
                                               {"bcsstk13", 83883},  {"dwt_992", 16744}, {"lp_e226", 2768},
                                               {"netscience", 5484}, {"rajat01", 43250}, {"west0479", 1910}};
  for (const auto& [name, nnz] : entries) {
    SCOPED_TRACE(name);
    const Pattern pattern = load_matrix_market(folder / "data/matrices" / (name + ".mtx"), device()).pattern();
    EXPECT_EQ(pattern.nnz(), nnz);
    expect_routes(dense_attention(to(pattern, Device::cpu())), BlockPattern(pattern, 16), device());
  }
}

TEST_P(SharedData, BlockAttentionMatchesXFormers) {
  const TensorMap t = load_safetensors(folder / "reference/block_attention.safetensors");
  const BlockPattern blocks = BlockPattern::from_layout(t.at("layout"), t.at("block_size").item<int>());
  EXPECT_CLOSE(sddmm(to(t.at("q"), device()), to(t.at("k"), device()), blocks).values(), t.at("scores"));
  expect_routes({{t.at("q"), t.at("k"), t.at("v"), t.at("grad_out")},
                 {t.at("out"), t.at("grad_q"), t.at("grad_k"), t.at("grad_v")}},
                blocks, device());
}

TEST_P(SharedData, PatternsMatchXFormers) {
  using namespace patterns;
  const std::map<std::string, Pattern> built{
      {"axial_2d(h=4,w=6)", axial({4, 6})},
      {"axial_nd(sizes=[2,3,4])", axial({2, 3, 4})},
      {"bigbird_layout(heads=2,seq=144,block=16,random=0,window=5,globals=1,uni=1)",
       layouts::bigbird(9, {0, 5, 1, true, 2}).blocks},
      {"bigbird_layout(heads=2,seq=160,block=16,random=0,window=3,globals=2,uni=0)",
       layouts::bigbird(10, {0, 3, 2, false, 2}).blocks},
      {"bslongformer_layout(heads=2,seq=160,block=16,window=5,starts=[3],ends=[],uni=1)",
       layouts::longformer(10, {5, {{3}}, true, 2}).blocks},
      {"bslongformer_layout(heads=2,seq=192,block=16,window=3,starts=[0,6],ends=[2,7],uni=0)",
       layouts::longformer(12, {3, {{0, 2}, {6, 7}}, false, 2}).blocks},
      {"causal_1d(n=13)", causal(13)},
      {"dense_layout(heads=2,seq=48,block=16)", expand(patterns::full(3, 3), {2, 3, 3})},
      {"dilated_2d(h=5,w=7,k=3)", dilated_grid({5, 7}, 3)},
      {"dilated_2d(h=6,w=8,k=2)", dilated_grid({6, 8})},
      {"fixed_layout(heads=2,seq=176,block=16,local=4,globals=2,patterns=2,uni=0,horizontal=1)",
       layouts::fixed(11, {4, 2, 2, true, false, 2}).blocks},
      {"fixed_layout(heads=2,seq=192,block=16,local=3,globals=1,patterns=1,uni=1,horizontal=0)",
       layouts::fixed(12, {3, 1, 1, false, true, 2}).blocks},
      {"fixed_layout(heads=4,seq=176,block=16,local=4,globals=1,patterns=3,uni=0,horizontal=0)",
       layouts::fixed(11, {4, 1, 3, false, false, 4}).blocks},
      {"global_token(n=14,tokens=[0,5,13])", global(14, {0, 5, 13})},
      {"layout_to_pattern(layout=quick_fixed_layout(heads=2,seq=24,block=4),block=4)",
       BlockPattern::from_layout(layouts::fixed(6, {.heads = 2}), 4).pattern()},
      {"local_1d(n=17,window=5)", window(17, 2)},
      {"local_1d(n=32,window=9)", window(32, 4)},
      {"local_2d(h=5,w=7,distance=2,p=2)", local({5, 7}, 2)},
      {"local_2d(h=6,w=4,distance=3,p=1)", local({6, 4}, 3, {.p = 1})},
      {"local_nd(sizes=[2,3,4],distance=2,p=1)", local({2, 3, 4}, 2, {.p = 1})},
      {"local_nd(sizes=[3,4,5],distance=2.5,p=2)", local({3, 4, 5}, 2.5)},
      {"pattern_to_layout(mask=local_1d(n=48,window=11),block=4)", BlockPattern(window(48, 5), 4).layout()},
      {"pattern_to_layout(mask=swin(h=8,w=12,window=4,shift=2),block=8)",
       BlockPattern(swin({8, 12}, 4, 2), 8).layout()},
      {"quick_bslongformer_layout(heads=2,seq=128,block=16)", layouts::longformer(8, {.heads = 2}).blocks},
      {"quick_fixed_layout(heads=2,seq=160,block=16)", layouts::fixed(10, {.heads = 2}).blocks},
      {"quick_variable_layout(heads=2,seq=160,block=16)", layouts::variable(10, {.heads = 2}).blocks},
      {"swin(h=6,w=9,window=3,shift=0)", swin({6, 9}, 3)},
      {"swin(h=6,w=9,window=3,shift=1)", swin({6, 9}, 3, 1)},
      {"swin(h=8,w=12,window=4,shift=2)", swin({8, 12}, 4, 2)},
      {"variable_layout(heads=2,seq=176,block=16,random=0,windows=[1,4],starts=[0,6],ends=[],uni=1,horizontal=0)",
       layouts::variable(11, {0, {1, 4}, {{0}, {6}}, false, true, 2}).blocks},
      {"variable_layout(heads=2,seq=192,block=16,random=0,windows=[2,3],starts=[1,7],ends=[3,8],uni=0,horizontal=1)",
       layouts::variable(12, {0, {2, 3}, {{1, 3}, {7, 8}}, true, false, 2}).blocks},
  };
  const TensorMap masks = load_safetensors(folder / "reference/patterns.safetensors");
  ASSERT_EQ(masks.size(), built.size());
  for (const auto& [name, mask] : masks)
    EXPECT_TRUE(equal(to_dense(to(built.at(name), device())), to(mask, {DType::boolean, device()}))) << name;
}

/// Checks `out`, and every gradient that a reference file holds, in float64 and float32.
void expect_file(const fs::path& path, Device device, const std::function<Tensor(TensorMap&)>& op) {
  const TensorMap file = load_safetensors(path);
  for (const DType dtype : {DType::f64, DType::f32}) {
    TensorMap t;
    for (const auto& [name, x] : file) {
      t[name] = clone(to(x, {is_floating_point(x.dtype()) ? dtype : x.dtype(), device}))
                    .requires_grad(file.contains("grad_" + name) && name != "out");
    }
    const Tensor out = op(t);
    EXPECT_CLOSE(out, file.at("out")) << path;
    backward(out, {.seed = t["grad_out"]});
    for (const auto& [name, x] : t) {
      if (!x.requires_grad()) continue;
      EXPECT_CLOSE(x.grad(), file.at("grad_" + name)) << path << " " << name;
    }
  }
}

TEST_P(SharedData, IndexingEvoformerAndQuadTreeMatchTheOriginals) {
  const auto expect = [&](const std::string& name, const std::function<Tensor(TensorMap&)>& op) {
    expect_file(folder / "reference" / (name + ".safetensors"), device(), op);
  };
  const auto levels = [](TensorMap& t) {
    return std::vector<QuadTreeLevel>{
        {t["q0"], t["k0"], t["v0"]}, {t["q1"], t["k1"], t["v1"]}, {t["q2"], t["k2"], t["v2"]}};
  };
  const auto three = [](TensorMap& t, const std::string& name) {
    return Tensors{t[name + "0"], t[name + "1"], t[name + "2"]};
  };
  expect("scaled_index_add", [](TensorMap& t) {
    return scaled_index_add(t["x"], t["index"], t["source"], {t["scaling"], t["alpha"].item<double>()});
  });
  expect("index_select_cat",
         [](TensorMap& t) { return index_select_cat({t["source0"], t["source1"]}, {t["index0"], t["index1"]}); });
  expect("evoformer",
         [](TensorMap& t) { return evoformer_attention(t["q"], t["k"], t["v"], {t["bias1"], t["bias2"]}); });
  expect("quadtree_a", [&](TensorMap& t) { return quadtree_attention_a(levels(t), t["topk"].to_vector<int>()); });
  expect("quadtree_b",
         [&](TensorMap& t) { return quadtree_attention_b(levels(t), t["topk"].to_vector<int>(), t["level_logits"]); });
  expect("quadtree_b_lepe", [&](TensorMap& t) {
    return quadtree_attention_b(levels(t), t["topk"].to_vector<int>(), t["level_logits"],
                                {three(t, "lepe_weight"), three(t, "lepe_bias")});
  });
}

TEST_P(SharedData, FilesThatNumPyAndSciPyWroteLoad) {
  const fs::path formats = folder / "data/formats";
  for (const char* name : {"csc_py2.npz", "csc_py3.npz"})
    EXPECT_CLOSE(to_dense(to(load_sparse_npz(formats / "scipy" / name), device())), std::vector{0.0});
  for (const char* name : {"python3.npy", "win64python2.npy"}) EXPECT_CLOSE(load_npy(formats / "numpy" / name), {1, 1});
  EXPECT_EQ(load_npz(formats / "scipy/carex_19_data.npz", "B").shape(), Shape(60, 2));
  EXPECT_EQ(load_safetensors(formats / "safetensors/model.safetensors").size(), 2);
  for (const auto& file : fs::directory_iterator(formats / "mtx/invalid"))
    EXPECT_REFUSED(load_matrix_market(file.path()), file.path().filename(), "line");
}

}  // namespace
}  // namespace lacuna::test
