#include "lacuna/tensor/cpu/parallel.h"

#include <omp.h>

#include <atomic>

namespace lacuna::detail::cpu {

void run_tasks(std::int64_t count, int threads, void (*task)(const void*, std::int64_t, int), const void* context) {
  if (threads <= 1 || count <= 1) {
    for (std::int64_t i = 0; i < count; ++i) task(context, i, 0);
    return;
  }
  // Each thread starts with the task of its own number, so that successive kernels find their half in its cache.
  std::atomic<std::int64_t> taken{0};
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    for (std::int64_t i = thread; i < count; i = team + taken.fetch_add(1, std::memory_order_relaxed)) {
      task(context, i, thread);
    }
  }
}

SingleThreaded::SingleThreaded() : previous_(omp_get_max_threads()) { omp_set_num_threads(1); }
SingleThreaded::~SingleThreaded() { omp_set_num_threads(previous_); }

}  // namespace lacuna::detail::cpu
