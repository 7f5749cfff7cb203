#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include <vector>

#include "lacuna/ops/cuda/sort.cuh"
#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/scaled_index_kernels.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A job, and where its share begins among the elements, the table rows and the indices of all the jobs.
struct Placed : SliceJob {
  int64_t first_element, first_row, first_index;
};

/// For a single job, a launch is quicker than an upload. A graph makes its upload only once.
__global__ void place_kernel(Placed* to, Placed job) { *to = job; }

bool is_in_a_graph() {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

struct JobList {
  /// The last job that begins at or before a position.
  __device__ const Placed& find(int64_t Placed::* begin, int64_t position) const {
    const auto is_before = [begin](int64_t at, const Placed& job) { return at < job.*begin; };
    return thrust::upper_bound(thrust::seq, jobs + 1, jobs + count, position, is_before)[-1];
  }

  const Placed* jobs;
  int count;
  int64_t elements, rows, indices;
  SliceScaling scaling;
  BadIndex* report;
};

__device__ int64_t checked_row(const SliceJob& job, int64_t i, const SliceScaling& scaling, BadIndex* report) {
  const int64_t row = job.index[i];
  if (row >= 0 && row < job.rows) return row;
  report_bad_index(report, scaling.op, row, job.rows);
  return -1;
}

template <class T, int kCount, class Real = Compute<T>>
__device__ Pack<Real, kCount> factors_at(const SliceScaling& scaling, int64_t column) {
  Pack<Real, kCount> factors;
  if (scaling.values != nullptr) {
    const int64_t at = take_digit(column, scaling.period);
    factors = scaling.is_narrow ? load_pack<kCount>(static_cast<const T*>(scaling.values) + at)
                                : load_pack<kCount>(static_cast<const Real*>(scaling.values) + at);
  }
  for (Real& factor : factors.values)
    factor = static_cast<Real>(scaling.alpha) * (scaling.values == nullptr ? 1 : factor);
  return factors;
}

/// Calls body(job, row, column) for each of this thread's packs.
template <int kCount, class Body>
__device__ void for_packs(const JobList& list, const Body& body) {
  for (int64_t at = thread_index() * kCount; at < list.elements; at += thread_count() * kCount) {
    const Placed& job = list.find(&Placed::first_element, at);
    int64_t row = at - job.first_element;
    const int64_t column = take_digit(row, job.width);
    body(job, row, column);
  }
}

template <class T, int kCount, class Real = Compute<T>>
__global__ void take_kernel(JobList list) {
  for_packs<kCount>(list, [&](const Placed& job, int64_t i, int64_t column) {
    const int64_t row = checked_row(job, i, list.scaling, list.report);
    auto values =
        row < 0 ? Pack<Real, kCount>{} : load_pack<kCount>(static_cast<const T*>(job.table) + row * job.width + column);
    const auto factors = factors_at<T, kCount>(list.scaling, column);
    for (int j = 0; j < kCount; ++j) values[j] *= factors[j];
    store_pack(static_cast<T*>(job.picked) + i * job.width + column, values);
  });
}

/// Puts each row's slices on a list, so that one thread can add them all and round once. `links` holds each row's first
/// slice and then each slice's next, counted from 1. A grid of one block can clear them itself.
__global__ void link_kernel(JobList list, unsigned long long* links, bool clears) {
  if (clears) {
    for (int64_t row = threadIdx.x; row < list.rows; row += blockDim.x) links[row] = 0;
    __syncthreads();
  }
  for (int64_t at = thread_index(); at < list.indices; at += thread_count()) {
    const Placed& job = list.find(&Placed::first_index, at);
    const int64_t i = at - job.first_index, row = checked_row(job, i, list.scaling, list.report);
    if (row >= 0) links[list.rows + at] = atomicExch(links + job.first_row + row, i + 1);
  }
}

// These two make the same lists in a fixed order, by way of a sort.

__global__ void rows_kernel(JobList list, int64_t* rows) {
  for (int64_t at = thread_index(); at < list.indices; at += thread_count()) {
    const Placed& job = list.find(&Placed::first_index, at);
    const int64_t row = checked_row(job, at - job.first_index, list.scaling, list.report);
    rows[at] = row < 0 ? list.rows : job.first_row + row;
  }
}

__global__ void link_sorted_kernel(JobList list, const int64_t* rows, const int64_t* places, int64_t* links) {
  for (int64_t at = thread_index(); at < list.indices && rows[at] < list.rows; at += thread_count()) {
    const int64_t from = at > 0 && rows[at - 1] == rows[at] ? list.rows + places[at - 1] : rows[at];
    links[from] = places[at] - list.find(&Placed::first_index, places[at]).first_index + 1;
  }
}

/// A row's slices are added up in the type Sum.
template <class T, int kCount, class Sum, class Real = Compute<T>>
__global__ void add_kernel(JobList list, const int64_t* links) {
  for_packs<kCount>(list, [&](const Placed& job, int64_t row, int64_t column) {
    if (job.base == job.table && links[job.first_row + row] == 0) return;
    const int64_t at = row * job.width + column;
    // It is loaded first and unpacked last, so that it overlaps the links' and the slices' loads.
    const auto base = job.base == nullptr ? Pack<T, kCount>{} : load_raw<kCount>(static_cast<const T*>(job.base) + at);
    int64_t link = links[job.first_row + row];
    Pack<Sum, kCount> added{};
    const bool is_picked = link != 0;
    for (; link != 0; link = links[list.rows + job.first_index + link - 1]) {
      const auto values = load_pack<kCount>(static_cast<const T*>(job.picked) + (link - 1) * job.width + column);
      for (int j = 0; j < kCount; ++j) added[j] += values[j];
    }
    auto total = base.template as<Real>();
    if (is_picked) {
      const auto factors = factors_at<T, kCount>(list.scaling, column);
      for (int j = 0; j < kCount; ++j) total[j] += factors[j] * static_cast<Real>(added[j]);
    }
    store_pack(static_cast<T*>(job.table) + at, total);
  });
}

constexpr int64_t kPeriodsPerPart = 16;

/// A thread takes one pack of the scaling through the periods of one part.
template <class T, int kCount, class Real = Compute<T>>
__global__ void correlate_kernel(SliceJob job, SliceScaling scaling, const T* source, Real* parts, int64_t tasks,
                                 BadIndex* report) {
  constexpr int kTogether = 2;  // Periods whose loads are in flight. More would take too many registers.
  const int64_t period = scaling.period, per_row = job.width / period;
  for (int64_t task = thread_index(); task < tasks; task += thread_count()) {
    int64_t part = task;
    const int64_t column = take_digit(part, period / kCount) * kCount;
    const auto factors = factors_at<T, kCount>(scaling, column);
    Pack<Real, kCount> sums{};
    const int64_t end = min(job.count * per_row, (part + 1) * kPeriodsPerPart);
    for (int64_t first = part * kPeriodsPerPart; first < end; first += kTogether) {
      Pack<T, kCount> picked[kTogether] = {}, others[kTogether];
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        int64_t i = min(first + k, end - 1);
        others[k] = load_raw<kCount>(source + i * period + column);
        const int64_t within = take_digit(i, per_row), row = checked_row(job, i, scaling, report);
        if (row >= 0)
          picked[k] = load_raw<kCount>(static_cast<const T*>(job.table) + row * job.width + within * period + column);
      }
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        if (first + k >= end) continue;
        auto values = picked[k].template as<Real>();
        for (int j = 0; j < kCount; ++j) {
          sums[j] += static_cast<Real>(scaling.alpha) * values[j] * convert_element<Real>(others[k][j]);
          values[j] *= factors[j];
        }
        store_pack(static_cast<T*>(job.picked) + (first + k) * period + column, values);
      }
    }
    store_pack(parts + part * period + column, sums);
  }
}

/// Calls `body.operator()<T, kCount>()`, with packs if every job allows them.
template <class Body>
void with_slice_packs(std::span<const SliceJob> jobs, const SliceScaling& scaling, const void* further,
                      const Body& body) {
  int64_t widths = scaling.values == nullptr ? 0 : scaling.period;
  for (const SliceJob& job : jobs)
    widths |= is_aligned(job.table) && is_aligned(job.picked) && is_aligned(job.base) ? job.width : 1;
  with_packs(scaling.dtype, widths, {scaling.values, further}, body);
}

/// `memory` keeps the list on the device.
JobList upload_jobs(std::span<const SliceJob> jobs, const SliceScaling& scaling, int64_t SliceJob::* written,
                    Buffer& memory) {
  JobList list{nullptr, static_cast<int>(jobs.size()), 0, 0, 0, scaling, bad_index_report()};
  std::vector<Placed> placed;
  for (const SliceJob& job : jobs) {
    placed.push_back({job, list.elements, list.rows, list.indices});
    list.elements += job.*written * job.width, list.rows += job.rows, list.indices += job.count;
  }
  const bool is_launched = list.count == 1 && !is_in_a_graph();
  memory = is_launched ? Buffer({sizeof(Placed)}, DType::u8, device())
                       : Buffer::from_host(placed.data(), placed.size() * sizeof(Placed), device());
  list.jobs = elements<Placed>(memory);
  if (is_launched) launch(place_kernel, Grid(1, 1), elements<Placed>(memory), placed[0]);
  return list;
}

void take_slices(std::span<const SliceJob> jobs, const SliceScaling& scaling) {
  Buffer memory;
  const JobList list = upload_jobs(jobs, scaling, &SliceJob::count, memory);
  with_slice_packs(jobs, scaling, nullptr, [&]<class T, int kCount>() {
    launch(take_kernel<T, kCount>, Grid::of_threads(list.elements / kCount), list);
  });
}

void add_slices(std::span<const SliceJob> jobs, const SliceScaling& scaling) {
  Buffer memory;
  const JobList list = upload_jobs(jobs, scaling, &SliceJob::rows, memory);
  const Grid by_index = Grid::of_threads(list.indices);
  const bool sorts = is_deterministic() && list.indices > 0,
             clears = !sorts && by_index.blocks == 1 && list.rows <= 16 * kThreads;
  const Shape shape(list.rows + list.indices);
  const Buffer links = clears ? Buffer(shape, DType::i64, device()) : Buffer::zeros(shape, DType::i64, device());
  if (sorts) {
    const Buffer rows({list.indices}, DType::i64, device()), places({list.indices}, DType::i64, device());
    launch(rows_kernel, by_index, list, elements<int64_t>(rows));
    const Buffer sorted = sort_keys(elements<int64_t>(places), rows, list.rows);
    launch(link_sorted_kernel, by_index, list, elements<int64_t>(sorted), elements<int64_t>(places),
           elements<int64_t>(links));
  } else {
    launch(link_kernel, by_index, list, elements<unsigned long long>(links), clears);
  }
  const bool may_pile_up = std::ranges::any_of(jobs, [](const SliceJob& job) { return job.count > kMostTerms; });
  with_slice_packs(jobs, scaling, nullptr, [&]<class T, int kCount>() {
    launch(may_pile_up ? add_kernel<T, kCount, double> : add_kernel<T, kCount, Compute<T>>,
           Grid::of_threads(list.elements / kCount), list, elements<int64_t>(links));
  });
}

Buffer correlate_slices(const SliceJob& job, const SliceScaling& scaling, const void* source) {
  const Buffer parts({ceil_div(job.count * job.width / scaling.period, kPeriodsPerPart), scaling.period},
                     compute_dtype(scaling.dtype), device());
  with_slice_packs({&job, 1}, scaling, source, [&]<class T, int kCount>() {
    const int64_t tasks = parts.numel() / kCount;
    launch(correlate_kernel<T, kCount>, Grid::of_threads(tasks), job, scaling, static_cast<const T*>(source),
           elements<Compute<T>>(parts), tasks, bad_index_report());
  });
  return parts;
}

}  // namespace

const SliceKernels SliceKernels::cuda{take_slices, add_slices, correlate_slices};

}  // namespace lacuna::detail
