#pragma once

#include <filesystem>

#include "lacuna/distributed/world.h"
#include "lacuna/io/checkpoint.h"

// Both calls are collective, and a failure on one rank is an Error on all.

namespace lacuna::distributed {

/// Rank 0 writes an ordinary checkpoint, which also holds each other rank's default generator, and whatever differs in
/// its `state` and its buffers. It is an Error if the ranks differ in their parameters, optimizers or steps.
void save_checkpoint(const std::filesystem::path& path, const World& world, const nn::Module& model,
                     const nn::Optimizer& optimizer, const TrainingState& state = {}, CheckpointOptions options = {});

/// Every rank reads the file, and gets back what it saved. Another number of ranks, or a program without ranks, may
/// have written it, unless they differed in more than default generators and BatchNorm's statistics, which is an Error.
/// All then get rank 0's statistics, and a rank that has no generator there gets a new one, as from DataParallel.
TrainingState load_checkpoint(const std::filesystem::path& path, const World& world, nn::Module& model,
                              nn::Optimizer& optimizer, CheckpointOptions options = {});

}  // namespace lacuna::distributed
