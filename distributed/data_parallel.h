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
  /// From then on, a seed that they share is an Error.
  DataParallel(nn::Module& model, const World& world, DataParallelOptions options = {},
               SourceLocation location = SourceLocation::current());
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// Collective. lacuna::backward(), after which each parameter's grad() is the mean over the ranks, with what earlier
  /// walks had left there. One that no rank has a gradient for stays without.
  void backward(const TensorArg& loss, const BackwardOptions& options = {});

 private:
  const nn::Module& model_;
  std::shared_ptr<detail::Communicator> ranks_;
  DataParallelOptions options_;
  std::unique_ptr<detail::GradientBuckets> buckets_;
};

}  // namespace distributed
}  // namespace lacuna
