#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "lacuna/distributed/world.h"

namespace lacuna::detail {

/// A number for each rank: the lengths of pieces that lie one after another.
using Shares = std::vector<std::int64_t>;

inline Shares even_shares(std::int64_t count, int ranks) {
  Shares shares(ranks, count / ranks);
  for (int rank = 0; rank < count % ranks; ++rank) ++shares[rank];
  return shares;
}

inline std::int64_t total_of(const Shares& shares) {
  return std::accumulate(shares.begin(), shares.end(), std::int64_t{0});
}

inline distributed::Range range_of(const Shares& shares, int rank) {
  const std::int64_t begin = std::accumulate(shares.begin(), shares.begin() + rank, std::int64_t{0});
  return {begin, begin + shares[rank]};
}

}  // namespace lacuna::detail
