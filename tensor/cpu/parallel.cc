#include "lacuna/tensor/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <vector>

namespace lacuna::detail::cpu {
namespace {

/// GCC's OpenMP would wait for ever, in the child of a fork, for threads that only the parent has.
bool has_lost_its_threads() {
  static bool is_child = false;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { is_child = true; });
  return is_child;
}

/// One thread's tasks.
struct alignas(128) Stretch {
  std::atomic<int64_t> taken = 0, taken_by_others = 0;
};

template <class Run>
void take_stretches(int64_t count, int thread, int team, std::vector<Stretch>& stretches, const Run& run) {
  for (int turn = 0; turn < team; ++turn) {
    const int owner = (thread + turn) % team;
    const int64_t begin = count * owner / team, length = count * (owner + 1) / team - begin;
    auto& [taken, taken_by_others] = stretches[owner];
    // A last task is quicker where its data is.
    if (turn > 0 && length - taken.load(std::memory_order_relaxed) <= 1) continue;
    for (int64_t own = 0; taken.fetch_add(1, std::memory_order_relaxed) < length; ++own)
      run(begin + (turn == 0 ? own : length - 1 - taken_by_others.fetch_add(1, std::memory_order_relaxed)));
  }
}

}  // namespace

void run_tasks(int64_t count, int threads, Sharing sharing, void (*task)(const void*, int64_t, int),
               const void* context) {
  if (threads <= 1 || count <= 1 || has_lost_its_threads()) {
    for (int64_t i = 0; i < count; ++i) task(context, i, 0);
    return;
  }
  std::atomic<int64_t> taken{0};
  std::vector<Stretch> stretches(sharing == Sharing::in_stretches && count > threads ? threads : 0);
  // A smaller team would make GCC's OpenMP end the other threads, and start them again for the next kernel.
#pragma omp parallel num_threads(num_threads())
  {
    const int thread = omp_get_thread_num(), team = std::min(threads, omp_get_num_threads());
    if (stretches.empty()) {
      // Each thread starts with the task of its own number.
      for (int64_t i = thread; thread < team && i < count; i = team + taken.fetch_add(1, std::memory_order_relaxed))
        task(context, i, thread);
    } else if (thread < team) {
      take_stretches(count, thread, team, stretches, [&](int64_t i) { task(context, i, thread); });
    }
  }
}

}  // namespace lacuna::detail::cpu
