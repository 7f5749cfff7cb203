#include "lacuna/ops/detail/extreme_kernels.h"
#include "lacuna/sparse/products/winner_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A thread walks one row for one channel.
template <class T>
__global__ void winners_kernel(WinnerSearch search) {
  const Entries& entries = search.entries;
  for (int64_t at = thread_index(); at < search.batch * entries.rows * search.channels; at += thread_count()) {
    int64_t member = at;
    const int64_t channel = take_digit(member, search.channels), row = take_digit(member, entries.rows);
    const T* values = static_cast<const T*>(search.values) + member * (1 + entries.nnz);
    const T* x = static_cast<const T*>(search.x) + member * (1 + search.columns) * search.channels + channel;
    const int64_t first_column = 1 + entries.first_column(row), end = entries.offsets[row + 1];
    int64_t best_entry = 0, best_column = 0;
    T best = 0;
    for (int64_t entry = entries.offsets[row]; entry < end; ++entry) {
      const int64_t column = first_column + entries.columns[entry];
      const T product = values[1 + entry] * x[column * search.channels];
      if (best_entry > 0 && !beats(product, best, search.sign > 0)) continue;
      best = product;
      best_entry = 1 + entry;
      best_column = column;
    }
    search.best_entries[at] = best_entry;
    search.best_columns[at] = best_column;
  }
}

void find_winners(const WinnerSearch& search) {
  with_real_type(search.dtype, [&]<class T>() {
    launch(winners_kernel<T>, Grid::of_threads(search.batch * search.entries.rows * search.channels), search);
  });
}

}  // namespace

const WinnerKernels WinnerKernels::cuda{find_winners};

}  // namespace lacuna::detail
