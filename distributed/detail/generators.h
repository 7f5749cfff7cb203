#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

/// Collective: each rank's, as it is now.
inline std::vector<Generator> default_generators(Communicator& ranks) {
  const Generator& own = default_generator();
  const std::vector<uint64_t> numbers = ranks.host().gathered(std::vector{own.seed(), own.draws()});
  std::vector<Generator> generators;
  for (std::size_t at = 0; at < numbers.size(); at += 2) generators.emplace_back(numbers[at], numbers[at + 1]);
  return generators;
}

/// Rank 0 keeps its numbers, so that a job of one rank is the program without ranks. Seeds are mixed, not counted up,
/// or rank 1 with seed 0 would repeat rank 0 with seed 1.
inline Generator generator_for(int rank, const Generator& first) {
  return rank == 0 ? first : Generator(split_mix(first.seed(), rank), first.draws());
}

/// Collective: a rank whose default generator has the seed of an earlier rank's gets another.
inline void separate_seeds(Communicator& ranks) {
  const std::vector<Generator> all = default_generators(ranks);
  if (std::ranges::find(all, default_generator().seed(), &Generator::seed) - all.begin() < ranks.rank)
    default_generator() = generator_for(ranks.rank, all.front());
}

/// Collective.
inline void require_separate_seeds(Communicator& ranks) {
  std::vector<uint64_t> seeds = ranks.host().gathered(std::vector{default_generator().seed()});
  std::ranges::sort(seeds);
  if (const auto shared = std::ranges::adjacent_find(seeds); shared != seeds.end())
    fail("several ranks have the seed ", *shared,
         ", so they would draw the same dropout masks; call manual_seed before making the DataParallel, and give "
         "load_checkpoint the World");
}

}  // namespace lacuna::detail
