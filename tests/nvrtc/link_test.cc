// Users' functions are linked into each family of attention kernels, which needs no GPU either.

#include <cstdlib>
#include <fstream>

#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/sparse/attention/function/source.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/tensor/cuda/compile.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using namespace detail;

struct Family {
  const char* file;
  const char* kernel;  ///< Parts of a mangled name.
  int64_t channels = 0;
};

/// The source for backward, of a function that learns a table of each kind.
std::string source_for(int64_t channels) {
  const auto learned = [](const Shape& shape) { return randn(shape).requires_grad(true); };
  const Tensor by_token = learned({2, 100}), by_distance = learned({9}), directions = learned({2, 32});
  const auto function = [&](const Tensors& x, const AttentionPair& at) {
    if (channels > 0) return sum(take(directions, {at.head}) * leaky_relu(x[0] + x[1], 0.2), -1);
    return tanh(x[0]) * take(by_token, {at.head, at.query}) + take(by_token, {at.head, at.key}) +
           take(by_distance, {clamp(at.query - at.key, 0, 8)});
  };
  Tensors tables;
  const TracedFunction traced({"score", DType::f32, {1, 2, 100, 100}, channels, 0, true}, function, tables);
  const BoundProgram bound{traced.program(), std::vector<BoundProgram::Table>(tables.size())};
  AttentionProblem problem;
  problem.dtype = DType::bf16;
  (channels > 0 ? problem.rule.product_function : problem.rule.score_function) = &bound;
  return write_linked_source(problem, true, 4, nullptr).text;
}

class Linking : public testing::TestWithParam<Family> {};

TEST_P(Linking, InlinesAFunctionAndKeepsTheResult) {
  setenv("LACUNA_CACHE", fresh_folder().c_str(), 1);
  std::ifstream file(printed("sparse/_attention_cuda_objects/", GetParam().file, ".cu.ltoir"));
  const std::string code(std::istreambuf_iterator<char>(file), {}), source = source_for(GetParam().channels);
  int starts = 0;
  const cuda::Linkable into{code, GetParam().kernel, 0, [&] { ++starts; }};
  const std::string linked = cuda::compile(source, fusion::prelude(), 90, &into);
  EXPECT_TRUE(linked.starts_with("\177ELF"));
  EXPECT_NE(linked.find("_kernel"), std::string::npos);
  for (const char* name : {"linked_uses", "linked_value", "linked_gradient", "linked_shares", "linked_square"})
    EXPECT_EQ(linked.find(name), std::string::npos) << name << " is still a call";
  EXPECT_TRUE(cuda::compile(source, fusion::prelude(), 90, &into) == linked);
  EXPECT_EQ(starts, 1);
}

constexpr std::array kFamilies{Family{"tiles64_general_sm90", "tile_kernel*bfloat16Li64E*TilePassE2*VariantE2"},
                               Family{"tiles16", "tile_kernel*bfloat16Li16ELi32E*TilePassE1*VariantE2"},
                               Family{"gathered_sm90", "gathered_kernel*bfloat16Li64ELb1ELb0"},
                               Family{"choice", "choice_kernel*bfloat16Li0E"},
                               Family{"pattern_rows", "lines_kernel*bfloat16*PassE2*VariantE2ELi2", 32}};

INSTANTIATE_TEST_SUITE_P(, Linking, testing::ValuesIn(kFamilies), [](const auto& each) { return each.param.file; });

}  // namespace
}  // namespace lacuna::test
