#include "lacuna/distributed/detail/communicator.h"

#include <algorithm>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

void Communicator::end(bool has_failed) noexcept {
  has_ended_ = true;
  try {
    if (size == 1 || !(has_failed || is_broken_)) {
      mpi_.require_allowed_thread();
      if (size > 1) require_working();
      // A rank that is still at a collective gets an Error from this, and then ends or aborts the job.
      while (!disagreement("the end of its World").empty()) continue;
      nccl_.reset();
      return mpi_.close();
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the abort below is the answer.
  }
  // Destroying a connection could wait for the other ranks, so it is left to the end of the process.
  static std::shared_ptr<Communicator>* const abandoned = new (std::nothrow) std::shared_ptr<Communicator>;
  if (abandoned != nullptr) *abandoned = weak_from_this().lock();
  MpiTransport::abort_job_at_exit();
}

std::vector<std::string> Communicator::gathered_words(const std::string& own) {
  const std::vector<std::size_t> lengths = mpi_.gathered(std::vector{own.size()});
  const std::size_t longest = std::ranges::max(lengths);
  std::vector<std::string> words(size);
  if (longest == 0) return words;
  std::vector<char> padded(longest);
  std::ranges::copy(own, padded.begin());
  const std::vector<char> all = mpi_.gathered(padded);
  for (int other = 0; other < size; ++other) words[other].assign(&all[other * longest], lengths[other]);
  return words;
}

void Communicator::require_working() {
  require(!is_broken_, "an earlier collective failed halfway, so the ranks cannot meet again");
  is_broken_ = true;
  if (nccl_ != nullptr) nccl_->require_working();
  is_broken_ = false;
}

std::string Communicator::disagreement(const std::string& action) {
  const std::vector<std::size_t> hashes = mpi_.gathered(std::vector{std::hash<std::string>()(action)});
  const auto other = std::ranges::find_if(hashes, [&](std::size_t hash) { return hash != hashes[0]; }) - hashes.begin();
  if (other == size) return {};
  const SourceLocation line = current_call().location;
  const std::vector<std::string> words = gathered_words(line.file == nullptr ? action : text(action, " (", line, ")"));
  return text("the ranks disagree: rank 0 is at ", words[0], ", but rank ", other, " is at ", words[other]);
}

int64_t Communicator::agree(const std::string& action) {
  require(!has_ended_, "the World has been destroyed; it must outlive all that uses it, backward() too");
  mpi_.require_allowed_thread();
  require_working();
  const std::string complaint = disagreement(action);
  require(complaint.empty(), complaint);
  if (is_capturing()) {
    // A replay makes none of these calls, so the ranks agree on it as a whole.
    const auto agree_on_replay = [self = shared_from_this(), first = collectives_] {
      self->agree(text("a replay of the step that was captured at collective ", first));
      return true;
    };
    before_replays(this, agree_on_replay, "");
  }
  return collectives_++;
}

void Communicator::share_failure(const std::function<void()>& work) {
  std::string own;
  try {
    work();
    require_working();  // The work may have waited for the GPU, and read what a failed transfer left.
  } catch (const std::exception& error) {
    own = text("rank ", rank, " failed: ", error.what());
  }
  for (const std::string& failure : gathered_words(own)) require(failure.empty(), failure);
}

bool Communicator::uses_nccl(Device device) {
  if (device.is_cpu()) return false;
  if (!gpu_) {
    if (connect_nccl != nullptr) nccl_ = connect_nccl(mpi_, device);
    gpu_ = device;
  }
  require(device == *gpu_, "a rank has one GPU, and this one has used ", *gpu_, ", so it cannot use ", device);
  return nccl_ != nullptr;
}

void Communicator::carry(Device device, int64_t incoming_bytes, const std::function<void(Transport&)>& transfer) {
  require(!is_capturing() || (device.is_cuda() && nccl_ != nullptr),
          "only NCCL can be part of a CapturedStep, but these tensors go through MPI, as those on the CPU or on a GPU "
          "that ranks share do; see World::uses_nccl");
  is_broken_ = true;
  transfer(uses_nccl(device) ? *nccl_ : mpi_);
  is_broken_ = false;
  if (!is_capturing()) {
    bytes_received_ += incoming_bytes;
    return;
  }
  keep_for_replays(nccl_, 0);  // Destroying it waits for every graph that holds its work.
  after_replays(&bytes_received_,
                [self = shared_from_this(), incoming_bytes] { self->bytes_received_ += incoming_bytes; });
}

std::string outline(const Tensor& x, int free_dim) {
  std::string sizes;
  for (int dim = 0; dim < x.dim(); ++dim) {
    sizes += dim == 0 ? "" : ", ";
    sizes += dim == free_dim ? "*" : std::to_string(x.size(dim));
  }
  return text("[", sizes, "] ", x.dtype(), " on ", kind_of(x.device()));
}

}  // namespace lacuna::detail
