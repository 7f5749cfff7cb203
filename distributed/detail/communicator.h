#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/distributed/detail/mpi_transport.h"

namespace lacuna::detail {

/// What stands behind a World. It keeps the ranks in step, and picks the transport. Gradient rules hold it too.
class Communicator : public std::enable_shared_from_this<Communicator> {
  MpiTransport mpi_;  // First, since the ranks' numbers come from it.

 public:
  /// Waits for the other ranks to end too, unless this one has failed.
  void end(bool has_failed) noexcept;

  /// Comes before every collective, since ranks that differ would hang or mix their data. Unless all give the same
  /// words, all throw. Returns the collective's number.
  int64_t agree(const std::string& action);
  /// Runs work that may fail on some ranks alone. Then all throw.
  void share_failure(const std::function<void()>& work);

  /// Each rank's, in order.
  std::vector<std::string> gathered_words(const std::string& own);

  /// Collective the first time that it is given a GPU.
  bool uses_nccl(Device device);
  /// Runs the transfer that the ranks have agreed on.
  void carry(Device device, int64_t incoming_bytes, const std::function<void(Transport&)>& transfer);
  /// Whether a transfer has failed halfway, so that the other ranks may still be inside it.
  bool is_broken() const { return is_broken_; }
  /// What an all-reduce of that many bytes brings to each rank of a ring.
  int64_t ring_bytes(int64_t bytes) const { return 2 * bytes * (size - 1) / size; }
  int64_t bytes_received() const { return bytes_received_; }

  /// For small lists that the host needs, even in a capture.
  MpiTransport& host() { return mpi_; }

  const int rank = mpi_.rank(), size = mpi_.size(), local_rank = mpi_.local_rank();
  /// While a DataParallel lives, the ranks' seeds must differ.
  int data_parallel_models = 0;
  /// Those that the last load_checkpoint set to this rank's own values, which a later DataParallel leaves alone.
  std::vector<Tensor> restored_buffers;

 private:
  /// Empty if the ranks agree.
  std::string disagreement(const std::string& action);
  void require_working();

  std::shared_ptr<Transport> nccl_;
  std::optional<Device> gpu_;
  int64_t collectives_ = 0, bytes_received_ = 0;
  bool has_ended_ = false, is_broken_ = false;
};

/// Ranks may use GPUs of different numbers, so they compare only this.
inline const char* kind_of(Device device) { return device.is_cpu() ? "cpu" : "cuda"; }

/// Such as "[2, 3] f32 on cpu". The size along `free_dim` may differ between ranks, and is shown as a star.
std::string outline(const Tensor& x, int free_dim = -1);

}  // namespace lacuna::detail
