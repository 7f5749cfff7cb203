#include "lacuna/tensor/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>

namespace lacuna::detail::cpu {
namespace {

/// GCC's OpenMP would wait for ever, in the child of a fork, for threads that only the parent has.
bool has_lost_its_threads() {
  static bool is_child = false;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { is_child = true; });
  return is_child;
}

}  // namespace

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t, int), const void* context) {
  if (threads <= 1 || count <= 1 || has_lost_its_threads()) {
    for (int64_t i = 0; i < count; ++i) task(context, i, 0);
    return;
  }
  // Each thread starts with the task of its own number, so that successive kernels find their half in its cache.
  std::atomic<int64_t> taken{0};
  // A smaller team would make GCC's OpenMP end the other threads, and start them again for the next kernel.
#pragma omp parallel num_threads(num_threads())
  {
    const int thread = omp_get_thread_num();
    const int team = std::min(threads, omp_get_num_threads());
    for (int64_t i = thread; thread < team && i < count; i = team + taken.fetch_add(1, std::memory_order_relaxed)) {
      task(context, i, thread);
    }
  }
}

}  // namespace lacuna::detail::cpu
