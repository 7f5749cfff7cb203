#pragma once

#include <string>

#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/io/checkpoint.h"

namespace lacuna::detail {

/// What may differ between the ranks of a run, beside their default generators.
struct RankState {
  TrainingState state;
  TensorMap buffers;
};

/// Collective. On rank 0, returns for each rank the tensors that say how its state differs from rank 0's. They are
/// stored in checkpoints, so their names and layouts must stay readable.
std::vector<TensorMap> gather_changes(Communicator& ranks, const RankState& own);

/// Rank 0's state with one rank's changes. The buffers are only those that have changed.
RankState with_changes(TrainingState first, const TensorMap& changes);

/// Whether the change of that name is only to the statistics of a BatchNorm, of which any rank's serve all.
bool is_batch_statistic(const std::string& name);

}  // namespace lacuna::detail
