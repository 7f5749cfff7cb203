#include "lacuna/distributed/data_parallel.h"

#include <algorithm>
#include <functional>

#include "lacuna/distributed/detail/generators.h"
#include "lacuna/distributed/detail/gradient_buckets.h"
#include "lacuna/distributed/detail/turn.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::distributed {

using namespace detail;

DataParallel::DataParallel(nn::Module& model, const World& world, DataParallelOptions options, SourceLocation location)
    : model_(model), ranks_(world.impl()), options_(options) {
  const OpScope scope("DataParallel", location);
  require(options.bucket_bytes > 0, "bucket_bytes must be positive, not ", options.bucket_bytes);
  const TensorMap state = model.state_dict();
  // All are compared before any is changed.
  for (const auto& [name, x] : state) ranks_->agree(text("DataParallel, with ", name, " ", outline(x)));
  ranks_->agree(text("DataParallel, with ", state.size(), " tensors in all, bucket_bytes ", options.bucket_bytes,
                     " and overlap ", options.overlap ? "on" : "off"));

  const NoGrad no_grad;
  for (const auto& [name, x] : state) {
    const Tensor first = Turn(ranks_, "broadcast", name).broadcast(x, 0);
    if (std::ranges::none_of(ranks_->restored_buffers, std::bind_front(&Tensor::is_same, &x))) copy_(x, first);
  }
  separate_seeds(*ranks_);
  ++ranks_->data_parallel_models;
}

DataParallel::~DataParallel() { --ranks_->data_parallel_models; }

void DataParallel::backward(const TensorArg& loss, const BackwardOptions& options) {
  const OpScope scope("DataParallel::backward", loss);
  require_defined(loss, "the loss");
  const TensorMap parameters = model_.learnable_parameters();
  std::string outlines;
  for (const auto& [name, parameter] : parameters) outlines += name + outline(parameter);
  const std::size_t fingerprint = std::hash<std::string>()(outlines);
  ranks_->agree(
      text("DataParallel::backward for ", parameters.size(), " learnable parameters with fingerprint ", fingerprint));
  require_separate_seeds(*ranks_);

  // Freezing or converting a parameter calls for other buckets.
  if (buckets_ == nullptr || buckets_->fingerprint != fingerprint)
    buckets_ = std::make_unique<GradientBuckets>(ranks_, parameters, fingerprint, loss, options_);
  buckets_->average([&] { lacuna::backward(loss, options); });
}

}  // namespace lacuna::distributed
