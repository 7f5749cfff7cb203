#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/random_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A pack may run on into the next row.
template <class T, int kCount>
__global__ void dropout_kernel(T* out, const T* x, int64_t begin, int64_t end, int64_t width, DropoutMask mask) {
  const auto scale = static_cast<Compute<T>>(mask.scale);
  for (int64_t at = begin + thread_index() * kCount; at < end; at += thread_count() * kCount) {
    auto values = load_pack<kCount>(x + at);
    int64_t row = at;
    const int64_t column = take_digit(row, width);
    const auto in_row = static_cast<int>(min(int64_t{kCount}, width - column));
    const uint32_t key = mask.row_key(row), next_key = in_row < kCount ? mask.row_key(row + 1) : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_kept =
          mask.keeps(i < in_row ? key : next_key, i < in_row ? static_cast<uint32_t>(column) + i : i - in_row);
      values[i] = is_kept ? values[i] * scale : 0;
    }
    store_pack(out + at, values);
  }
}

void drop_elements(const RawArray& out, const RawArray& x, int64_t width, const DropoutMask& mask) {
  // Short rows and few elements are packed only if that leaves nothing over.
  const bool packs_any = width >= 8 && x.numel() >= 1 << 20;
  with_packs(x.dtype(), packs_any ? 0 : width, {x.data_ptr()}, [&]<class T, int kCount>() {
    const int64_t packed = x.numel() / kCount * kCount;
    launch(dropout_kernel<T, kCount>, Grid::of_threads(packed / kCount), elements<T>(out), elements<T>(x), 0, packed,
           width, mask);
    if (packed < x.numel())
      launch(dropout_kernel<T, 1>, Grid(1), elements<T>(out), elements<T>(x), packed, x.numel(), width, mask);
  });
}

__global__ void shuffle_kernel(int64_t* out, int64_t count, Shuffle shuffle, RandomStream random) {
  shuffle.draw_keys(random);
  for (int64_t i = thread_index(); i < count; i += thread_count()) out[i] = shuffle.within_range(shuffle.enciphered(i));
}

void shuffle_numbers(const RawArray& out, const RandomStream& random) {
  launch(shuffle_kernel, Grid::of_threads(out.numel() / 4), elements<int64_t>(out), out.numel(), Shuffle(out.numel()),
         random);
}

}  // namespace

const RandomKernels RandomKernels::cuda{drop_elements, shuffle_numbers};

}  // namespace lacuna::detail
