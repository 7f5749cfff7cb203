// The sources that fuse() writes are the same on either device, and NVRTC compiles them without a GPU.

#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <thread>

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/tensor/cuda/compile.h"
#include "tests/support/checks.h"
#include "tests/support/random_function.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

std::string compile(const std::string& source, int architecture) {
  return detail::cuda::compile(source, detail::fusion::prelude(), architecture);
}

std::set<std::string> sources_of(const std::function<void()>& call) {
  std::ostringstream stream;
  const PrintKernels printing(stream);
  call();
  const std::string text = stream.str(), ending = "\n}\n";
  std::set<std::string> sources;
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = text.find(ending, begin) + ending.size();
    sources.insert(text.substr(begin, end - begin));
  }
  return sources;
}

class Nvrtc : public testing::Test {
 protected:
  void SetUp() override { keep_in(folder); }

  static void keep_in(const fs::path& place) { setenv("LACUNA_CACHE", place.c_str(), 1); }
  static void expect_machine_code(const std::string& source, int architecture = 90) {
    EXPECT_THAT(compile(source, architecture), testing::StartsWith("\177ELF")) << source;
  }
  fs::path only_file() const {
    const std::vector<fs::path> files(fs::directory_iterator(folder / "kernels"), {});
    EXPECT_EQ(files.size(), 1);
    return files.at(0);
  }

  const fs::path folder = fresh_folder();
  const std::string small = *sources_of([] { fuse([] { return ones({8}) + 1; }); }).begin();
};

TEST_F(Nvrtc, CompilesRandomFunctionsAndTheirGradients) {
  const std::set<std::string> sources = sources_of([] {
    for (int seed = 0; seed < 24; ++seed) {
      const RandomFunction f(seed, kFloats.at(seed % kFloats.size()));
      grad(weighed_sum(fuse([&] { return f(); })), f.inputs);
    }
  });
  ASSERT_GE(sources.size(), 48);
  for (const std::string& source : sources) expect_machine_code(source);
}

TEST_F(Nvrtc, CompilesEveryConversionForOldAndNewGpus) {
  constexpr std::array kAll{DType::f64, DType::f32, DType::f16, DType::bf16,
                            DType::i64, DType::i32, DType::u8,  DType::boolean};
  for (const DType from : kAll) {
    const Tensor x = ones({3, 16}, from);
    const auto converted = [&] {
      Tensors results{amax(x, -1), amin(x, 0), take(x, {ones({3}, DType::i32)})};
      for (const DType dtype : kAll) results.push_back(to(x, dtype)), results.push_back(eq(to(x, dtype), 1));
      return results;
    };
    for (const std::string& source : sources_of([&] { fuse(converted); })) expect_machine_code(source, 80);
  }
  EXPECT_THAT(compile(small, 9990), testing::HasSubstr(".entry fused"));
}

TEST_F(Nvrtc, CompilesEveryFormula) {
#define LACUNA_CALL(name, expression) "*x++ = " #name "_of(x[1], x[2], x[3]);"
  const std::string exact = LACUNA_EXACT_FORMULAS(LACUNA_CALL), real = LACUNA_REAL_FORMULAS(LACUNA_CALL);
#undef LACUNA_CALL
  expect_machine_code(printed(small, "__global__ void all(i64* x) {", exact, "}\n__global__ void all(f32* x) {", exact,
                              real, "}\n__global__ void all(f64* x) {", exact, real, "}\n"));
}

TEST_F(Nvrtc, KeepsItsResultsOnDisk) {
  const std::string code = compile(small, 90);
  const fs::file_time_type long_ago = fs::last_write_time(only_file()) - std::chrono::hours(1);
  fs::last_write_time(only_file(), long_ago);
  EXPECT_EQ(compile(small, 90), code);
  EXPECT_EQ(fs::last_write_time(only_file()), long_ago);
  EXPECT_NE(compile(small, 80), code);
}

TEST_F(Nvrtc, ADamagedCacheCostsOnlyTime) {
  const std::string code = compile(small, 90);
  const fs::path file = only_file();
  const auto size = fs::file_size(file);
  std::fstream(file, std::ios::in | std::ios::out).seekp(static_cast<int64_t>(size / 2)) << "damage";
  EXPECT_EQ(compile(small, 90), code);
  for (const auto left : {size / 2, 0 * size}) {
    fs::resize_file(file, left);
    EXPECT_EQ(compile(small, 90), code);
    EXPECT_EQ(fs::file_size(file), size);
  }
  fs::remove(file);
  fs::create_directory(file);
  EXPECT_EQ(compile(small, 90), code);
  EXPECT_EQ(only_file(), file);
}

TEST_F(Nvrtc, ACacheThatCannotBeWrittenCostsOnlyTime) {
  keep_in(file_holding("not a folder") / "cache");
  expect_machine_code(small);
}

TEST_F(Nvrtc, SeveralWritersShareACache) {
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) thread = std::jthread([&] { expect_machine_code(small); });
  }
  EXPECT_EQ(only_file().extension(), ".kernel");
}

}  // namespace
}  // namespace lacuna::test
