#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
__global__ void factors_kernel(T* out, Entries entries, DropoutMask mask, Lanes team, int64_t lines) {
  team.for_tasks(lines, [&](int64_t line) {
    const uint32_t key = mask.row_key(line);
    const int64_t row = take_digit(line, entries.rows);
    for (int64_t entry = entries.offsets[row] + team.lane(); entry < entries.offsets[row + 1]; entry += team.size)
      out[line * entries.nnz + entry] = mask.keeps(key, entries.columns[entry]) ? static_cast<T>(mask.scale) : 0;
  });
}

void find_all_factors(const RawArray& out, const Entries& entries, const DropoutMask& mask) {
  const Lanes team(ceil_div(entries.nnz, entries.rows));
  const int64_t lines = out.size(0) * entries.rows;
  with_real_type(out.dtype(), [&]<class T>() {
    launch(factors_kernel<T>, team.grid(lines), elements<T>(out), entries, mask, team, lines);
  });
}

}  // namespace

const EntryDropoutKernels EntryDropoutKernels::cuda{find_all_factors};

}  // namespace lacuna::detail
