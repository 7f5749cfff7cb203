#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/distributed/detail/pattern_parts.h"
#include "lacuna/sparse/pattern/pattern_impl.h"

namespace lacuna::detail {

struct SplitPatternImpl {
  /// Collective.
  SplitPatternImpl(const Pattern& pattern, std::shared_ptr<Communicator> all_ranks, const Shares& row_shares);

  struct Indices {
    Tensor columns, wanted;
  };
  /// The two lists of those names, kept as a plan of `local`, so that a CapturedStep never sees them being copied.
  const Indices& indices(Device device) const;

  const std::shared_ptr<Communicator> ranks;
  const std::int64_t number;  ///< Of the collective that made it, by which the ranks tell two splits apart.
  const Shape whole_shape;
  const Shares key_shares;
  const distributed::Range rows, keys;
  const Pattern own_rows;  ///< With all the columns.
  const Columns columns;
  const Pattern local;

  /// How many keys go to each rank and come from each.
  Shares sent, received;
  Tensor wanted;  ///< Those that go, counted from this rank's first.
};

}  // namespace lacuna::detail
