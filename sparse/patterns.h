#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/sparse/pattern.h"

// Patterns over sequences, where query i may attend to key j. Combine them with &, | and ~.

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

/// Matrices along the diagonal of a larger one: several graphs or sequences as one.
Pattern block_diagonal(const std::vector<Pattern>& blocks);
/// Patterns of one shape along a new first dimension: one for each head or sample.
Pattern stack(const std::vector<Pattern>& layers);

}  // namespace lacuna::patterns
