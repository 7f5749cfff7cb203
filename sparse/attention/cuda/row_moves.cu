#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/sparse/attention/kernels/row_moves.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class Word>
__global__ void move_kernel(const __grid_constant__ Heads to, const __grid_constant__ Heads from,
                            const int32_t* sources, int64_t element_bytes, int64_t words) {
  for (int64_t task = thread_index(); task < to.batch * to.heads * to.rows * words; task += thread_count()) {
    int64_t head = task;
    const int64_t word = take_digit(head, words), row = take_digit(head, to.rows);
    reinterpret_cast<Word*>(row_bytes(to, head, row, element_bytes))[word] =
        reinterpret_cast<const Word*>(row_bytes(from, head, max(sources[row], 0), element_bytes))[word];
  }
}

void move_rows(const Heads& to, const Heads& from, const int32_t* sources, int64_t element_bytes) {
  const int64_t bytes = to.width * element_bytes;
  const auto run = [&]<class Word>() {
    const int64_t words = bytes / sizeof(Word);
    launch(move_kernel<Word>, Grid::of_threads(to.batch * to.heads * to.rows * words), to, from, sources, element_bytes,
           words);
  };
  bytes >= 16 ? run.template operator()<uint4>() : with_word(bytes, run);
}

}  // namespace

const RowMoveKernels RowMoveKernels::cuda{move_rows};

}  // namespace lacuna::detail
