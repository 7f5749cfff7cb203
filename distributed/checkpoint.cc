#include "lacuna/distributed/checkpoint.h"

#include "lacuna/distributed/detail/generators.h"
#include "lacuna/distributed/detail/inventory.h"
#include "lacuna/distributed/detail/rank_state.h"
#include "lacuna/io/detail/document.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::distributed {

using namespace detail;

namespace {

/// With the number of a rank other than 0, the name of its default generator. With a dot after that, the prefix of
/// the tensors that hold its changes to rank 0's state.
constexpr const char* kRank = "distributed.rank.";
/// How far the run had come when the ranks saved these. A program without ranks may carry them on into its own files.
constexpr const char* kProgress = "distributed.rank.progress";

std::vector<std::int64_t> progress_of(const TrainingState& state) { return {state.step, state.data_position}; }

void drop_ranks(TrainingState& state) {
  const auto is_a_ranks = [](const auto& named) { return named.first.starts_with(kRank); };
  std::erase_if(state.generators, is_a_ranks);
  std::erase_if(state.tensors, is_a_ranks);
}

/// Collective. The file has one copy of the parameters and the optimizer, and one shape for each buffer.
void require_same_copies(Communicator& ranks, const nn::Module& model, const nn::Optimizer& optimizer,
                         CheckpointOptions options, const char* advice) {
  const std::vector<Inventory> all = inventories(ranks, [&] {
    TensorMap shared;
    put_below(shared, "parameter ", options.learnable_only ? model.learnable_parameters() : model.parameters());
    put_below(shared, "optimizer's ", optimizer.state());
    for (const auto& [name, x] : model.buffers()) {
      const Shape shape = x.shape();
      shared["shape of " + name] = tensor(std::vector(shape.begin(), shape.end()));
    }
    return shared;
  });
  for (int rank = 1; rank < ranks.size; ++rank) {
    const std::set<std::string> names = differences(all[0], all[rank]);
    if (names.empty()) continue;
    const std::string rate = "optimizer's learning_rate";
    fail("rank ", rank, " differs from rank 0 in the ", names.contains(rate) ? rate : *names.rbegin(), "; ", advice);
  }
}

/// This rank's part of what the file holds.
RankState own_part(const TrainingState& whole, const Communicator& ranks) {
  int saved_by = 1;
  while (whole.generators.contains(text(kRank, saved_by))) ++saved_by;
  TrainingState first = whole;
  drop_ranks(first);
  const auto changes_of = [&](int rank) { return below(whole.tensors, text(kRank, rank, ".")); };
  if (saved_by == ranks.size) return with_changes(first, changes_of(ranks.rank));
  for (int rank = 1; rank < saved_by; ++rank) {
    for (const auto& [name, x] : changes_of(rank))
      require(is_batch_statistic(name), "the file is from ", saved_by, " ranks that differ in ", name, ", so ",
              ranks.size, " cannot go on from it; load_checkpoint without the World gives rank 0's state");
  }
  return {first, {}};
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const World& world, const nn::Module& model,
                     const nn::Optimizer& optimizer, const TrainingState& state, CheckpointOptions options) {
  const OpScope scope("save_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree(text("save_checkpoint for step ", state.step));
  if (ranks.data_parallel_models > 0) require_separate_seeds(ranks);
  require_same_copies(ranks, model, optimizer, options,
                      "the copies stay the same only if each step follows a DataParallel's backward, and every rank's "
                      "optimizer has the same settings");
  RankState own{state, model.buffers()};
  drop_ranks(own.state);
  const std::vector<Generator> generators = default_generators(ranks);
  const std::vector<TensorMap> changes = gather_changes(ranks, own);
  ranks.share_failure([&] {
    if (ranks.rank != 0) ModuleChecks::require_savable(model, own.buffers);  // Saving looks only at rank 0's.
  });
  ranks.share_failure([&] {
    if (ranks.rank != 0) return;
    TrainingState& whole = own.state;
    for (int rank = 1; rank < ranks.size; ++rank) {
      whole.generators[text(kRank, rank)] = generators[rank];
      put_below(whole.tensors, text(kRank, rank, "."), changes[rank]);
    }
    if (ranks.size > 1) whole.tensors[kProgress] = tensor(progress_of(state));
    lacuna::save_checkpoint(path, model, optimizer, whole, options);
  });
}

TrainingState load_checkpoint(const std::filesystem::path& path, const World& world, nn::Module& model,
                              nn::Optimizer& optimizer, CheckpointOptions options) {
  const OpScope scope("load_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree("load_checkpoint");
  // On several machines, one may lack the file or have an older one. That is found before any rank is changed.
  TrainingState whole;
  RankState own;
  ranks.share_failure([&] {
    whole = lacuna::load_checkpoint(path);
    const auto saved_at = whole.tensors.find(kProgress);
    if (saved_at != whole.tensors.end() && saved_at->second.to_vector<std::int64_t>() != progress_of(whole))
      drop_ranks(whole);
    own = own_part(whole, ranks);
  });
  ranks.agree(text("load_checkpoint, with a file from step ", whole.step));
  ranks.share_failure([&] {
    lacuna::load_checkpoint(path, model, optimizer, options);
    model.load(own.buffers, {.strict = false});
  });
  require_same_copies(ranks, model, optimizer, options, "they have read different files");

  ranks.restored_buffers.clear();
  for (const auto& [name, x] : model.buffers()) {
    if (own.buffers.contains(name)) ranks.restored_buffers.push_back(x);
  }
  const auto saved = whole.generators.find(text(kRank, ranks.rank));
  default_generator() =
      saved != whole.generators.end() ? saved->second : generator_for(ranks.rank, default_generator());
  if (ranks.data_parallel_models > 0) separate_seeds(ranks);
  return own.state;
}

}  // namespace lacuna::distributed
