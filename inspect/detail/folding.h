#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/tape.h"

namespace lacuna::detail {

/// The entries of a tape from `first` to `last`: one op, or one call of a module.
struct OpGroup {
  std::size_t first, last;
  std::string module = {};
};

/// A tape does not record modules, so they are found from their parameters' dotted names, cut to `depth` parts. A call
/// runs from the first op that reads one of its parameters to the last, or to the end of a residual connection.
std::vector<OpGroup> fold_by_module(const Tape& tape, int depth);

/// The module at that depth whose parameter this is; empty if there is none.
std::string module_of(const TapeTensor& tensor, int depth);

}  // namespace lacuna::detail
