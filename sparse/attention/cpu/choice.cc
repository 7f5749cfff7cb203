// Scores the summaries for a band of queries at a time, and keeps each query's best blocks while its scores are in the
// cache. Summaries lie across the vector lanes.

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/sparse/attention/cpu/function_runner.h"
#include "lacuna/sparse/attention/kernels/choice.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/choice.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/ops/cpu/small_matrices.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

constexpr int kBand = 16, kPanel = BlockChoice::kPanel;

template <class Rank>
int count_above(std::span<const Rank> ranks, Rank bar) {
  int count = 0;
#pragma omp simd reduction(+ : count)
  for (std::size_t i = 0; i < ranks.size(); ++i) count += ranks[i] > bar ? 1 : 0;
  return count;
}

/// Writes the numbers of the highest ranks above `lowest`, in order and counted from `first`. Returns their end.
template <class Rank>
int64_t* write_best(int64_t* out, std::span<const Rank> ranks, int64_t first, int wanted, Rank lowest) {
  // It halves its way to a bar that just enough ranks beat, or else to one that too many tie with.
  Rank bar = lowest, high = ~Rank{0};
  int count = count_above(ranks, bar), ties = 0;
  while (count > wanted && high - bar > 1) {
    const Rank middle = bar + (high - bar) / 2;
    const int above = count_above(ranks, middle);
    if (above < wanted)
      high = middle;
    else
      bar = middle, count = above;
  }
  if (count > wanted) bar = high, ties = wanted - count_above(ranks, bar);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] >= bar && (ranks[i] > bar || ties-- > 0)) *out++ = first + static_cast<int64_t>(i);
  }
  return out;
}

/// The work on the lists that one group of heads shares.
template <class T>
class Chooser {
 public:
  using Rank = SortKey<T>;

  /// The scratch is [kBand, pitch] and [blocks].
  Chooser(const AttentionProblem& problem, const BlockChoice& choice, int64_t unit, T* scores, Rank* ranks)
      : p_(problem),
        choice_(choice),
        unit_(unit),
        pitch_(choice.padded_summaries + kLanes<T>),
        scores_(scores),
        ranks_(ranks) {
    for (int fold = 0; fold < choice.heads; ++fold)
      functions_.push_back(
          FunctionRunner::make(p_, p_.rule.score_function, head(fold), {false, kBand, kPanel}, kNoDuty));
  }

  void choose_for_band(int64_t top) {
    const int64_t rows = std::min<int64_t>(kBand, p_.q.rows - top), matrix = p_.pattern_matrix(head(0).flat);
    int begin = INT32_MAX, end = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const BlockChoice::Reach& reach = reaches_[row] = choice_.reach(matrix, top + row);
      if (reach.summaries > 0)
        begin = std::min(begin, reach.summary), end = std::max(end, reach.summary + reach.summaries);
    }
    for (int64_t left = begin - begin % kPanel; left < end; left += kPanel) score(top, rows, left);
    for (int64_t row = 0; row < rows; ++row)
      write_list(choice_.lists + (unit_ * p_.q.rows + top + row) * choice_.count, reaches_[row],
                 scores_ + row * pitch_);
  }

 private:
  Head head(int fold) const { return p_.head(unit_ * choice_.heads + fold); }

  void score(int64_t top, int64_t rows, int64_t left) {
    std::array<uint64_t, kBand> seen{};
    std::array<int32_t, kPanel> summaries;
    if (functions_[0] != nullptr) {
      const auto before = [&](int64_t summary) {
        return summary - left >= kPanel ? ~uint64_t{0} : (uint64_t{1} << std::max<int64_t>(summary - left, 0)) - 1;
      };
      for (int64_t row = 0; row < rows; ++row)
        seen[row] = before(reaches_[row].summary + reaches_[row].summaries) & ~before(reaches_[row].summary);
      for (int i = 0; i < kPanel; ++i) summaries[i] = static_cast<int32_t>(std::min(left + i, p_.k.rows - 1));
    }
    for (int fold = 0; fold < choice_.heads; ++fold) {
      SmallProduct<T>{products_.data(),
                      kPanel,
                      p_.q.row<T>(head(fold), top),
                      p_.q.row_stride,
                      1,
                      choice_.panel<T>(head(0), left),
                      kPanel,
                      rows,
                      p_.k.width,
                      kPanel}
          .assign();
      FunctionRunner* function = functions_[fold].get();
      if (function != nullptr) {
        function->take_columns(summaries.data(), kPanel);
        function->find_scores({top, rows, seen.data()}, products_.data(), terms_.data());
      }
      for (int64_t row = 0; row < rows; ++row) {
        T* totals = scores_ + row * pitch_ + left;
        const T* terms = (function != nullptr ? terms_ : products_).data() + row * kPanel;
        for_spans<T>(kPanel, [&](auto span) HWY_ATTR {
          span.store(totals, fold == 0 ? span.load(terms) : span.load(terms) + span.load(totals));
        });
      }
    }
  }

  void write_list(int64_t* list, const BlockChoice::Reach& reach, const T* scores) const {
    const int first = choice_.first, unscored = first + choice_.last, count = std::max(reach.blocks - unscored, 0);
    for (int slot = 0; slot < unscored; ++slot) list[slot] = choice_.unscored(reach, slot);
    Rank* const ranks = ranks_;
    if (choice_.is_pooled) {
      for (int i = 0; i < count; ++i)
        ranks[i] = sort_key(choice_.pooled(reach, first + i, [&](int summary) { return scores[summary]; }), false);
    } else {
      const int64_t skipped = int64_t{reach.summary} + first;
#pragma omp simd
      for (int i = 0; i < count; ++i) ranks[i] = sort_key(scores[skipped + i], false);
    }
    std::fill(write_best<Rank>(list + unscored, {ranks, ranks + count}, int64_t{reach.block} + first, choice_.wanted,
                               sort_key(-kInfinity<T>, false)),
              list + choice_.count, -1);
  }

  const AttentionProblem& p_;
  const BlockChoice& choice_;
  const int64_t unit_, pitch_;
  T* scores_;
  Rank* ranks_;
  std::vector<std::unique_ptr<FunctionRunner>> functions_;
  std::array<BlockChoice::Reach, kBand> reaches_{};
  std::array<T, 2 * std::size_t{kBand} * kPanel> products_{}, terms_{};  // Functions may read past the end.
};

template <class T>
void choose_in(const AttentionProblem& p, const BlockChoice& choice) {
  const int64_t width = p.q.width, padded = choice.padded_summaries, bands = ceil_div(p.q.rows, kBand);
  const int64_t units = p.head_count / choice.heads, blocks = ceil_div(choice.within.columns, choice.size);
  const int threads = cpu::threads_for(units * bands, kBand * (blocks + choice.heads * padded * width / 16));
  const int64_t parts = std::min(bands, ceil_div(int64_t{2} * threads, units));
  const Buffer scores({threads, kBand * (padded + kLanes<T>)}, p.dtype, Device::cpu()),
      ranks({threads, round_up(blocks, 16)}, p.dtype, Device::cpu());
  cpu::parallel_tasks(units * parts, threads, [&](int64_t task, int thread) {
    Chooser<T> chooser(p, choice, task / parts, elements<T>(scores) + thread * scores.size(1),
                       elements<SortKey<T>>(ranks) + thread * ranks.size(1));
    for (int64_t band = task % parts; band < bands; band += parts) chooser.choose_for_band(band * kBand);
  });
}

void choose_blocks(const AttentionProblem& p, const BlockChoice& choice) {
  p.dtype == DType::f64 ? choose_in<double>(p, choice) : choose_in<float>(p, choice);
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const ChoiceKernels ChoiceKernels::cpu{LACUNA_BEST_TARGET(choose_blocks)};

}  // namespace lacuna::detail
#endif
