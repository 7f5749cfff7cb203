// Machines that are not to hand, shown to Lacuna through a mock of CUDA's runtime.

#include <cuda_runtime_api.h>
#include <dlpack/dlpack.h>
#include <lacuna/io/dlpack.h>

#include <cstdlib>

#include "tests/support/checks.h"

namespace lacuna::detail::cuda {
void allow_shared_memory(const void* kernel, int bytes);
}  // namespace lacuna::detail::cuda

namespace {

struct Machine {
  std::vector<int> generations{9};
  int driver = 13000;
  cudaError_t counting = cudaSuccess, finding_kernels = cudaSuccess;
  bool has_pools = true;
  int current = 0, shared_bytes = 0, blocks = 0;
} machine;

cudaError_t take(void** data, std::size_t bytes) {
  *data = std::malloc(bytes);
  ++machine.blocks;
  return cudaSuccess;
}

cudaError_t give_back(void* data) {
  std::free(data);
  --machine.blocks;
  return cudaSuccess;
}

template <class T>
cudaError_t set(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(machine.generations.size());
  return machine.counting;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  if (name == cudaDevAttrMemoryPoolsSupported) return set(value, int{machine.has_pools});
  return set(value, name == cudaDevAttrComputeCapabilityMajor ? machine.generations.at(device) : 5);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) {
  return set(&out->totalGlobalMem, std::size_t{1} << 30);
}
cudaError_t cudaDriverGetVersion(int* version) { return set(version, machine.driver); }
cudaError_t cudaGetDevice(int* device) { return set(device, machine.current); }
cudaError_t cudaSetDevice(int device) { return set(&machine.current, device); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return machine.finding_kernels; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int bytes) {
  return set(&machine.shared_bytes, bytes);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, std::size_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) { return set(data, std::malloc(bytes)); }
cudaError_t cudaMalloc(void** data, std::size_t bytes) { return take(data, bytes); }
cudaError_t cudaFree(void* data) { return give_back(data); }
cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t) {
  return machine.has_pools ? take(data, bytes) : cudaErrorNotSupported;
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  return machine.has_pools ? give_back(data) : cudaErrorNotSupported;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace lacuna::test {
namespace {

/// Lacuna looks at a machine only once, so each gets a process. `said` is a pattern for all that goes to stderr.
void expect_on(const Machine& mock, const std::function<bool()>& holds, const std::string& said = "") {
  const auto run = [&] {
    machine = mock;
    _exit(holds() ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "^" + said + "$");
}

bool best_is_the_cpu() { return Device::best().is_cpu() && Device::parse("best").is_cpu(); }

TEST(BestDevice, IsTheFirstGpuThatServes) {
  expect_on({}, [] { return Device::best() == Device::cuda(0); });
  expect_on(
      {.generations = {7, 9, 9}}, [] { return Device::best() == Device::cuda(1) && machine.current == 0; },
      "Lacuna uses cuda:1, since GPU 0 is sm_75[^\n]*\n");
}

TEST(BestDevice, SaysOnceWhyItIsTheCpu) {
  expect_on({.generations = {7}}, best_is_the_cpu, "Lacuna uses cpu, since GPU 0 is sm_75[^\n]*\n");
  expect_on({.finding_kernels = cudaErrorNoKernelImageForDevice}, best_is_the_cpu, "[^\n]*no kernel image[^\n]*\n");
  expect_on({.driver = 11040, .counting = cudaErrorInsufficientDriver}, best_is_the_cpu, "[^\n]*insufficient[^\n]*\n");
}

TEST(BestDevice, SaysNothingWhereNoGpuIsExpected) {
  expect_on({.driver = 0, .counting = cudaErrorInsufficientDriver}, best_is_the_cpu);
  expect_on({.counting = cudaErrorNoDevice}, best_is_the_cpu);
}

TEST(Runtime, AllocatesWithoutMemoryPools) {
  expect_on({.has_pools = false}, [] {
    Tensor x = empty({100}, Device::cuda());
    const int taken = machine.blocks;
    x = {};
    return taken == 1 && machine.blocks == 0;
  });
}

TEST(Runtime, DeletersLeaveTheCurrentGpuAlone) {
  expect_on({.generations = {9, 9, 9}}, [] {
    Tensor borrowed = from_dlpack(to_dlpack(empty({100}, Device::cuda(1))));
    cudaSetDevice(2);
    borrowed = {};
    return machine.current == 2 && machine.blocks == 0;
  });
}

TEST(Runtime, NeverLowersAKernelsSharedMemory) {
  expect_on({}, [] {
    for (const int bytes : {50'000, 90'000, 60'000}) detail::cuda::allow_shared_memory(&machine, bytes);
    return machine.shared_bytes == 90'000;
  });
}

}  // namespace
}  // namespace lacuna::test
