#pragma once

#include <gmock/gmock.h>
#include <lacuna/lacuna.h>

#include <array>
#include <filesystem>
#include <functional>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

namespace lacuna::test {

using std::int64_t;
using Tensors = std::vector<Tensor>;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr std::array kFloats{DType::f64, DType::f32, DType::f16, DType::bf16};

template <class... Parts>
std::string printed(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// The error allowed in a dtype, as a share of an element's size or of a quarter of the largest's.
double tolerance_of(DType dtype);

/// NaNs and infinities must match, and so must values that are all zeros. Where the values are sums that may cancel,
/// `terms` is their usual size when they do not, and an error may be a share of that too.
testing::AssertionResult is_close(const Tensor& actual, const std::vector<double>& expected, double tolerance,
                                  double terms = 0);
testing::AssertionResult is_close(const Tensor& actual, const std::vector<double>& expected);
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected);

/// Whether the error's norm is within a few roundings of the values' own, or of `terms` for each. The errors of very
/// few values do not average out, so they may be five times as large.
testing::AssertionResult is_close_in_norm(const Tensor& actual, const std::vector<double>& expected, double terms = 0);

/// Whether the call throws an Error whose message holds all these parts.
testing::AssertionResult refuses(const std::function<void()>& call, const std::vector<std::string>& parts);

/// An empty folder for a test's files.
std::filesystem::path fresh_folder();
/// A file there with these bytes.
std::filesystem::path file_holding(const std::string& bytes);

/// Tests that run on the CPU and on a GPU, and are skipped for the GPU where there is none.
class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override;

  static Device device() { return Device::parse(GetParam()); }
  static Tensor constant(const std::vector<double>& values, const Shape& shape, DType dtype = DType::f32);
  static Tensor constant(const std::vector<double>& values) { return constant(values, values.size()); }
  static Tensor learnable(const std::vector<double>& values, const Shape& shape, DType dtype = DType::f32);
  static Tensor learnable(const std::vector<double>& values) { return learnable(values, values.size()); }
  static Tensor indices(const std::vector<int64_t>& values) { return tensor(values, device()); }
};

/// The attention kernel that a test wants, or the nearest that can run on q's device in q's dtype.
AttentionKernel runnable(AttentionKernel wanted, const Tensor& q);

/// Likewise for sddmm and spmm.
ProductKernel runnable(ProductKernel wanted, const Tensor& x, const Pattern& pattern);

/// Calls the body once for each instruction set below the processor's best.
void on_older_instruction_sets(const std::function<void()>& body);

inline constexpr std::array kProductKernels{ProductKernel::rows, ProductKernel::entries, ProductKernel::tiles,
                                            ProductKernel::cusparse, ProductKernel::tiny};
inline constexpr std::array kAttentionKernels{AttentionKernel::rows, AttentionKernel::tiles16, AttentionKernel::tiles32,
                                              AttentionKernel::tiles64, AttentionKernel::mixed};

}  // namespace lacuna::test

#define EXPECT_CLOSE(...) EXPECT_TRUE(::lacuna::test::is_close(__VA_ARGS__))
#define EXPECT_REFUSED(call, ...) EXPECT_TRUE(::lacuna::test::refuses([&] { static_cast<void>(call); }, {__VA_ARGS__}))

#define LACUNA_DEVICE_SUITE(Suite)        \
  using Suite = ::lacuna::test::OnDevice; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu", "cuda"), [](const auto& each) { return each.param; })
