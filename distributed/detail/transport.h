#pragma once

#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "lacuna/distributed/collectives.h"

namespace lacuna::detail {

/// A number for each rank: the lengths of pieces that lie one after another.
using Shares = std::vector<int64_t>;

inline Shares even_shares(int64_t count, int ranks) {
  Shares shares(ranks, count / ranks);
  for (int rank = 0; rank < count % ranks; ++rank) ++shares[rank];
  return shares;
}

inline int64_t total_of(const Shares& shares) { return std::accumulate(shares.begin(), shares.end(), int64_t{0}); }

inline distributed::Range range_of(const Shares& shares, int rank) {
  const int64_t begin = std::accumulate(shares.begin(), shares.begin() + rank, int64_t{0});
  return {begin, begin + shares[rank]};
}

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

/// Collective. Null if two ranks share a GPU, which NCCL refuses. A build without CUDA lacks it.
[[gnu::weak]] std::shared_ptr<Transport> connect_nccl(MpiTransport& mpi, Device device);

}  // namespace lacuna::detail
