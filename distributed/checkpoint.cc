#include "lacuna/distributed/checkpoint.h"

#include "lacuna/distributed/detail/generators.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::distributed {

using namespace detail;

namespace {

/// With a rank's number, the name of its generator. Rank 0's is the file's default generator.
constexpr const char* kRank = "distributed.rank.";

void drop_ranks(TrainingState& state) {
  std::erase_if(state.generators, [](const auto& named) { return named.first.starts_with(kRank); });
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const World& world, const nn::Module& model,
                     const nn::Optimizer& optimizer, const TrainingState& state, CheckpointOptions options) {
  const OpScope scope("save_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree(text("save_checkpoint for step ", state.step));
  const std::vector<Generator> generators = default_generators(ranks);
  ranks.share_failure([&] {
    if (ranks.rank != 0) return;
    TrainingState whole = state;
    drop_ranks(whole);
    for (int rank = 1; rank < ranks.size; ++rank) whole.generators[text(kRank, rank)] = generators[rank];
    lacuna::save_checkpoint(path, model, optimizer, whole, options);
  });
}

TrainingState load_checkpoint(const std::filesystem::path& path, const World& world, nn::Module& model,
                              nn::Optimizer& optimizer, CheckpointOptions options) {
  const OpScope scope("load_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree("load_checkpoint");
  // On several machines, one may lack the file or have an older one. That is found before any rank is changed.
  TrainingState state;
  ranks.share_failure([&] { state = lacuna::load_checkpoint(path); });
  ranks.agree(text("load_checkpoint, with a file from step ", state.step));
  ranks.share_failure([&] { state = lacuna::load_checkpoint(path, model, optimizer, options); });

  const auto own = state.generators.find(text(kRank, ranks.rank));
  default_generator() = own != state.generators.end() ? own->second : generator_for(ranks.rank, default_generator());
  drop_ranks(state);
  return state;
}

}  // namespace lacuna::distributed
