#include "lacuna/tensor/cuda/runtime.h"

#include <nvtx3/nvToolsExt.h>

#include <cstdint>
#include <deque>
#include <mutex>
#include <utility>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna::detail {
namespace {

using cuda::check;

thread_local int selected = 0;
/// A capture has a stream of its own, so that other threads' work stays out of the graph.
thread_local cudaStream_t capturing = nullptr;

struct Context {
  std::once_flag started;
  cudaStream_t stream = nullptr;
  cuda::BadIndex* report = nullptr;
  std::mutex report_mutex;
  int multiprocessors = 0;
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

/// The selected device's. Contexts are never destroyed: tensors may be freed while the process exits.
Context& context() {
  static auto& contexts = *new std::deque<Context>(gpu::device_count());
  Context& found = contexts[selected];
  std::call_once(found.started, [&] {
    const int architecture = gpu::architecture(selected);
    require(architecture >= 80, "GPU ", selected, " is sm_", architecture, ", but Lacuna needs sm_80 or later");
    check(cudaStreamCreateWithFlags(&found.stream, cudaStreamNonBlocking));
    void* report = nullptr;
    check(cudaHostAlloc(&report, sizeof(cuda::BadIndex), cudaHostAllocMapped));
    found.report = new (report) cuda::BadIndex{};
    found.multiprocessors = gpu::multiprocessors(selected);
  });
  return found;
}

}  // namespace

namespace cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a later call would report it again.
  fail("CUDA error: ", cudaGetErrorString(status));
}

int current_device() { return selected; }
cudaStream_t stream() { return capturing != nullptr && current_capture() != nullptr ? capturing : context().stream; }
int multiprocessor_count() { return context().multiprocessors; }
BadIndex* bad_index_report() { return context().report; }

}  // namespace cuda

namespace gpu {

int device_count() {
  static const int count = [] {
    int found = 0;
    return cudaGetDeviceCount(&found) == cudaSuccess ? found : 0;
  }();
  return count;
}

std::string why_absent() {
  int found = 0;
  return text("no GPU is available (", cudaGetErrorString(cudaGetDeviceCount(&found)), ")");
}

int architecture(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

int multiprocessors(int device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

std::size_t total_memory(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device));
  return properties.totalGlobalMem;
}

void select(int device) {
  check(cudaSetDevice(device));
  selected = device;
}

void* allocate(int device, std::size_t bytes) {
  select(device);
  void* data = nullptr;
  const cudaError_t status = cudaMallocAsync(&data, bytes, context().stream);
  if (status != cudaErrorMemoryAllocation) check(status);
  cudaGetLastError();
  return status == cudaSuccess ? data : nullptr;
}

void release(int device, void* data) {
  // Destructors call this, between the launches of another device's kernel or after the driver has shut down.
  const int previous = std::exchange(selected, device);
  if (cudaSetDevice(device) == cudaSuccess) cudaFreeAsync(data, context().stream);
  selected = previous;
  if (previous != device) cudaSetDevice(previous);
}

void fill_bytes(int device, void* data, int byte, std::size_t bytes) {
  select(device);
  check(cudaMemsetAsync(data, byte, bytes, cuda::stream()));
}

void upload(int device, void* to, const void* from, std::size_t bytes) {
  select(device);
  // The call returns once pageable memory has been read, so the caller may free it.
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cuda::stream()));
}

void download(int device, void* to, const void* from, std::size_t bytes) {
  select(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cuda::stream()));
  synchronize(device);
}

void wait(int device) noexcept {
  if (current_capture() == nullptr && cudaSetDevice(device) == cudaSuccess) cudaDeviceSynchronize();
  cudaSetDevice(selected);
}

CUstream_st* stream(int device) {
  select(device);
  return cuda::stream();
}

std::shared_ptr<void> capture(int device, const std::function<void()>& work) {
  select(device);
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
  const std::shared_ptr<void> stream_owner(created, cudaStreamDestroy);
  const Override own_stream(capturing, created);
  // Relaxed, because memory for the graph is allocated on the device's stream meanwhile.
  check(cudaStreamBeginCapture(created, cudaStreamCaptureModeRelaxed));
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(created, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph_owner(graph, cudaGraphDestroy);
  cudaGetLastError();
  if (failure != nullptr) std::rethrow_exception(failure);
  check(ended);
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiate(&runnable, graph));
  return {runnable, cudaGraphExecDestroy};
}

void replay(int device, void* graph) { check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream(device))); }

void begin_range(const char* name) { nvtxRangePushA(name); }
void end_range() { nvtxRangePop(); }

void synchronize(int device) {
  require_no_capture("waiting for the GPU");
  select(device);
  Context& state = context();
  check(cudaStreamSynchronize(state.stream));
  const std::scoped_lock lock(state.report_mutex);
  if (state.report->op == nullptr) return;
  const cuda::BadIndex bad = std::exchange(*state.report, {});
  if (bad.argument != nullptr)
    throw Error(text(bad.op, ": ", bad.argument, " must be from 0 to 1, but one is ", bad.probability,
                     " (an earlier kernel on the GPU met it)"));
  throw Error(text(bad.op, ": index ", bad.index, " is out of range for size ", bad.size,
                   " (an earlier kernel on the GPU met it, and skipped it)"));
}

}  // namespace gpu
}  // namespace lacuna::detail
