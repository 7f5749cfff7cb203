#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/settings.h"

// The thread pool. Bodies must not throw: check and allocate before.

namespace lacuna::detail::cpu {

/// Work of fewer simple operations than this does not pay for waking another thread.
inline constexpr int64_t kGrain = 16384;

/// How tasks go to the threads below some number.
enum class Sharing {
  in_order,  ///< Whichever is free takes the next.
  /// Each works through a stretch of its own, so successive kernels find their rows in its cache. One that is done
  /// helps the others from their ends, since cores that share their units with another program are slower.
  in_stretches,
};

/// Runs task(context, i, thread) for every i below `count`.
void run_tasks(int64_t count, int threads, Sharing sharing, void (*task)(const void*, int64_t, int),
               const void* context);

/// Calls body(task, thread). Results must not depend on `thread`, which only picks scratch memory.
template <class Body>
void parallel_tasks(int64_t count, int threads, const Body& body, Sharing sharing = Sharing::in_order) {
  const auto call = [](const void* context, int64_t task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_tasks(count, threads, sharing, call, &body);
}

/// How many threads are worth using for `count` items that each take about `cost` simple operations.
inline int threads_for(int64_t count, int64_t cost) {
  const int64_t worthwhile = count / std::max<int64_t>(1, kGrain / std::max<int64_t>(1, cost));
  return worthwhile <= 1 ? 1 : static_cast<int>(std::min<int64_t>(worthwhile, num_threads()));
}

/// Calls body(begin, end, part) on `parts` equal ranges that cover 0 to `count`.
template <class Body>
void parallel_parts(int64_t count, int parts, const Body& body) {
  if (parts == 1) return body(0, count, 0);
  const int64_t length = ceil_div(count, parts);
  parallel_tasks(parts, parts, [&](int64_t part, int /*thread*/) {
    body(std::min(count, part * length), std::min(count, (part + 1) * length), static_cast<int>(part));
  });
}

/// Calls body(begin, end, thread) on ranges that cover 0 to `count`, with the threads that threads_for() gives.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kMostForEach = 8;
  const int threads = threads_for(count, cost);
  if (threads == 1) return body(0, count, 0);
  const int64_t least = std::max<int64_t>(1, 2 * kGrain / std::max<int64_t>(1, cost));
  const int64_t ranges = threads * std::clamp<int64_t>(count / least / threads, 1, kMostForEach),
                length = ceil_div(count, ranges);
  const auto run_range = [&](int64_t range, int thread) {
    if (range * length < count) body(range * length, std::min(count, (range + 1) * length), thread);
  };
  parallel_tasks(ranges, threads, run_range, Sharing::in_stretches);
}

/// Likewise for body(begin, end).
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end, int /*thread*/) { body(begin, end); });
}

}  // namespace lacuna::detail::cpu
