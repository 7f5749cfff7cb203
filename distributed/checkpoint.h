#pragma once

#include <filesystem>

#include "lacuna/distributed/world.h"
#include "lacuna/io/checkpoint.h"

// Both calls are collective, and a failure on one rank is an Error on all.

namespace lacuna::distributed {

/// Rank 0 writes an ordinary checkpoint of its model, optimizer and state, with every rank's default generator.
void save_checkpoint(const std::filesystem::path& path, const World& world, const nn::Module& model,
                     const nn::Optimizer& optimizer, const TrainingState& state = {}, CheckpointOptions options = {});

/// Every rank reads the file, which any number of ranks, or a program without ranks, may have written. A rank that has
/// no generator there gets a new one, as from DataParallel.
TrainingState load_checkpoint(const std::filesystem::path& path, const World& world, nn::Module& model,
                              nn::Optimizer& optimizer, CheckpointOptions options = {});

}  // namespace lacuna::distributed
