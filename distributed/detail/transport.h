#pragma once

#include <memory>

#include "lacuna/distributed/collectives.h"
#include "lacuna/distributed/detail/shares.h"

namespace lacuna::detail {

/// What MPI and NCCL both do. Tensors are contiguous, shares count elements, and the ranks have agreed on the call.
/// Reductions are never given a 16-bit dtype or ReduceOp::mean, and max and min may drop a NaN.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void all_reduce(const Tensor& in, const Tensor& out, distributed::ReduceOp op) = 0;
  virtual void all_gather(const Tensor& in, const Tensor& out, const Shares& shares) = 0;
  virtual void reduce_scatter(const Tensor& in, const Tensor& out, const Shares& shares) = 0;
  virtual void broadcast(const Tensor& in_out, int root) = 0;
  virtual void all_to_all(const Tensor& in, const Shares& sent, const Tensor& out, const Shares& received) = 0;

  /// An all_reduce that goes on beside other work. `out` may be read after finish_sums().
  virtual void start_sum(const Tensor& in, const Tensor& out) = 0;
  virtual void finish_sums() = 0;

  /// Throws if a transfer has failed after its call returned.
  virtual void require_working() {}
};

class MpiTransport;

/// Collective. Null if two ranks share a GPU, which NCCL refuses. A build without CUDA links cuda/absent.cc for it.
std::shared_ptr<Transport> connect_nccl(MpiTransport& mpi, Device device);

}  // namespace lacuna::detail
