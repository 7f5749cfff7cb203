#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/dropout_mask.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T, int kCount>
__global__ void dropout_kernel(T* out, const T* x, int64_t count, int64_t width, DropoutMask mask) {
  const auto scale = static_cast<Compute<T>>(mask.scale);
  for (int64_t at = thread_index() * kCount; at < count; at += thread_count() * kCount) {
    int64_t row = at;
    const auto column = static_cast<std::uint32_t>(take_digit(row, width));
    const std::uint32_t key = mask.row_key(row);
    auto values = load_pack<kCount>(x + at);
    for (int i = 0; i < kCount; ++i) values[i] = mask.keeps(key, column + i) ? values[i] * scale : 0;
    store_pack(out + at, values);
  }
}

void drop_elements(const RawArray& out, const RawArray& x, int64_t width, const DropoutMask& mask) {
  with_packs(x.dtype(), width, {x.data_ptr()}, [&]<class T, int kCount>() {
    launch(dropout_kernel<T, kCount>, Grid::of_threads(x.numel() / kCount), elements<T>(out), elements<T>(x), x.numel(),
           width, mask);
  });
}

}  // namespace

const DropoutKernels DropoutKernels::cuda{drop_elements};

}  // namespace lacuna::detail
