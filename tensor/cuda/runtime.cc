#include "lacuna/tensor/cuda/runtime.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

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

using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

/// A lower number is a higher priority.
OwnedStream new_stream(int priority) {
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, priority));
  return {created, cudaStreamDestroy};
}

/// An event after the work that the stream has so far.
std::shared_ptr<void> end_of(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  std::shared_ptr<void> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream));
  return owner;
}

/// The streams that the branches of this thread's capture take in turn.
thread_local std::vector<OwnedStream>* side_streams = nullptr;

struct Context {
  std::atomic<bool> is_started = false;
  cudaStream_t stream = nullptr;
  cuda::BadIndex* report = nullptr;
  int multiprocessors = 0;
  bool has_pools = false;  ///< Some virtual GPUs have none.
  bool can_launch_early = false;

  std::mutex mutex;  ///< Guards the start, the report and all below.
  std::map<const void*, int> allowed_shared_bytes;
  int captures = 0;
  std::vector<std::shared_ptr<void>> kept_until_idle;
};

/// For destructors, which run at any moment: between the launches of another GPU's kernels, during another
/// library's capture, or after the driver has shut down.
class Visit {
 public:
  explicit Visit(int device) : selection_(selected, device) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    status_ = cudaGetDevice(&previous_);
    if (status_ == cudaSuccess) status_ = cudaSetDevice(device);
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (status_ == cudaSuccess && previous_ != selected) cudaSetDevice(previous_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  cudaError_t status() const { return status_; }

 private:
  Override<int> selection_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  int previous_ = 0;
  cudaError_t status_;
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

/// Contexts are never destroyed: tensors may be freed while the process exits.
Context& context_of(int device) {
  static auto& contexts = *new std::deque<Context>(gpu::device_count());
  return contexts[device];
}

void require_architecture(int device) {
  const int architecture = gpu::architecture(device);
  require(architecture >= 80, "GPU ", device, " is sm_", architecture, ", but Lacuna needs sm_80 or later");
}

/// The selected device's, ready for work.
Context& context() {
  Context& found = context_of(selected);
  if (found.is_started) return found;
  const std::scoped_lock lock(found.mutex);
  if (found.is_started) return found;
  require_architecture(selected);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, cuda::any_kernel()));
  check(cudaStreamCreateWithFlags(&found.stream, cudaStreamNonBlocking));
  void* report = nullptr;
  check(cudaHostAlloc(&report, sizeof(cuda::BadIndex), cudaHostAllocMapped));
  found.report = new (report) cuda::BadIndex{};
  found.multiprocessors = gpu::multiprocessors(selected);
  found.has_pools = attribute(cudaDevAttrMemoryPoolsSupported, selected) != 0;
  found.can_launch_early = attributes.ptxVersion >= 90;
  found.is_started = true;
  return found;
}

/// Waiting for a whole GPU would break any capture on it, so the last capture to end does that in its place.
void release_kept(int device) noexcept {
  Context& state = context_of(device);
  std::vector<std::shared_ptr<void>> released;
  const std::scoped_lock lock(state.mutex);
  if (state.captures > 0 || state.kept_until_idle.empty()) return;
  if (const Visit visit(device); visit.status() == cudaSuccess) cudaDeviceSynchronize();
  released.swap(state.kept_until_idle);
}

void count_captures(int device, int change) {
  const std::scoped_lock lock(context_of(device).mutex);
  context_of(device).captures += change;
}

}  // namespace

namespace cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a later call would report it again.
  fail("CUDA error: ", cudaGetErrorString(status));
}

int current_device() { return selected; }
cudaStream_t stream() { return capturing != nullptr && is_capturing() ? capturing : context().stream; }
int multiprocessor_count() { return context().multiprocessors; }
bool can_launch_early() { return context().can_launch_early; }
BadIndex* bad_index_report() { return context().report; }

void allow_shared_memory(const void* kernel, int bytes) {
  Context& state = context();
  const std::scoped_lock lock(state.mutex);
  // The allowance is one for all threads, so it only ever grows.
  int& allowed = state.allowed_shared_bytes[kernel];
  if (bytes <= allowed) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed = bytes;
}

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

bool has_broken_driver() {
  int version = 0, found = 0;
  const cudaError_t status = cudaGetDeviceCount(&found);
  return status != cudaSuccess && status != cudaErrorNoDevice && cudaDriverGetVersion(&version) == cudaSuccess &&
         version > 0;
}

void start(int device) {
  require_architecture(device);
  const Visit visit(device);
  check(visit.status());
  context();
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
  const cudaError_t status =
      context().has_pools ? cudaMallocAsync(&data, bytes, context().stream) : cudaMalloc(&data, bytes);
  if (status != cudaErrorMemoryAllocation) check(status);
  cudaGetLastError();
  return status == cudaSuccess ? data : nullptr;
}

void release(int device, void* data) {
  const Context& state = context_of(device);
  const Visit visit(device);
  if (visit.status() == cudaSuccess) state.has_pools ? cudaFreeAsync(data, state.stream) : cudaFree(data);
}

void fill_bytes(int device, void* data, int byte, std::size_t bytes) {
  select(device);
  check(cudaMemsetAsync(data, byte, bytes, cuda::stream()));
}

void upload(int device, void* to, const void* from, std::size_t bytes) {
  select(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cuda::stream()));
  // Ordinary memory has been read by now, but pinned memory is read only when the stream gets there.
  cudaPointerAttributes source{};
  check(cudaPointerGetAttributes(&source, from));
  if (source.type != cudaMemoryTypeUnregistered) check(cudaStreamSynchronize(cuda::stream()));
}

void download(int device, void* to, const void* from, std::size_t bytes) {
  select(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, cuda::stream()));
  synchronize(device);
}

void wait(int device) noexcept {
  const Context& state = context_of(device);
  if (!state.is_started) return;
  if (const Visit visit(device); visit.status() == cudaSuccess) cudaStreamSynchronize(state.stream);
}

void release_when_idle(int device, std::shared_ptr<void> owner) noexcept {
  {
    Context& state = context_of(device);
    const std::scoped_lock lock(state.mutex);
    state.kept_until_idle.push_back(std::move(owner));
  }
  release_kept(device);
}

CUstream_st* stream(int device) {
  select(device);
  return cuda::stream();
}

std::shared_ptr<void> capture(int device, const std::function<void()>& work) {
  select(device);
  count_captures(device, 1);
  const std::shared_ptr<void> at_the_end(nullptr, [device](void* /*none*/) {
    count_captures(device, -1);
    release_kept(device);
  });
  const OwnedStream trunk = new_stream(-1);
  cudaStream_t created = trunk.get();
  std::vector<OwnedStream> sides;
  const Override own_stream(capturing, created);
  const Override own_sides(side_streams, &sides);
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
  check(cudaGraphInstantiate(&runnable, graph, cudaGraphInstantiateFlagUseNodePriority));
  return {runnable, cudaGraphExecDestroy};
}

std::shared_ptr<void> branch(const Work& work) {
  constexpr std::size_t kSideStreams = 3;
  select(selected);
  std::vector<OwnedStream>& sides = *side_streams;
  if (sides.size() < kSideStreams) sides.push_back(new_stream(0));
  std::rotate(sides.begin(), sides.end() - 1, sides.end());
  cudaStream_t side = sides[0].get();
  const std::shared_ptr<void> start = end_of(capturing);
  try {
    const Override on_the_side(capturing, side);
    join(start.get());
    work();
  } catch (...) {
    join(end_of(side).get());
    throw;
  }
  return end_of(side);
}

void join(void* end) { check(cudaStreamWaitEvent(capturing, static_cast<cudaEvent_t>(end))); }

void replay(int device, void* graph) { check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream(device))); }

void begin_range(const char* name) { nvtxRangePushA(name); }
void end_range() { nvtxRangePop(); }

void synchronize(int device) {
  require_no_capture("waiting for the GPU");
  select(device);
  Context& state = context();
  check(cudaStreamSynchronize(state.stream));
  const std::scoped_lock lock(state.mutex);
  if (state.report->op == nullptr) return;
  const cuda::BadIndex bad = std::exchange(*state.report, {});
  if (bad.fault != nullptr)
    throw Error(text(bad.op, ": ", bad.fault, " (an earlier kernel on the GPU met it, at query ", bad.index, ")"));
  if (bad.argument != nullptr)
    throw Error(text(bad.op, ": ", bad.argument, " must be from 0 to 1, but one is ", bad.probability,
                     " (an earlier kernel on the GPU met it)"));
  throw Error(text(bad.op, ": index ", bad.index, " is out of range for size ", bad.size,
                   " (an earlier kernel on the GPU met it, and skipped it)"));
}

}  // namespace gpu
}  // namespace lacuna::detail
