#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lacuna/sparse/pattern.h"
#include "lacuna/tensor/random.h"

// Patterns over sequences and graphs, where query i may attend to key j. Combine them with &, | and ~.

namespace lacuna::patterns {

/// Every pair.
Pattern full(std::int64_t rows, std::int64_t columns);
/// j <= i
Pattern causal(std::int64_t n);
/// |i - j| <= radius
Pattern window(std::int64_t n, std::int64_t radius);
/// |i - j| is a multiple of `dilation`, and at most radius * dilation.
Pattern dilated(std::int64_t n, std::int64_t radius, std::int64_t dilation);
/// i or j is one of the tokens.
Pattern global(std::int64_t n, const std::vector<std::int64_t>& tokens);
/// i and j lie in the same document, for documents of these lengths packed one after another.
Pattern documents(const std::vector<std::int64_t>& lengths);

/// These have other numbers of queries than keys. The last query stands where the last key does, as when new tokens
/// follow those of a cache, so query i is at p = i + keys - queries.
namespace rectangular {

/// j <= p
Pattern causal(std::int64_t queries, std::int64_t keys);
/// |p - j| <= radius
Pattern window(std::int64_t queries, std::int64_t keys, std::int64_t radius);

}  // namespace rectangular

/// Where `rule(i, j)` is true. It is given i64 tensors on the device, a stretch of rows [R, 1] and all the columns [N],
/// and returns booleans that broadcast to [R, N]. The time taken follows the pairs.
Pattern from_rule(std::int64_t rows, std::int64_t columns,
                  const std::function<Tensor(const Tensor& i, const Tensor& j)>& rule, Device device = Device::cpu());
/// Where `allows(i, j)` holds. It is called for every pair.
Pattern from_predicate(std::int64_t rows, std::int64_t columns,
                       const std::function<bool(std::int64_t, std::int64_t)>& allows);

/// Each pair by itself with this probability. The time taken follows the entries.
Pattern random(std::int64_t rows, std::int64_t columns, double density, Generator& generator = default_generator());
/// Exactly `nnz` pairs, drawn without replacement in proportion to weights [..., M, N].
Pattern random_weighted(const Tensor& weights, std::int64_t nnz, Generator& generator = default_generator());

/// ALiBi's slope for each head (Press, Smith and Lewis, 2022), as f64.
Tensor alibi_slopes(std::int64_t heads);
/// [heads, n, n]: the pairs whose penalty, slope * |i - j|, is below the threshold.
Pattern alibi(std::int64_t heads, std::int64_t n, double threshold);

/// A graph with every edge in both directions.
Pattern symmetrize(const Pattern& graph);
Pattern with_self_loops(const Pattern& graph);
/// The entries in each row, as i64 [P..., M]: a node's incoming edges. Transpose first for the outgoing ones.
Tensor degrees(const Pattern& graph);

/// Matrices along the diagonal of a larger one: several graphs or sequences as one.
Pattern block_diagonal(const std::vector<Pattern>& blocks);
/// Patterns of one shape along a new first dimension: one for each head or sample.
Pattern stack(const std::vector<Pattern>& layers);

}  // namespace lacuna::patterns
