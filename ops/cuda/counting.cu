#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

#include "lacuna/ops/cuda/sort.cuh"
#include "lacuna/ops/detail/count_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

struct Lines {
  int64_t outer, length, inner;
  bool backwards;
  int64_t piece = length, pieces = 1;
};

/// A team, which is a warp or one thread, scans one piece of a line. It starts from the piece before in `ends`
/// [outer, pieces, inner], if there are any. Without `out`, it only leaves its own total there.
template <class T, int kTeam, class Sum = RunningSum<T>>
__global__ void scan_kernel(T* out, const T* x, Sum* ends, Lines lines) {
  constexpr int kTogether = 8;  // Loads in flight.
  const int lane = threadIdx.x % kTeam;
  for (int64_t task = thread_index() / kTeam; task < lines.outer * lines.pieces * lines.inner;
       task += thread_count() / kTeam) {
    int64_t outer = task;
    const int64_t column = take_digit(outer, lines.inner), piece = take_digit(outer, lines.pieces);
    const int64_t start = (outer * lines.length + (lines.backwards ? lines.length - 1 : 0)) * lines.inner + column;
    const int64_t step = lines.backwards ? -lines.inner : lines.inner,
                  end = min(lines.length, (piece + 1) * lines.piece);
    Sum before = out != nullptr && piece > 0 ? ends[task - lines.inner] : 0;
    for (int64_t first = piece * lines.piece; first < end; first += kTogether * kTeam) {
      T loaded[kTogether] = {};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (const int64_t at = first + i * kTeam + lane; at < end) loaded[i] = x[start + at * step];
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        auto sum = convert_element<Compute<T>>(loaded[i]);
#pragma unroll
        for (int distance = 1; distance < kTeam; distance *= 2) {
          const auto other = __shfl_up_sync(kWholeWarp, sum, distance);
          if (lane >= distance) sum += other;
        }
        if (const int64_t at = first + i * kTeam + lane; at < end && out != nullptr)
          out[start + at * step] = convert_element<T>(before + sum);
        before += kTeam == 1 ? sum : __shfl_sync(kWholeWarp, sum, kTeam - 1);
      }
    }
    if (out == nullptr && lane == 0) ends[task] = before;
  }
}

/// Few lines are cut into pieces, whose totals are scanned first. Unlike CUB's, that order never changes, so neither
/// does the rounding.
template <class T>
void scan_lines(T* out, const T* x, Lines lines) {
  constexpr int64_t kEnoughThreads = 1 << 18, kLeastSteps = 32, kLeastPieces = 4;
  const int team = lines.inner == 1 && lines.length > kWarp / 2 ? kWarp : 1;
  const int64_t threads = lines.outer * lines.inner * team;
  Buffer ends;
  const auto run = [&](T* to) {
    launch(team == 1 ? scan_kernel<T, 1> : scan_kernel<T, kWarp>, Grid::of_threads(threads * lines.pieces), to, x,
           elements<RunningSum<T>>(ends), lines);
  };
  if (const int64_t wanted = std::min(kEnoughThreads / threads, lines.length / (kLeastSteps * team));
      wanted >= kLeastPieces) {
    lines.piece = round_up(ceil_div(lines.length, wanted), 8 * team),
    lines.pieces = ceil_div(lines.length, lines.piece);
    ends = Buffer({lines.outer, lines.pieces, lines.inner}, dtype_of<RunningSum<T>>(), device());
    run(nullptr);
    auto* totals = elements<RunningSum<T>>(ends);
    scan_lines(totals, totals, {lines.outer, lines.pieces, lines.inner, false});
  }
  run(out);
}

void scan_middle(const RawArray& out, const RawArray& x, bool backwards) {
  if (x.dtype() == DType::i64 && x.size(1) == x.numel() && x.numel() <= INT32_MAX && !backwards) {
    return with_workspace([&](void* workspace, std::size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(workspace, bytes, elements<int64_t>(x), elements<int64_t>(out),
                                           static_cast<int>(x.numel()), stream());
    });
  }
  const auto run = [&]<class T>() {
    scan_lines(elements<T>(out), elements<T>(x), {x.size(0), x.size(1), x.size(2), backwards});
  };
  is_floating_point(x.dtype()) ? with_float_type(x.dtype(), run) : run.operator()<int64_t>();
}

__global__ void coordinates_kernel(int64_t* out, const int64_t* positions, int64_t count, int rank,
                                   const __grid_constant__ Pack<int64_t, kMaxRank> sizes) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    int64_t rest = positions[i];
    for (int dim = rank - 1; dim >= 0; --dim) out[i * rank + dim] = dim == 0 ? rest : take_digit(rest, sizes[dim]);
  }
}

void list_marked(const RawArray& out, const RawArray& mask) {
  if (CUB_VERSION < 200700 && mask.numel() > INT32_MAX) check(cudaErrorNotSupported);  // It counted in 32 bits.
  const int64_t count = out.size(0);
  const auto rank = static_cast<int>(out.size(1));
  const Buffer scratch({1 + (rank > 1 ? count : 0)}, DType::i64, device());
  int64_t* positions = rank > 1 ? elements<int64_t>(scratch) + 1 : elements<int64_t>(out);
  with_workspace([&](void* workspace, std::size_t& bytes) {
    return cub::DeviceSelect::Flagged(workspace, bytes, thrust::counting_iterator<int64_t>(0), elements<bool>(mask),
                                      positions, elements<int64_t>(scratch), mask.numel(), stream());
  });
  if (rank == 1) return;
  Pack<int64_t, kMaxRank> sizes{};
  for (int dim = 0; dim < rank; ++dim) sizes.values[dim] = mask.size(dim);
  launch(coordinates_kernel, Grid::of_threads(count), elements<int64_t>(out), positions, count, rank, sizes);
}

/// Each block first counts the `near` lowest numbers by itself, so that few atomics meet in global memory.
__global__ void tally_kernel(unsigned long long* counts, int64_t size, int near, const int64_t* index, int64_t count,
                             const char* op, BadIndex* report) {
  extern __shared__ unsigned own[];
  for (int i = threadIdx.x; i < near; i += blockDim.x) own[i] = 0;
  __syncthreads();
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    const int64_t number = index[at];
    if (number < 0 || number >= size) {
      report_bad_index(report, op, number, size);
    } else if (number < near) {
      atomicAdd(own + number, 1U);
    } else {
      atomicAdd(counts + number, 1ULL);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < near; i += blockDim.x) {
    if (own[i] > 0) atomicAdd(counts + i, own[i]);
  }
}

void tally_numbers(const RawArray& counts, const RawArray& index) {
  constexpr int kMostNear = 8192, kBlock = 1024;
  const auto near = static_cast<int>(std::min<int64_t>(counts.numel(), kMostNear));
  const int64_t blocks = std::min<int64_t>(ceil_div(index.numel(), 4 * kBlock), 2 * multiprocessor_count());
  launch(tally_kernel, Grid(blocks, kBlock, near * sizeof(unsigned)), elements<unsigned long long>(counts),
         counts.numel(), near, elements<int64_t>(index), index.numel(), "bincount", bad_index_report());
}

__global__ void shares_kernel(int64_t* out, const double* sums, const double* shares, int64_t total, int64_t count,
                              int64_t length) {
  for (int64_t i = thread_index(); i < total; i += thread_count()) {
    const double *row = sums + i / count * length, *last = row + length - 1;
    out[i] = thrust::upper_bound(thrust::seq, row, last, shares[i] * *last) - row;
  }
}

void search_rows(const RawArray& out, const RawArray& sums, const RawArray& shares) {
  launch(shares_kernel, Grid::of_threads(out.numel()), elements<int64_t>(out), elements<double>(sums),
         elements<double>(shares), out.numel(), out.size(-1), sums.size(-1));
}

}  // namespace

const CountKernels CountKernels::cuda{scan_middle, list_marked, tally_numbers, search_rows};

}  // namespace lacuna::detail
