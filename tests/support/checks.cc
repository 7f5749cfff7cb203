#include "tests/support/checks.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "lacuna/tensor/detail/instruction_set.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna::test {
namespace {

/// The size below which a dtype loses digits, or a kernel may give zero.
double least_size(DType dtype) { return dtype == DType::f64 ? 0x1p-1000 : dtype == DType::f16 ? 0x1p-14 : 0x1p-110; }

}  // namespace

double tolerance_of(DType dtype) {
  if (dtype == DType::f64) return 1e-10;
  if (dtype == DType::f32) return 3e-5;
  if (dtype == DType::f16) return 6e-3;
  return dtype == DType::bf16 ? 5e-2 : 0;
}

testing::AssertionResult is_close(const Tensor& actual, const std::vector<double>& expected, double tolerance,
                                  double terms) {
  if (!actual.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  const std::vector<double> values = actual.to_vector<double>();
  if (values.size() != expected.size())
    return testing::AssertionFailure() << values.size() << " elements, not " << expected.size();
  double floor = std::max(terms, least_size(actual.dtype()));
  for (const double value : expected) floor = std::isfinite(value) ? std::max(floor, std::abs(value) / 4) : floor;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i]))) continue;
    if (std::isfinite(expected[i]) &&
        std::abs(values[i] - expected[i]) <= tolerance * std::max(floor, std::abs(expected[i])))
      continue;
    return testing::AssertionFailure() << "element " << i << " of " << printed(actual.shape(), " ", actual.dtype())
                                       << " is " << values[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_close(const Tensor& actual, const std::vector<double>& expected) {
  return is_close(actual, expected, actual.defined() ? tolerance_of(actual.dtype()) : 0);
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected) {
  if (actual.defined() && actual.shape() != expected.shape())
    return testing::AssertionFailure() << printed("shape ", actual.shape(), ", not ", expected.shape());
  return is_close(actual, expected.to_vector<double>());
}

testing::AssertionResult is_close_in_norm(const Tensor& actual, const std::vector<double>& expected, double terms) {
  const std::vector<double> values = actual.to_vector<double>();
  if (values.size() != expected.size())
    return testing::AssertionFailure() << values.size() << " elements, not " << expected.size();
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != expected[i]) error = std::hypot(error, values[i] - expected[i]);
    if (std::isfinite(expected[i])) norm = std::hypot(norm, expected[i]);
  }
  const double least_norm = std::max(terms, least_size(actual.dtype())) * std::sqrt(values.size());
  const double share = error / std::max(norm, least_norm);
  const double most = tolerance_of(actual.dtype()) / (values.size() < 64 ? 1 : 5);
  if (error == 0 || share <= most) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the error is " << share << " of the norm, which is over " << most;
}

testing::AssertionResult refuses(const std::function<void()>& call, const std::vector<std::string>& parts) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos)
        return testing::AssertionFailure() << '"' << message << "\" lacks \"" << part << '"';
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

void OnDevice::SetUp() {
  if (GetParam() == std::string("cuda") && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
}

Tensor OnDevice::constant(const std::vector<double>& values, const Shape& shape, DType dtype) {
  return to(tensor(values, shape), TensorOptions(dtype, device()));
}

Tensor OnDevice::learnable(const std::vector<double>& values, const Shape& shape, DType dtype) {
  return constant(values, shape, dtype).requires_grad(true);
}

std::filesystem::path fresh_folder() {
  // Shards that are run by hand share a temporary folder.
  std::filesystem::path folder = testing::TempDir() + "/lacuna_test_files_" + std::to_string(getpid());
  std::filesystem::remove_all(folder);
  std::filesystem::create_directories(folder);
  return folder;
}

std::filesystem::path file_holding(const std::string& bytes) {
  std::filesystem::path path = fresh_folder() / "given";
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

ProductKernel runnable(ProductKernel wanted, const Tensor& x, const Pattern& pattern) {
  const bool on_gpu = x.device().is_cuda(), is_half = element_size(x.dtype()) == 2;
  if (wanted == ProductKernel::tiles && on_gpu && !is_half) return ProductKernel::rows;
  if (wanted == ProductKernel::tiny && !on_gpu) return ProductKernel::rows;
  if (wanted == ProductKernel::cusparse && (!on_gpu || is_half || pattern.shape().size() > 2))
    return ProductKernel::rows;
  return wanted;
}

AttentionKernel runnable(AttentionKernel wanted, const Tensor& q) {
  if (wanted == AttentionKernel::automatic) return wanted;
  if (q.dtype() == DType::f64) return AttentionKernel::rows;
  if (wanted == AttentionKernel::tiles16 && q.device().is_cuda() && q.dtype() == DType::f32)
    return AttentionKernel::tiles32;
  if (wanted != AttentionKernel::tiles64) return wanted;
  // The largest tiles that the device has are the choice for a large full pattern.
  const Tensor probe = empty({512, 8}, q.options());
  return attention_kernel(probe, probe, probe, patterns::full(512, 512));
}

void on_older_instruction_sets(const std::function<void()>& body) {
  using enum detail::InstructionSet;
  for (const auto& [older, name] : {std::pair(avx512_bf16, "AVX512-BF16"), std::pair(avx512, "AVX-512"),
                                    std::pair(avx2, "AVX2"), std::pair(baseline, "the baseline instruction set")}) {
    if (older >= detail::instruction_set()) continue;
    SCOPED_TRACE(name);
    const detail::Override lowered(detail::instruction_set(), older);
    body();
  }
}

}  // namespace lacuna::test
