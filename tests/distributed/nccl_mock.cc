// NCCL's failures, shown to its transport through a mock. It needs the headers of CUDA and NCCL, but no GPU.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <atomic>
#include <thread>

#include "lacuna/distributed/detail/mpi_transport.h"
#include "tests/support/checks.h"

namespace {

struct Nccl {
  std::atomic<ncclResult_t> background = ncclSuccess;
  std::atomic<bool> is_aborted = false;
  ncclResult_t sending = ncclSuccess;
  int open_groups = 0, reductions = 0, destroyed = 0;
};
std::unique_ptr<Nccl> nccl;

ncclResult_t count(int& counter, int change) {
  counter += change;
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUstream_st* lacuna::cuda_stream(Device) { return nullptr; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int*, int*) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t*, unsigned, int) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }
ncclResult_t ncclCommInitRank(ncclComm_t*, int, ncclUniqueId, int) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return count(nccl->destroyed, 1); }
ncclResult_t ncclGroupStart() { return count(nccl->open_groups, 1); }
ncclResult_t ncclGroupEnd() { return count(nccl->open_groups, -1); }
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return nccl->sending; }
ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return count(nccl->reductions, 1);
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* status) {
  *status = nccl->background;
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t) {
  nccl->is_aborted = true;
  return ncclSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace lacuna::test {
namespace {

detail::MpiTransport* mpi = nullptr;

std::shared_ptr<detail::Transport> connect() {
  nccl = std::make_unique<Nccl>();
  return detail::connect_nccl(*mpi, Device::cpu());
}

TEST(MockNccl, ACallThatFailsClosesItsGroup) {
  auto transport = connect();
  nccl->sending = ncclInvalidArgument;
  EXPECT_REFUSED(transport->all_to_all(ones({2}), {2}, empty({2}), {2}), "NCCL error", "invalid argument");
  EXPECT_EQ(nccl->open_groups, 0);
  transport.reset();
  EXPECT_EQ(nccl->destroyed, 1);
}

TEST(MockNccl, AFailureInTheBackgroundEndsTheWaitAndIsAnError) {
  auto transport = connect();
  transport->start_sum(ones({2}), empty({2}));
  transport->require_working();
  nccl->background = ncclRemoteError;
  while (!nccl->is_aborted) std::this_thread::yield();  // As a kernel would wait.
  EXPECT_REFUSED(transport->require_working(), "a transfer has failed", "remote process");
  EXPECT_REFUSED(transport->start_sum(ones({2}), empty({2})), "a transfer has failed");
  transport.reset();
  EXPECT_EQ(nccl->reductions, 1);
  EXPECT_EQ(nccl->destroyed, 0);
}

}  // namespace
}  // namespace lacuna::test

int main(int argc, char** argv) {
  lacuna::detail::MpiTransport mpi;
  lacuna::test::mpi = &mpi;
  testing::InitGoogleMock(&argc, argv);
  const int status = RUN_ALL_TESTS();
  lacuna::test::mpi = nullptr;
  mpi.close();
  return status;
}
