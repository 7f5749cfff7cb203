#pragma once

#include "lacuna/distributed/split_pattern.h"
#include "lacuna/sparse/attention.h"

namespace lacuna::distributed {

/// Collective. This rank's rows of attention() over the whole pattern, from its own rows of q and its own keys of k and
/// v. Positions are those of the whole pattern. A bias or a mask has this rank's rows and all N columns, and an
/// entry_bias has the entries of this rank's rows.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const SplitPattern& pattern,
                 const AttentionOptions& options = {});

}  // namespace lacuna::distributed
