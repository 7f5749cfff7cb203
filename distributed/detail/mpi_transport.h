#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "lacuna/distributed/detail/transport.h"

namespace lacuna::detail {

/// All the calls to MPI. A GPU's tensors pass through the host's memory, so any build of MPI serves.
class MpiTransport final : public Transport {
 public:
  /// Starts MPI if nothing has.
  MpiTransport();
  ~MpiTransport() override;

  /// Collective. Ends MPI if this started it.
  void close();
  /// For when other ranks may be waiting for this one. The program can still report its error first.
  static void abort_job_at_exit();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return local_rank_; }

  /// MPI may have been started for its first thread alone.
  void require_allowed_thread() const;

  /// Every rank's values, one rank after another. All give as many.
  template <class T>
  std::vector<T> gathered(const std::vector<T>& own) {
    std::vector<T> all(own.size() * size());
    gather_bytes(std::as_bytes(std::span(own)), all.data());
    return all;
  }
  /// From what this rank will send to each, what it will receive from each.
  Shares answering(const Shares& sent);
  /// Only these two ranks call it. Fills x on rank `to`, where it is contiguous, with x of rank `from`.
  void pass(const Tensor& x, int from, int to);

  void all_reduce(const Tensor& in, const Tensor& out, distributed::ReduceOp op) override;
  void all_gather(const Tensor& in, const Tensor& out, const Shares& shares) override;
  void reduce_scatter(const Tensor& in, const Tensor& out, const Shares& shares) override;
  void broadcast(const Tensor& in_out, int root) override;
  void all_to_all(const Tensor& in, const Shares& sent, const Tensor& out, const Shares& received) override;
  void start_sum(const Tensor& in, const Tensor& out) override;
  void finish_sums() override;
  /// MPI moves data only inside its calls, so the sums that have begun want this one now and then.
  void advance_sums();

  /// MPI counts in ints, so more elements than this go in parts. All ranks have the same.
  int part_size = std::numeric_limits<int>::max();

 private:
  struct State;

  void gather_bytes(std::span<const std::byte> own, void* all);

  std::unique_ptr<State> state_;
  int rank_ = 0, size_ = 1, local_rank_ = 0;
};

}  // namespace lacuna::detail
