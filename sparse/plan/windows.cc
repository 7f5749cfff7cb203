#include "lacuna/sparse/plan/windows.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "lacuna/sparse/plan/geometry.h"

namespace lacuna::detail {
namespace {

/// Disjoint sets of tokens, each known by its first.
class TokenSets {
 public:
  explicit TokenSets(int64_t count) : parents_(count), sizes_(count, 1) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  int32_t first_of(int64_t token) {
    while (parents_[token] != token) token = parents_[token] = parents_[parents_[token]];
    return static_cast<int32_t>(token);
  }
  int size(int32_t first) const { return sizes_[first]; }

  /// It returns the size of their set.
  int join(int64_t a, int64_t b) {
    const auto [first, other] = std::minmax({first_of(a), first_of(b)});
    if (first != other) parents_[other] = first, sizes_[first] += sizes_[other];
    return sizes_[first];
  }

 private:
  HostVector<int32_t> parents_, sizes_;
};

/// Joins each query with its keys, unless a set grows too large.
bool join_pairs(TokenSets& sets, const RunRows& rows) {
  // By its first key, the last run that has been joined. Rows mostly repeat it or add to it.
  HostVector<Run> joined(rows.size(), Run::of(0, 0));
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (const Run run : rows[row]) {
      const Run known = std::exchange(joined[run.first], run);
      for (int i = 0; i < run.count; i = std::max(i + 1, known.step == run.step ? known.count : 0)) {
        if (sets.join(row, run.at(i)) > SlotOrder::kLargestRoom) return false;
      }
    }
  }
  return true;
}

std::optional<Windows> find_windows(const RunRows& rows) {
  constexpr int kStrip = SlotOrder::kStrip, kLeastRoom = 64;
  TokenSets sets(rows.size());
  if (!join_pairs(sets, rows)) return {};
  HostVector<int32_t> firsts;
  for (int32_t token = 0; token < rows.size(); ++token) {
    if (sets.first_of(token) == token) firsts.push_back(token);
  }
  std::ranges::stable_sort(firsts, std::greater(), [&](int32_t first) { return sets.size(first); });

  Windows found{HostVector<int32_t>(rows.size())};
  found.room = std::max(kLeastRoom, static_cast<int>(round_up(sets.size(firsts[0]), kStrip)));
  HostVector<int32_t> next_slots(rows.size());
  int64_t end = 0;
  for (const int32_t first : firsts) {
    const int size = sets.size(first);
    // A window shares a strip with the one before only if that spreads it over no more strips.
    if (end % kStrip + size > round_up(size, kStrip)) end = round_up(end, kStrip);
    if (end % found.room + size > found.room) end = round_up(end, found.room);
    next_slots[first] = static_cast<int32_t>(std::exchange(end, end + size));
  }
  for (int64_t token = 0; token < rows.size(); ++token) found.slots[token] = next_slots[sets.first_of(token)]++;
  found.slot_count = round_up(end, found.room);
  return found;
}

}  // namespace

const std::vector<Windows>& windows_of(const PatternImpl& pattern) {
  return pattern.plan(Device::cpu(), 0, [&]() -> std::vector<Windows> {
    constexpr int64_t kMostTokens = 1 << 28;  // So that their slots can be counted in 32 bits.
    if (!pattern.is_born_as_runs() || pattern.matrices != 1 || pattern.height != pattern.width || pattern.nnz == 0 ||
        pattern.height > kMostTokens || pattern.nnz > pattern.height * kMostGrids * SlotOrder::kLargestRoom)
      return {};
    std::vector<Windows> found;
    for (int which = 0; which < part_count(pattern); ++which) {
      std::optional<Windows> own = find_windows(runs_of_part(pattern, which));
      if (!own) return {};
      found.push_back(std::move(*own));
    }
    return found;
  });
}

}  // namespace lacuna::detail
