#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "lacuna/distributed/world.h"
#include "lacuna/sparse/attention.h"

namespace lacuna {
namespace detail {
struct SplitPatternImpl;
}

namespace distributed {

/// What each rank gets about as many of. `entries` evens out the work of a causal mask, or of a graph with hubs.
enum class Balance { rows, entries };

/// A pattern [..., M, N] whose rows are divided among the ranks, in order. So are its keys: as the rows are if M is N,
/// and otherwise evenly. It knows which keys each rank needs of the others, so build it once. It is cheap to copy.
class SplitPattern {
 public:
  /// Both are collective, and every rank gives the whole pattern.
  SplitPattern(const Pattern& pattern, const World& world, Balance balance = Balance::rows,
               SourceLocation location = SourceLocation::current());
  /// With this many rows for each rank. Some may have none.
  SplitPattern(const Pattern& pattern, const World& world, const std::vector<std::int64_t>& row_counts,
               SourceLocation location = SourceLocation::current());
  // Declaring these leaves no move, after which it would be empty.
  SplitPattern(const SplitPattern&) = default;
  SplitPattern& operator=(const SplitPattern&) = default;
  ~SplitPattern() = default;

  /// Those that this rank holds.
  Range rows() const;
  Range keys() const;

  /// Collective. x has a slice along `dim` for each key that this rank holds. The result has these and the others that
  /// its rows name, in order. Gradients go back to the ranks that the slices came from.
  Tensor fetch(const TensorArg& x, int dim = -2) const;
  /// This rank's rows, with a column for each slice of what fetch() returns. The keys are no longer at their positions,
  /// so attention refuses ALiBi and relative biases on it; distributed::attention takes them.
  const Pattern& local() const;
  /// For each column of local(), its number in the whole pattern, as i64 on the CPU.
  Tensor columns() const;

  const detail::SplitPatternImpl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const detail::SplitPatternImpl> impl_;
};

/// Collective. This rank's rows of attention() over the whole pattern, from its own rows of q and its own keys of k and
/// v. Positions are those of the whole pattern. A bias or a mask has this rank's rows and all N columns, and an
/// entry_bias has the entries of this rank's rows.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const SplitPattern& pattern,
                 const AttentionOptions& options = {});

}  // namespace distributed
}  // namespace lacuna
