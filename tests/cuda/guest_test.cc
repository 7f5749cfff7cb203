// Lacuna beside a program's own use of CUDA, on a real GPU.

#include <cuda_runtime_api.h>
#include <dlpack/dlpack.h>
#include <lacuna/io/dlpack.h>

#include <thread>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using Guest = OnDevice;
INSTANTIATE_TEST_SUITE_P(, Guest, testing::Values("cuda"), [](const auto& each) { return each.param; });

TEST_P(Guest, HasReadPinnedMemoryBeforeItGoesBackToItsLender) {
  static constexpr int64_t kCount = 1 << 20;
  void* pinned = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, kCount * sizeof(float)), cudaSuccess);
  std::fill_n(static_cast<float*>(pinned), kCount, 1.0F);
  int64_t size = kCount;
  DLManagedTensor lent{
      {pinned, {kDLCUDAHost, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0}, nullptr, [](DLManagedTensor* self) {
        std::fill_n(static_cast<float*>(self->dl_tensor.data), kCount, 0.0F);
      }};
  const Tensor busy = ones({4096, 4096}, device());
  for (int i = 0; i < 10; ++i) matmul(busy, busy);
  const Tensor uploaded = to(from_dlpack(&lent), device());
  EXPECT_EQ(sum(uploaded).item<double>(), kCount);
  cudaFreeHost(pinned);
}

TEST_P(Guest, DeletersLeaveAnotherThreadsCaptureWhole) {
  const Tensor x = zeros({4}, device());
  std::vector<Tensor> borrowed(8);
  for (Tensor& each : borrowed) each = from_dlpack(to_dlpack(ones({1000}, device())));
  CapturedStep step(device(), [&] {
    x += 1;
    std::thread([&] { borrowed.pop_back(); }).join();
    return clone(x);
  });
  for (int i = 0; i < 6; ++i) step();
  EXPECT_CLOSE(x, {6, 6, 6, 6});
}

TEST_P(Guest, EmptyCacheGivesTheMemoryBackAtOnce) {
  set_memory_checks(false);
  cudaMemPool_t pool = nullptr;
  ASSERT_EQ(cudaDeviceGetMemPool(&pool, 0), cudaSuccess);
  const auto reserved = [&] {
    int64_t bytes = 0;
    cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes);
    return bytes;
  };
  zeros({1 << 28}, device());
  const int64_t cached = reserved();
  empty_cache(device());
  EXPECT_GT(cached - reserved(), 900 << 20);
}

}  // namespace
}  // namespace lacuna::test
