#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/triangle_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A thread takes 16 bytes of the result, which may lie in several rows.
template <class Word, int kCount = 16 / sizeof(Word)>
__global__ void diagonals_kernel(Word* out, const Word* x, int64_t count, int64_t rows, int64_t columns, int64_t low,
                                 int64_t high) {
  for (int64_t at = thread_index() * kCount; at < count; at += thread_count() * kCount) {
    int64_t rest = at, column = take_digit(rest, columns), row = take_digit(rest, rows);
    Pack<Word, kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words[i] = at + i < count && column - row >= low && column - row <= high ? x[at + i] : 0;
      if (++column == columns) column = 0, row = row + 1 == rows ? 0 : row + 1;
    }
    if (at + kCount <= count) {
      *reinterpret_cast<uint4*>(out + at) = reinterpret_cast<const uint4&>(words);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (at + i < count) out[at + i] = words[i];
    }
  }
}

void copy_diagonals(const RawArray& out, const RawArray& x, int64_t low, int64_t high) {
  with_word(element_size(x.dtype()), [&]<class Word>() {
    launch(diagonals_kernel<Word>, Grid::of_threads(ceil_div(x.numel() * sizeof(Word), 16)), elements<Word>(out),
           elements<Word>(x), x.numel(), x.size(-2), x.size(-1), low, high);
  });
}

}  // namespace

const TriangleKernels TriangleKernels::cuda{copy_diagonals};

}  // namespace lacuna::detail
