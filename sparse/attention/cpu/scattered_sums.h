#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "lacuna/sparse/attention/function/program.h"
#include "lacuna/sparse/attention/score/exact_sum.h"

namespace lacuna::detail {

/// One task's terms for a table's gradient. Adding to the exact bins is slow, so they are first summed in a small
/// cache.
class ScatteredSums {
 public:
  ScatteredSums(const PairRead& read, int64_t* bins) : read_(read), bins_(bins) {}
  ScatteredSums(ScatteredSums&&) = default;
  ~ScatteredSums() {
    end_run();
    for (const Entry& entry : cache_) hand_in(entry);
  }

  void add(int64_t position, double term) {
    constexpr uint64_t kMostEntries = 2048;
    if (term == 0) return;
    if (cache_.empty())
      cache_.resize(std::min(std::bit_ceil<uint64_t>(read_.size), read_.side == Side::head ? 64 : kMostEntries));
    Entry& entry = cache_[position & (cache_.size() - 1)];
    if (entry.position != position) hand_in(entry), entry = {position, 0};
    entry.sum += term;
  }

  /// Room in which to add to so many neighbouring elements, which are the same at every call.
  template <class T>
  T* run_at(int64_t position, int64_t count, int64_t room) {
    constexpr int kCallsBeforeDrift = 256;
    if (++calls_ % kCallsBeforeDrift == 0) end_run();
    run_.resize(room * sizeof(T)), run_start_ = position, run_length_ = count;
    return reinterpret_cast<T*>(run_.data());
  }

 private:
  struct Entry {
    int64_t position = 0;
    double sum = 0;
  };

  void hand_in(const Entry& entry) const {
    if (entry.sum == 0) return;
    with_real_type(read_.held,
                   [&]<class T>() { add_exactly(bins_ + entry.position, read_.size, static_cast<T>(entry.sum)); });
  }

  void end_run() {
    with_real_type(read_.held, [&]<class T>() {
      for (int64_t i = 0; !run_.empty() && i < run_length_; ++i)
        hand_in({run_start_ + i, reinterpret_cast<T*>(run_.data())[i]});
    });
    run_.clear();
  }

  const PairRead& read_;
  int64_t* bins_;
  std::vector<Entry> cache_;
  std::vector<std::byte> run_;
  int64_t run_start_ = 0, run_length_ = 0, calls_ = 0;
};

}  // namespace lacuna::detail
