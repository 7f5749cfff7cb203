#include "lacuna/sparse/attention/run/table_gradients.h"

#include <algorithm>
#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

/// The shared kernels keep sums of their own, and then write the bias's gradient in its dtype.
bool is_written_whole(const AttentionProblem& p, const PairTable& table) {
  return &table == &p.rule.bias && p.route.shared_bias;
}

bool needs_copies(const AttentionProblem& p, const PairTable& table, Device device) {
  if (is_written_whole(p, table)) return false;
  return (device.is_cpu() || is_deterministic()) && table.is_learned && table.matrix.repeats();
}

int64_t stretch_of(const PairTable& table, Device device) { return device.is_cpu() ? 1 : table.matrix.stretch(); }
int64_t size_of(const PairTable& table) { return table.matrix.count() * table.matrix_stride; }

}  // namespace

Tensor empty_bins(int64_t count, TensorOptions options) {
  return zeros({options.dtype == DType::f64 ? kExactBins<double> : kExactBins<float>, count},
               {DType::i64, options.device});
}

Tensor total_of_bins(const Tensor& bins) {
  const int64_t finite = bins.size(0) - 1;
  const double least = bins.size(0) == kExactBins<float> ? std::numeric_limits<float>::denorm_min()
                                                         : std::numeric_limits<double>::denorm_min();
  std::vector<double> units(finite);
  for (int bin = 0; bin < finite; ++bin) units[bin] = std::ldexp(least, bin * kBinSpacing);
  const Tensor terms = packed(narrowed(bins, 0, 0, finite), DType::f64) * tensor(units, {finite, 1}, bins.device());
  const auto asked_for = allow_anomalies();
  return where(eq(narrowed(bins, 0, finite, 1), 0), sum(terms, 0), std::numeric_limits<double>::quiet_NaN());
}

int64_t heads_with_room(const AttentionProblem& p, Device device) {
  constexpr double kBytesForCopies = 64 << 20;
  double bytes_per_head = 0;
  for (const auto member : ScoreRule::kByPair) {
    const PairTable& table = p.rule.*member;
    if (!needs_copies(p, table, device)) continue;
    bytes_per_head += static_cast<double>(size_of(table) * element_size(compute_dtype(p.dtype))) /
                      static_cast<double>(stretch_of(table, device));
  }
  if (bytes_per_head == 0) return INT64_MAX;
  return std::clamp<int64_t>(std::llround(kBytesForCopies / bytes_per_head), 1, p.head_count);
}

TableGradients::TableGradients(AttentionProblem& p, const AttentionInputs& wanted, Device device)
    : wanted_(wanted), dtype_(compute_dtype(p.dtype)) {
  for (std::size_t i = 0; i < ScoreRule::kByPair.size(); ++i)
    (p.rule.*ScoreRule::kByPair[i]).is_learned = (wanted.*AttentionInputs::kByPair[i]).defined();
  p.heads_at_once = heads_with_room(p, device);
  p.heads_in_turn = p.route.folds;  // Only a route without biases has folds.
  if (p.heads_at_once < INT64_MAX)
    p.heads_in_turn = ceil_div(p.head_count, std::min<int64_t>(p.heads_at_once, num_threads()));

  for (std::size_t i = 0; i < ScoreRule::kByPair.size(); ++i) {
    PairTable& table = p.rule.*ScoreRule::kByPair[i];
    if (!table.is_learned) continue;
    if (needs_copies(p, table, device)) {
      table.stretch = device.is_cpu() ? p.heads_in_turn : stretch_of(table, device);
      table.copies = std::min(device.is_cpu() ? INT64_MAX : ceil_div(p.heads_at_once - 1, table.stretch) + 1,
                              ceil_div(p.head_count, table.stretch));
    }
    table.copy_stride = size_of(table);
    const Tensor& sums = sums_.*AttentionInputs::kByPair[i] =
                             is_written_whole(p, table) ? empty({1, table.copy_stride}, {table.dtype, device})
                                                        : zeros({table.copies, table.copy_stride}, {dtype_, device});
    // The kernels pass over a bias that is the same along a row.
    if (table.column_stride != 0) table.grad = sums.data_ptr();
  }
  for (std::size_t i = 0; i < ScoreRule::kByHead.size(); ++i) {
    HeadTable& table = p.rule.*ScoreRule::kByHead[i];
    if (!(wanted.*AttentionInputs::kByHead[i]).defined() || &table == &p.rule.sinks) continue;
    table.grad = elements<int64_t>(sums_.*AttentionInputs::kByHead[i] = empty_bins(table.count, {dtype_, device}));
  }
}

void TableGradients::finish(AttentionInputs& gradients) const {
  const auto finish_with = [&](const auto& members, const auto& total) {
    for (const auto member : members) {
      const Tensor &sums = sums_.*member, &table = wanted_.*member;
      if (sums.defined()) gradients.*member = packed(reshaped(total(sums), table.shape()), table.dtype());
    }
  };
  finish_with(AttentionInputs::kByPair,
              [](const Tensor& copies) { return copies.size(0) == 1 ? copies : sum(copies, 0); });
  finish_with(AttentionInputs::kByHead, total_of_bins);
}

}  // namespace lacuna::detail
