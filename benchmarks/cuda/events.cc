#include <cuda_runtime_api.h>

#include "benchmarks/gpu.h"

namespace lacuna::benchmarks {

double gpu_seconds(const std::function<void()>& work) {
  const auto check = [](cudaError_t status) {
    if (status != cudaSuccess) throw Error(cudaGetErrorString(status));
  };
  const auto event_now = [&] {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event));
    std::shared_ptr<CUevent_st> owned(event, cudaEventDestroy);
    check(cudaEventRecord(event, cuda_stream(Device::cuda())));
    return owned;
  };
  const auto start = event_now();
  work();
  const auto end = event_now();
  float milliseconds = 0;
  check(cudaEventSynchronize(end.get()));
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
  return milliseconds / 1000;
}

}  // namespace lacuna::benchmarks
