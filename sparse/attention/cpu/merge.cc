#include "lacuna/sparse/attention/kernels/merge.h"

#include <algorithm>

#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

/// On the CPU, parts always have statistics.
template <class T>
void merge_row(const AttentionProblem& p, const Parts& parts, const Heads& out, int64_t task) {
  const MergedRow<T> merged(p, parts, out, task);
  T top = -kInfinity<T>, total = 0;
  for (int64_t part = 0; part < merged.count; ++part) top = std::max(top, merged.top(part));
  for (int64_t part = 0; part < merged.count; ++part) total += merged.total(part, top);
  const T factor = finish_row(p.rule, merged.head, false, top, total, p.statistics_of<T>(merged.head)[merged.row]);
  T* row = out.row<T>(merged.head, merged.row);
  std::fill_n(row, out.width, 0);
  for (int64_t part = 0; part < merged.count; ++part) {
    const T* values = static_cast<const T*>(parts.values) + merged.place(part) * out.width;
    const T share = merged.total(part, top) * factor;
    for (int64_t i = 0; i < out.width; ++i) row[i] += share * values[i];
  }
}

void merge_parts(const AttentionProblem& p, const Parts& parts, const Heads& out) {
  with_real_type(p.dtype, [&]<class T>() {
    cpu::parallel_for(MergedRow<T>::tasks(parts, out), parts.count * out.width, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) merge_row<T>(p, parts, out, task);
    });
  });
}

}  // namespace

constinit const MergeKernels MergeKernels::cpu{merge_parts};

}  // namespace lacuna::detail
