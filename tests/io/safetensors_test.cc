#include <sys/resource.h>

#include <csignal>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

LACUNA_DEVICE_SUITE(SafetensorsOnDevice);

fs::path file_with(const std::string& header, const std::string& data) {
  std::string length;
  for (int byte = 0; byte < 8; ++byte) length += static_cast<char>(header.size() >> (8 * byte));
  return file_holding(length + header + data);
}

std::string one_and_a_half() { return {"\0\0\xc0\x3f", 4}; }

TEST_P(SafetensorsOnDevice, EveryDTypeAndShapeComesBack) {
  TensorMap saved{
      {"", tensor(2.5, device())}, {"empty", zeros({3, 0}, device())}, {"flags \"é\"", rand({5}, device()) < 0.5}};
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    saved[printed(dtype)] = transpose(to(rand({3, 5}, device()) * 100, dtype), 0, 1);
  }
  const fs::path path = fresh_folder() / "all.safetensors";
  save_safetensors(path, saved, {{"note", "猫"}});
  const TensorMap loaded = load_safetensors(path);
  ASSERT_EQ(loaded.size(), saved.size());
  for (const auto& [name, x] : saved) EXPECT_TRUE(equal(to(loaded.at(name), device()), x)) << name;
  EXPECT_EQ(load_safetensors_metadata(path), (Metadata{{"note", "猫"}}));
}

TEST(Safetensors, TheHeaderMayHaveAnOddLength) {
  const std::string header = R"({"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}} )";
  ASSERT_EQ(header.size() % 2, 1);
  EXPECT_EQ(load_safetensors(file_with(header, one_and_a_half())).at("x").item<float>(), 1.5F);
}

TEST(Safetensors, TheHeaderIsNotTrusted) {
  const auto load = [](const std::string& entry) {
    return load_safetensors(file_with("{\"x\":{" + entry + "}}", one_and_a_half()));
  };
  EXPECT_REFUSED(load(R"("dtype":"F32","shape":[2,2],"data_offsets":[0,16])"), "given", "truncated");
  EXPECT_REFUSED(load(R"("dtype":"F32","shape":[2,2],"data_offsets":[0,4])"), "truncated");
  EXPECT_REFUSED(load(R"("dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0])"), "impossible shape");
  EXPECT_REFUSED(load(R"("dtype":"F32","shape":[-1],"data_offsets":[0,4])"), "-1");
  EXPECT_REFUSED(load(R"("dtype":"F16","shape":[1],"data_offsets":[2,4])"), "offset 2");
  EXPECT_REFUSED(load(R"("dtype":"F16","shape":[1],"data_offsets":[0,2])"), "no tensor");
  EXPECT_REFUSED(load(R"("dtype":"C64","shape":[1],"data_offsets":[0,4])"), "C64");
  EXPECT_REFUSED(load(R"("dtype":"F32","shape":[1])"), "data_offsets");
  EXPECT_REFUSED(load_safetensors(file_with(std::string(100000, '['), "")), "not that of a safetensors file");
  EXPECT_REFUSED(load_safetensors(fresh_folder() / "missing"), "missing", "No such file");
  EXPECT_REFUSED(load_safetensors(fresh_folder()), "not a regular file");
}

TEST(Safetensors, EveryTruncationIsAnError) {
  const fs::path path = fresh_folder() / "cut.safetensors";
  save_safetensors(path, {{"x", ones({3})}});
  for (auto size = fs::file_size(path); size-- > 0;) {
    fs::resize_file(path, size);
    EXPECT_REFUSED(load_safetensors(path), "truncated");
  }
}

TEST(Safetensors, AFailedSaveLeavesTheOldFile) {
  const fs::path folder = fresh_folder(), path = folder / "model.safetensors";
  save_safetensors(path, {{"x", tensor(1)}});
  EXPECT_REFUSED(save_safetensors(path, {{"x", Tensor()}}), "x is undefined");
  EXPECT_REFUSED(save_safetensors(path, {{"\xff", tensor(1)}}), "UTF-8");
  EXPECT_REFUSED(save_safetensors(folder / "missing" / "x", {}), "cannot write");

  // A limit on the size of files stands in for a full disk.
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{1 << 16, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const testing::AssertionResult refused =
      refuses([&] { save_safetensors(path, {{"x", ones({1 << 16})}}); }, {"cannot write", "model.safetensors"});
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));

  EXPECT_TRUE(refused);
  EXPECT_EQ(load_safetensors(path).at("x").item<int>(), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

}  // namespace
}  // namespace lacuna::test
