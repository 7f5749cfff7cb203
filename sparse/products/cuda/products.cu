// sddmm and spmm on CSR. Both are bound by gathering rows of the dense operand, so a team of lanes reads each row in
// 16-byte packs and keeps several rows in flight. A team takes either a row or a fixed number of entries.

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

struct Shares {
  Lanes team;
  const int64_t* order;  ///< Null unless teams take rows.
  const int64_t* rows;   ///< Each entry's, if teams take entries.
  int chunk;             ///< The entries that a team takes.
  int64_t count;         ///< Rows or chunks.
  int slices;            ///< Of spmm's width, if a warp cannot hold it.
};

template <class T, bool kByRows>
__global__ void __launch_bounds__(Lanes::kBlock) sddmm_kernel(ProductArrays<T> p, Shares shares) {
  constexpr int kPack = kPerLane<T>;
  const Entries& entries = p.entries;
  const Slots<kInFlight> team{shares.team};
  team.for_tasks(p.batch * shares.count, [&](int64_t member) {
    const int64_t task = take_digit(member, shares.count), row = kByRows ? shares.order[task] : 0;
    const int64_t end = kByRows ? entries.offsets[row + 1] : min(entries.nnz, (task + 1) * shares.chunk);
    const int64_t first_column = entries.first_column(row);
    for (int64_t begin = kByRows ? entries.offsets[row] : task * shares.chunk; begin < end; begin += kInFlight) {
      const T *owns[kInFlight], *others[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t entry = min(begin + i, end - 1), own_row = kByRows ? row : shares.rows[entry];
        owns[i] = p.by_row(member, own_row);
        others[i] =
            p.by_column(member, (kByRows ? first_column : entries.first_column(own_row)) + entries.columns[entry]);
      }
      Compute<T> sums[kInFlight] = {};
      for (int column = team.lane() * kPack; column < p.width; column += team.size * kPack) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const auto a = load_pack<kPack>(owns[i] + column), b = load_pack<kPack>(others[i] + column);
          for (int j = 0; j < kPack; ++j) sums[i] += a[j] * b[j];
        }
      }
      const Compute<T> total = team.sum_for_slot(sums);
      if (team.leads_slot() && begin + team.slot() < end)
        p.values(member)[begin + team.slot()] = convert_element<T>(total);
    }
  });
}

/// Where a chunk of spmm begins. It leaves the rest of a short row to the chunk before, so only long ones are cut.
__device__ int64_t start_of_chunk(const Entries& entries, const Shares& shares, int64_t chunk) {
  const int64_t even = chunk * shares.chunk;
  if (even >= entries.nnz) return entries.nnz;
  const int64_t row = shares.rows[even], begin = entries.offsets[row], end = entries.offsets[row + 1];
  return begin < even && end - begin <= shares.chunk ? end : even;
}

/// `carries` is [batch, chunks, 2, width]: a chunk's part of a row that began before it, and of one that goes on after.
template <class T, bool kByRows, class Real = Compute<T>>
__global__ void __launch_bounds__(Lanes::kBlock) spmm_kernel(ProductArrays<T> p, Shares shares, Real* carries) {
  constexpr int kPack = kPerLane<T>;
  const Entries& entries = p.entries;
  shares.team.for_tasks(p.batch * shares.count * shares.slices, [&](int64_t member) {
    const int64_t column = (take_digit(member, shares.slices) * shares.team.size + shares.team.lane()) * kPack;
    const int64_t task = take_digit(member, shares.count);
    if (column >= p.width) return;
    int64_t row = kByRows ? shares.order[task] : 0;
    const int64_t first = kByRows ? entries.offsets[row] : start_of_chunk(entries, shares, task);
    const int count =
        static_cast<int>((kByRows ? entries.offsets[row + 1] : start_of_chunk(entries, shares, task + 1)) - first);
    if (!kByRows && count == 0) return;
    if (!kByRows) row = shares.rows[first];
    const T *values = p.values(member) + first,
            *others = p.by_column(member, kByRows ? entries.first_column(row) : 0) + column;
    const int32_t* columns = entries.columns + first;
    bool began_before = !kByRows && entries.offsets[row] < first;
    Pack<Real, kPack> total{};
    const auto flush = [&](bool goes_on) {
      if (began_before || goes_on)
        store_pack(carries + (2 * (member * shares.count + task) + !began_before) * p.width + column, total);
      else
        store_pack(p.by_row(member, row) + column, total);
      began_before = false;
      total = {};
    };
    for (int done = 0; done < count; done += kInFlight) {
      Pack<T, kPack> loaded[kInFlight];
      T weights[kInFlight];
      int64_t rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = min(done + i, count - 1);
        rows[i] = kByRows ? 0 : shares.rows[first + at];
        weights[i] = values[at];
        loaded[i] = load_raw<kPack>(others + ((kByRows ? 0 : entries.first_column(rows[i])) + columns[at]) * p.width);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (!kByRows && rows[i] != row) {
          flush(false);
          row = rows[i];
        }
        if (done + i >= count) continue;
        for (int j = 0; j < kPack; ++j)
          total[j] += convert_element<Real>(weights[i]) * convert_element<Real>(loaded[i][j]);
      }
    }
    flush(!kByRows && entries.offsets[row + 1] > first + count);
  });
}

/// Finishes each row that was cut, from the chunk where it begins. The order of the sum is fixed.
template <class T, class Real = Compute<T>>
__global__ void __launch_bounds__(kThreads, 4) carry_kernel(ProductArrays<T> p, Shares shares, const Real* carries) {
  constexpr int kPack = kPerLane<Real>;
  const int64_t packs = p.width / kPack;
  for (int64_t task = thread_index(); task < p.batch * shares.count * packs; task += thread_count()) {
    int64_t member = task;
    const int64_t column = take_digit(member, packs) * kPack, chunk = take_digit(member, shares.count);
    const int64_t end = min(p.entries.nnz, (chunk + 1) * shares.chunk), row = shares.rows[end - 1];
    const int64_t row_begin = p.entries.offsets[row], row_end = p.entries.offsets[row + 1];
    if (row_begin < chunk * shares.chunk || row_end == end || row_end - row_begin <= shares.chunk) continue;
    const Real* own = carries + 2 * (member * shares.count + chunk) * p.width + column;
    const int later = static_cast<int>(ceil_div(row_end - end, shares.chunk));
    // A hub has so many parts that float32 would drift.
    auto total = load_raw<kPack>(own + p.width).template as<double>();
#pragma unroll 8
    for (int i = 1; i <= later; ++i) {
      const auto part = load_raw<kPack>(own + 2 * i * p.width);
      for (int j = 0; j < kPack; ++j) total[j] += part[j];
    }
    store_pack(p.by_row(member, row) + column, total.template as<Real>());
  }
}

template <class T>
void multiply_csr(const SparseProduct& problem, bool by_rows) {
  const ProductArrays<T> p{problem};
  const bool is_sddmm = problem.product == PatternProduct::sddmm;
  const int64_t packs = p.width / kPerLane<T>;
  // sddmm gives a lane two packs, which halves the shuffles.
  Shares shares{Lanes(is_sddmm ? std::max<int64_t>(packs / 2, kInFlight) : packs)};
  shares.slices = static_cast<int>(ceil_div(packs, shares.team.size));
  if (by_rows) {
    shares.order = problem.rows_by_length;
    shares.count = p.entries.rows;
  } else {
    shares.rows = problem.entry_rows;
    // Long chunks leave fewer carries, but there must be enough of them to fill the GPU.
    shares.chunk =
        is_sddmm ? kInFlight
                 : static_cast<int>(std::clamp<int64_t>(round_up(p.batch * p.entries.nnz >> 15, kInFlight), 16, 128));
    shares.count = ceil_div(p.entries.nnz, shares.chunk);
  }
  if (is_sddmm)
    return launch(by_rows ? sddmm_kernel<T, true> : sddmm_kernel<T, false>, shares.team.grid(p.batch * shares.count), p,
                  shares);

  const Grid grid = shares.team.grid(p.batch * shares.count * shares.slices);
  if (by_rows) return launch(spmm_kernel<T, true>, grid, p, shares, nullptr);
  const Buffer carries({p.batch, shares.count, 2, p.width}, compute_dtype(problem.dtype), device());
  launch(spmm_kernel<T, false>, grid, p, shares, elements<Compute<T>>(carries));
  launch(carry_kernel<T>, Grid::of_threads(carries.numel() / 2 / kPerLane<Compute<T>>), p, shares,
         elements<Compute<T>>(carries));
}

template <bool kByRows>
void multiply_sparse(const SparseProduct& problem) {
  with_float_type(problem.dtype, [&]<class T>() { multiply_csr<T>(problem, kByRows); });
}

}  // namespace

const ProductKernels ProductKernels::cuda{multiply_sparse<true>, multiply_sparse<false>, multiply_tiles,
                                          multiply_with_cusparse, multiply_tiny};

}  // namespace lacuna::detail
