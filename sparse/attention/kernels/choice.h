#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/pattern/selected.h"

// The kernels that score blocks of keys, and keep each query's best.

namespace lacuna::detail {

/// A query's blocks are counted from the first key of its range. They take the numbers from that of the block in which
/// that key lies, and so do its summaries.
struct BlockChoice {
  struct Reach {
    int block, blocks;       ///< The number of its first block, and how many it may take.
    int summary, summaries;  ///< Likewise for the summaries that it sees.
  };

  LACUNA_HOST_DEVICE Reach reach(int64_t matrix, int64_t query) const {
    const auto [begin, end] = within.range(matrix, query);
    const int64_t past_own = within.is_causal ? query + within.query_offset + 1 : end;
    const auto seen = static_cast<int>(past_own <= begin ? 0 : (past_own < end ? past_own : end) - begin);
    const int stride = size / strides, blocks = seen == 0 ? 0 : (seen - 1) / size + 1;
    return {begin / size, blocks, begin / stride, is_pooled ? std::max(seen / stride - span + 1, 0) : blocks};
  }

  /// Blocks of several keys need ranges that are documents: whatever key a range holds has that range, up to itself.
  LACUNA_HOST_DEVICE bool is_in_a_document(int64_t matrix, int64_t query) const {
    const auto [begin, end] = within.range(matrix, query);
    if (!leaves_own_block() || begin == end) return true;
    if (end > query + within.query_offset + 1) return false;
    for (int64_t key = std::max(begin, end - 2); key < end; ++key) {
      const Selected::Range other = within.range(matrix, std::max<int64_t>(key - within.query_offset, 0));
      if (other.begin != begin || (key >= within.query_offset && other.end != key + 1)) return false;
    }
    return true;
  }
  /// A document's last block may be short, and then its number may be the next document's too.
  LACUNA_HOST_DEVICE bool leaves_own_block() const { return within.is_ranges && size > 1; }

  /// How many summaries a block's score is made of.
  LACUNA_HOST_DEVICE int terms() const { return strides + span - 1; }

  /// Each summary's score counts once for each stride that it shares with the block.
  template <class ScoreAt>
  LACUNA_HOST_DEVICE auto pooled(const Reach& reach, int block, const ScoreAt& score_at) const {
    decltype(score_at(0)) total = 0;
    const int all = terms(), most = strides < span ? strides : span;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0, summary = block * strides - span + 1; i < all; ++i, ++summary) {
      if (summary >= 0 && summary < reach.summaries)
        total +=
            static_cast<decltype(total)>(std::min(std::min(i + 1, all - i), most)) * score_at(reach.summary + summary);
    }
    return total;
  }

  /// The block in one of a list's first slots, which are filled without a score; -1 for none.
  LACUNA_HOST_DEVICE int unscored(const Reach& reach, int slot) const {
    const int block = slot < first ? slot : reach.blocks - last + slot - first;
    const bool exists = block < reach.blocks - int{leaves_own_block()} && (slot < first || block >= first);
    return exists ? reach.block + block : -1;
  }

  static constexpr const char* kNotDocuments =
      "each range must run from the start of its token's document to that token, or be that of padding";
  static constexpr int kMostTerms = 768, kPanel = 64;

  /// The panel that begins with that summary.
  template <class T>
  LACUNA_HOST_DEVICE const T* panel(const Head& head, int64_t summary) const {
    return static_cast<const T*>(panels) +
           ((head.batch * key_heads + head.key) * padded_summaries + summary) * panel_width;
  }

  Selected within = {};  ///< Only its ranges count.
  /// The summaries as [B, Hk, panels, width / n, kPanel, n], padded with zeros. n is 32 for 16 bits, and otherwise 1.
  const void* panels = nullptr;
  int64_t key_heads = 1, padded_summaries = 0, panel_width = 0;
  int summaries = 0;
  int64_t group = 1;  ///< H / Hk
  int64_t* lists;     ///< [B * H / heads, M, count]. The unscored blocks come first, then the best, and then -1.
  int64_t count;
  int first, last;
  int wanted;  ///< The most that scores can choose.
  int heads;   ///< So many add up their scores.
  int size;
  /// If it is pooled, a block has so many strides, and a summary that begins at each spans so many.
  bool is_pooled = false;
  int strides = 1, span = 1;
};

struct ChoiceKernels {
  void (*choose)(const AttentionProblem& problem, const BlockChoice& choice);

  static const ChoiceKernels cpu, cuda;
};

}  // namespace lacuna::detail
