#pragma once

#include <cstdint>
#include <memory>

#include "lacuna/distributed/world.h"
#include "lacuna/engine/backward.h"
#include "lacuna/nn/module.h"

namespace lacuna {
namespace detail {
class GradientBuckets;
}

namespace distributed {

struct DataParallelOptions {
  std::int64_t bucket_bytes = 8 << 20;  ///< Gradients travel together until they fill this much.
  /// Sends each bucket while the walk goes on. Turn it off if the walk has collectives of its own, and the ranks also
  /// use different parameters.
  bool overlap = true;
};

/// Trains one copy of a model on each rank, and keeps the copies the same. The model must outlive it.
class DataParallel {
 public:
  /// Collective. Gives every rank the parameters and buffers of rank 0, except buffers that load_checkpoint has given
  /// back to it. Ranks whose default generators have one seed get seeds of their own, so that their dropout differs.
  /// From then on, a seed that they share is an Error, and each rank's buffers are its own.
  DataParallel(nn::Module& model, const World& world, DataParallelOptions options = {},
               SourceLocation location = SourceLocation::current());
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// Collective. lacuna::backward(), after which each parameter's grad() is the mean over the ranks, with what earlier
  /// walks had left there. A rank that did not use a parameter adds zeros, and one that none used stays without.
  ///
  /// Gradients leave in buckets while the walk goes on, and those take twice the gradients' memory. 16-bit gradients
  /// travel as float32. Sparse ones travel after the walk, as the rows that any rank has, and outside a CapturedStep
  /// that waits for a GPU. Only the first step also sends a table of zeros. If one rank's is dense, the mean is too.
  void backward(const TensorArg& loss, const BackwardOptions& options = {});

 private:
  const nn::Module& model_;
  std::shared_ptr<detail::Communicator> ranks_;
  DataParallelOptions options_;
  std::unique_ptr<detail::GradientBuckets> buckets_;
};

}  // namespace distributed
}  // namespace lacuna
