#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "lacuna/distributed/detail/mpi_transport.h"
#include "lacuna/distributed/detail/watchdog.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using distributed::ReduceOp;

void check(cudaError_t status) { require(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status)); }

std::string complaint_about(ncclResult_t status) {
  return text("NCCL error: ", ncclGetErrorString(status), "; NCCL_DEBUG=WARN tells more");
}

void check(ncclResult_t status) {
  if (status != ncclSuccess) fail(complaint_about(status));
}

/// Empty if no transfer has failed in the background, as when a link is lost. Its kernel would then wait for ever.
std::string failure_of(ncclComm_t ranks) {
  ncclResult_t status = ncclSuccess;
  if (const ncclResult_t asking = ncclCommGetAsyncError(ranks, &status); asking != ncclSuccess) status = asking;
  if (status == ncclSuccess || status == ncclInProgress) return {};
  return "a transfer has failed, so the latest results on the GPU are void: " + complaint_about(status);
}

ncclDataType_t type_of(const Tensor& x) {
  switch (x.dtype()) {
    case DType::f64: return ncclFloat64;
    case DType::f32: return ncclFloat32;
    case DType::i64: return ncclInt64;
    case DType::i32: return ncclInt32;
    default: return element_size(x.dtype()) == 2 ? ncclFloat16 : ncclUint8;  // 16 bits are only ever moved.
  }
}

/// Calls visit(rank, address, count) for each rank's piece of x that is not empty.
template <class Visit>
void for_pieces(const Tensor& x, const Shares& shares, const Visit& visit) {
  auto* address = static_cast<std::byte*>(x.data_ptr());
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    if (shares[rank] > 0) check(visit(rank, address, shares[rank]));
    address += shares[rank] * element_size(x.dtype());
  }
}

bool are_even(const Shares& shares) { return std::ranges::count(shares, shares[0]) == std::ssize(shares); }

/// NCCL works on a stream of its own, and events order that with the ops' stream. In a capture they are the graph's
/// edges.
class NcclTransport final : public Transport {
 public:
  NcclTransport(MpiTransport& mpi, Device device) : device_(device) {
    ncclUniqueId id{};
    if (mpi.rank() == 0) check(ncclGetUniqueId(&id));
    id = mpi.gathered(std::vector{id}).front();
    cuda_stream(device_);  // Makes the GPU current.
    // The higher priority lets a bucket leave although the walk's kernels fill the GPU.
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest));
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    check(ncclCommInitRank(&ranks_, mpi.size(), id, mpi.rank()));
    watchdog_ = std::make_unique<Watchdog>([ranks = ranks_] { return failure_of(ranks); },
                                           [ranks = ranks_] { ncclCommAbort(ranks); });
  }

  ~NcclTransport() override {
    cudaStreamSynchronize(stream_);
    if (watchdog_->stop()) ncclCommDestroy(ranks_);
    cudaEventDestroy(event_);
    cudaStreamDestroy(stream_);
  }

  void all_reduce(const Tensor& in, const Tensor& out, ReduceOp op) override {
    start_reduction(in, out, op == ReduceOp::max ? ncclMax : op == ReduceOp::min ? ncclMin : ncclSum);
    join();
  }

  void all_gather(const Tensor& in, const Tensor& out, const Shares& shares) override {
    run([&] {
      if (are_even(shares))
        return check(ncclAllGather(in.data_ptr(), out.data_ptr(), shares[0], type_of(in), ranks_, stream_));
      for_pieces(out, shares, [&](int root, void* piece, std::size_t count) {
        return ncclBroadcast(in.numel() > 0 ? in.data_ptr() : piece, piece, count, type_of(in), root, ranks_, stream_);
      });
    });
  }

  void reduce_scatter(const Tensor& in, const Tensor& out, const Shares& shares) override {
    run([&] {
      if (are_even(shares))
        return check(
            ncclReduceScatter(in.data_ptr(), out.data_ptr(), shares[0], type_of(in), ncclSum, ranks_, stream_));
      for_pieces(in, shares, [&](int root, const void* piece, std::size_t count) {
        return ncclReduce(piece, out.data_ptr(), count, type_of(in), ncclSum, root, ranks_, stream_);
      });
    });
  }

  void broadcast(const Tensor& in_out, int root) override {
    void* data = in_out.data_ptr();
    run([&] { check(ncclBroadcast(data, data, in_out.numel(), type_of(in_out), root, ranks_, stream_)); });
  }

  void all_to_all(const Tensor& in, const Shares& sent, const Tensor& out, const Shares& received) override {
    run([&] {
      for_pieces(in, sent, [&](int peer, const void* piece, std::size_t count) {
        return ncclSend(piece, count, type_of(in), peer, ranks_, stream_);
      });
      for_pieces(out, received, [&](int peer, void* piece, std::size_t count) {
        return ncclRecv(piece, count, type_of(in), peer, ranks_, stream_);
      });
    });
  }

  void start_sum(const Tensor& in, const Tensor& out) override {
    in_use_.insert(in_use_.end(), {in, out});
    start_reduction(in, out, ncclSum);
  }

  void finish_sums() override {
    if (!in_use_.empty()) join();
    in_use_.clear();
  }

  void require_working() override { watchdog_->require_working(); }

 private:
  void order(cudaStream_t first, cudaStream_t second) {
    check(cudaEventRecord(event_, first));
    check(cudaStreamWaitEvent(second, event_, 0));
  }
  void fork() { order(cuda_stream(device_), stream_); }
  void join() { order(stream_, cuda_stream(device_)); }

  void start_reduction(const Tensor& in, const Tensor& out, ncclRedOp_t op) {
    const auto working = watchdog_->require_working();
    fork();
    check(ncclAllReduce(in.data_ptr(), out.data_ptr(), in.numel(), type_of(in), op, ranks_, stream_));
  }

  /// As one group, so that sends and receives do not wait for each other.
  template <class Calls>
  void run(const Calls& calls) {
    const auto working = watchdog_->require_working();
    fork();
    check(ncclGroupStart());
    try {
      calls();
    } catch (...) {
      ncclGroupEnd();  // An open group would hold back all of this thread's later calls to NCCL.
      throw;
    }
    check(ncclGroupEnd());
    join();
  }

  Device device_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  ncclComm_t ranks_ = nullptr;
  std::unique_ptr<Watchdog> watchdog_;
  /// The allocator knows only the ops' stream, so these must not be freed before that has waited for this one.
  std::vector<Tensor> in_use_;
};

}  // namespace

std::shared_ptr<Transport> connect_nccl(MpiTransport& mpi, Device device) {
  // A launcher may show each rank its own GPU as number 0, so numbers say nothing.
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.index()));
  std::array<char, sizeof(properties.uuid)> uuid{};
  std::memcpy(uuid.data(), &properties.uuid, uuid.size());
  const auto uuids = mpi.gathered(std::vector<decltype(uuid)>{uuid});
  if (std::set(uuids.begin(), uuids.end()).size() < uuids.size()) return nullptr;
  return std::make_shared<NcclTransport>(mpi, device);
}

}  // namespace lacuna::detail
