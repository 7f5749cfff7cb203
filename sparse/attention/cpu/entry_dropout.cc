#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

void find_all_factors(const RawArray& out, const Entries& entries, const DropoutMask& mask) {
  with_real_type(out.dtype(), [&]<class T>() {
    cpu::parallel_for(out.size(0) * entries.rows, entries.nnz / entries.rows, [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        T* factors = elements<T>(out) + line / entries.rows * entries.nnz;
        const int64_t row = line % entries.rows;
        const uint32_t key = mask.row_key(line);
        for (int64_t entry = entries.offsets[row]; entry < entries.offsets[row + 1]; ++entry)
          factors[entry] = mask.keeps(key, entries.columns[entry]) ? static_cast<T>(mask.scale) : 0;
      }
    });
  });
}

}  // namespace

constinit const EntryDropoutKernels EntryDropoutKernels::cpu{find_all_factors};

}  // namespace lacuna::detail
