#include <algorithm>

#include "lacuna/ops/detail/triangle_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

void copy_diagonals(const RawArray& out, const RawArray& x, int64_t low, int64_t high) {
  const int64_t rows = x.size(-2), columns = x.size(-1), size = element_size(x.dtype());
  cpu::parallel_for(x.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const auto bytes_before = [&](int64_t diagonal) {
        return std::clamp<int64_t>(line % rows + diagonal, 0, columns) * size;
      };
      const int64_t first = bytes_before(low), last = std::max(first, bytes_before(high + 1));
      char* to = elements<char>(out) + line * columns * size;
      std::fill(to, to + first, 0);
      std::copy_n(elements<char>(x) + line * columns * size + first, last - first, to + first);
      std::fill(to + last, to + columns * size, 0);
    }
  });
}

}  // namespace

constinit const TriangleKernels TriangleKernels::cpu{copy_diagonals};

}  // namespace lacuna::detail
