// sddmm and spmm on so few entries that nothing hides the wait for memory, or even for instructions. So each thread
// does as little as it can, in as little code.

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail::cuda {
namespace {

/// A team takes one entry. kOneMatrix leaves out the divisions that find a member of a batch.
template <class T, bool kOneMatrix>
__global__ void __launch_bounds__(Lanes::kBlock) sddmm_kernel(ProductArrays<T> p, Lanes team, const int64_t* rows) {
  constexpr int kPack = kPerLane<T>;
  team.for_tasks(p.batch * p.entries.nnz, [&](int64_t task) {
    const int64_t entry = kOneMatrix ? task : take_digit(task, p.entries.nnz), member = kOneMatrix ? 0 : task;
    const int64_t row = rows[entry];
    const T *own = p.by_row(member, row),
            *other = p.by_column(member, (kOneMatrix ? 0 : p.entries.first_column(row)) + p.entries.columns[entry]);
    Compute<T> total = 0;
#pragma unroll 1
    for (int64_t column = team.lane() * kPack; column < p.width; column += team.size * kPack) {
      const auto a = load_pack<kPack>(own + column), b = load_pack<kPack>(other + column);
      for (int j = 0; j < kPack; ++j) total += a[j] * b[j];
    }
    total = team.combine(total, Plus());
    if (team.lane() == 0) p.values(member)[entry] = convert_element<T>(total);
  });
}

/// A warp takes `across` packs of one row's result, and its lanes share out the entries too.
template <class T, bool kOneMatrix>
__global__ void __launch_bounds__(Lanes::kBlock, 8)
    spmm_kernel(ProductArrays<T> p, Lanes warp, int across, int strips) {
  constexpr int kPack = kPerLane<T>, kTogether = 6;
  const int shift = __ffs(across) - 1, slot = warp.lane() >> shift, slots = kWarp >> shift;
  warp.for_tasks(p.batch * p.entries.rows * strips, [&](int64_t task) {
    const int64_t column = (take_digit(task, strips) * across + (warp.lane() & (across - 1))) * kPack;
    const int64_t row = kOneMatrix ? task : take_digit(task, p.entries.rows), member = kOneMatrix ? 0 : task;
    const T* others = p.by_column(member, kOneMatrix ? 0 : p.entries.first_column(row)) + column;
    const int64_t end = column < p.width ? p.entries.offsets[row + 1] : 0;
    Pack<Compute<T>, kPack> total{};
#pragma unroll 1
    for (int64_t first = p.entries.offsets[row] + slot; first < end; first += kTogether * slots) {
      Pack<T, kPack> loaded[kTogether];
      T weights[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int64_t entry = first + i * slots < end ? first + i * slots : first;
        weights[i] = p.values(member)[entry];
        loaded[i] = load_raw<kPack>(others + p.entries.columns[entry] * p.width);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        for (int j = 0; j < kPack && first + i * slots < end; ++j)
          total[j] += convert_element<Compute<T>>(weights[i]) * convert_element<Compute<T>>(loaded[i][j]);
      }
    }
#pragma unroll 1
    for (int apart = across; apart < kWarp; apart *= 2) {
      for (Compute<T>& value : total.values) value += __shfl_xor_sync(kWholeWarp, value, apart);
    }
    if (slot == 0 && column < p.width) store_pack(p.by_row(member, row) + column, total);
  });
}

}  // namespace

void multiply_tiny(const SparseProduct& problem) {
  with_float_type(problem.dtype, [&]<class T>() {
    const ProductArrays<T> p{problem};
    const bool one_matrix = p.batch == 1 && p.entries.rows == p.entries.height;
    const int64_t packs = p.width / kPerLane<T>;
    if (problem.product == PatternProduct::sddmm) {
      const Lanes team(packs);
      return launch(one_matrix ? sddmm_kernel<T, true> : sddmm_kernel<T, false>, team.grid(p.batch * p.entries.nnz), p,
                    team, problem.entry_rows);
    }
    const Lanes warp(kWarp);
    // Rows are cut into as many strips as let all the warps run at once.
    constexpr int64_t kWarpsAtOnce = 4096;
    int across = 2;
    while (across < std::min<int64_t>(packs, kWarp) &&
           p.batch * p.entries.rows * ceil_div(packs, across) > kWarpsAtOnce)
      across *= 2;
    const auto strips = static_cast<int>(ceil_div(packs, across));
    launch(one_matrix ? spmm_kernel<T, true> : spmm_kernel<T, false>, warp.grid(p.batch * p.entries.rows * strips), p,
           warp, across, strips);
  });
}

}  // namespace lacuna::detail::cuda
