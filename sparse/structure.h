#pragma once

#include <variant>

#include "lacuna/sparse/block_pattern.h"
#include "lacuna/sparse/selection.h"

namespace lacuna {

struct EveryPair {};

/// Which queries attend to which keys. A Pattern, a BlockPattern, a Selection and EveryPair() all convert to it.
class AttentionStructure {
 public:
  AttentionStructure(const Pattern& pattern) : pairs_(pattern) {}
  AttentionStructure(const BlockPattern& blocks) : pairs_(blocks.pattern()) {}
  AttentionStructure(const Selection& selection) : pairs_(selection) {}
  AttentionStructure(EveryPair every) : pairs_(every) {}

  /// Null if it is something else.
  const Pattern* pattern() const { return std::get_if<Pattern>(&pairs_); }
  const Selection* selection() const { return std::get_if<Selection>(&pairs_); }

 private:
  std::variant<Pattern, Selection, EveryPair> pairs_;
};

}  // namespace lacuna
