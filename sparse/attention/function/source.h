#pragma once

#include <string>
#include <vector>

#include "lacuna/sparse/attention/kernels/problem.h"

// A GPU's general kernels are also shipped unfinished, as link-time code that calls the functions below. Those are
// written for a call's score and product functions, and the linker then optimises both together.

// It is a macro so that the written source can have it as text. A query or a key is its first part plus its step, which
// is best a constant. The column is a product's first channel, or the pair's number in a square. If it is aligned, the
// first part is even, and its neighbour exists. A pair `exists` unless it is hidden, and the thread that `counts` adds
// to the tables' gradients for it. Only a pair that `checks` reports a bad index. The shares are what linked_shares()
// has found, or null.
#define LACUNA_LINKED_PAIR                                             \
  struct LinkedShares {                                                \
    unsigned of_read[4];                                               \
  };                                                                   \
  struct LinkedPair {                                                  \
    long long batch, head;                                             \
    int query, query_step, key, key_step, column;                      \
    bool query_aligned, key_aligned, exists, counts;                   \
    bool checks = true;                                                \
    const LinkedShares *query_shares = nullptr, *key_shares = nullptr; \
  };

namespace lacuna::detail {

/// What a linked kernel asks about, so that the linker can drop the code for the rest.
enum LinkedUse {
  kUsesProduct,
  kUsesScore,
  kUsesTerms,
  kUsesDropout,
  kUsesExactDeltas,
  kUsesMask,
  // The rest are about the score function.
  kUsesChecks,
  kUsesSlope,  ///< It does more than add to the score.
  kUsesQueriesDuty,
  kUsesKeysDuty,
};

/// So many of a score's reads can have their positions split into a query's share and a key's.
inline constexpr int kLinkedShares = 4;

/// The word that is 0 if one head meets all the indices that any does.
inline constexpr int kEachHeadChecks = 2;

/// The 8-byte words in which a thread keeps its sums for one function and one row.
inline constexpr int kLinkedSums = 8 * 16;

struct LinkedSource {
  std::string text;
  std::vector<uint64_t> words;
};

/// In a product, each of a team's threads has 16 bytes of the query. `report` is where a bad index is left.
LinkedSource write_linked_source(const AttentionProblem& problem, bool is_backward, int team, void* report);

}  // namespace lacuna::detail
