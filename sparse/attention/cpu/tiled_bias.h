#pragma once

#include "lacuna/sparse/attention/problem.h"

namespace lacuna::detail::cpu {

/// A bias that many heads share, copied once to the layout of the tiles of scores: [matrix, band, key, query]. Its
/// gradient is summed in that layout too. Without it, every head would transpose each tile.
class TiledBias {
 public:
  /// Only the staged variant makes a copy.
  TiledBias(const AttentionProblem& problem, Variant variant);

  /// A band's values. Null if there is no copy.
  const float* values(const Head& head, std::int64_t band) const;
  /// Null if there is no copy, or no gradient is wanted.
  float* gradient(const Head& head, std::int64_t band) const;
  void write_gradient() const;

 private:
  template <class Body>
  void for_elements(std::int64_t matrices, const Body& body) const;

  const AttentionProblem& p_;
  std::int64_t tile_, bands_;
  Buffer values_, gradient_;
};

}  // namespace lacuna::detail::cpu
