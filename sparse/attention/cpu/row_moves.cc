#include "lacuna/sparse/attention/kernels/row_moves.h"

#include <algorithm>
#include <cstring>

#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

void move_rows(const Heads& to, const Heads& from, const int32_t* sources, int64_t element_bytes) {
  cpu::parallel_for(to.batch * to.heads * to.rows, to.width, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin / to.rows; head * to.rows < end; ++head) {
      char* target = row_bytes(to, head, 0, element_bytes);
      const char* source = row_bytes(from, head, 0, element_bytes);
      for (int64_t row = std::max<int64_t>(begin - head * to.rows, 0); row < std::min(end - head * to.rows, to.rows);
           ++row) {
        std::memcpy(target + row * to.row_stride * element_bytes,
                    source + std::max(sources[row], 0) * from.row_stride * element_bytes, to.width * element_bytes);
      }
    }
  });
}

}  // namespace

const RowMoveKernels RowMoveKernels::cpu{move_rows};

}  // namespace lacuna::detail
