#include "lacuna/sparse/pattern/cuda/segments.cuh"
#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/quadtree/tasks.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
struct Warp {
  template <class Body>
  __device__ static void for_each(int64_t count, const Body& body) {
    for (int64_t i = threadIdx.x % kWarp; i < count; i += kWarp) body(i);
    __syncwarp();
  }
  __device__ static T sum(T x) { return across_lanes(x, Plus()); }
  __device__ static T max(T x) { return across_lanes(x, Larger()); }
  __device__ static int64_t min(int64_t x) {
    return across_lanes(x, [](int64_t a, int64_t b) { return a < b ? a : b; });
  }
  __device__ static void add(T* place, T x) { atomicAdd(place, x); }

  __device__ bool has(int64_t index, int64_t size, const char* op) const {
    if (index < 0 || index >= size) report_bad_index(report, op, index, size);
    return index >= 0 && index < size;
  }

  __device__ static T dot(const T* a, const T* b, int64_t width) {
    constexpr int kPack = kPerLane<T>;
    const bool in_packs = (reinterpret_cast<std::uintptr_t>(a) | reinterpret_cast<std::uintptr_t>(b)) % 16 == 0;
    T total = 0;
    int d = 0;
#pragma unroll 4
    for (; in_packs && d + kPack <= width; d += kPack) {
      const Pack<T, kPack> x = load_raw<kPack>(a + d), y = load_raw<kPack>(b + d);
      for (int i = 0; i < kPack; ++i) total += x[i] * y[i];
    }
    for (; d < width; ++d) total += a[d] * b[d];
    return total;
  }

  __device__ static void add_scaled(T* out, T factor, const T* row, int64_t width) {
    for (int d = threadIdx.x % kWarp; d < width; d += kWarp) atomicAdd(out + d, factor * row[d]);
  }

  /// Each lane looks up one row and its weight, and then hands them round.
  template <class Weight, class Row>
  __device__ static void weighted_sum(T* out, int64_t width, int64_t count, const Weight& weight, const Row& row) {
    const int lane = threadIdx.x % kWarp;
    for (int64_t d = lane; d - lane < width; d += kWarp) {
      T total = 0;
      for (int64_t first = 0; first < count; first += kWarp) {
        const int64_t own = ::min(first + lane, count - 1);
        const T own_weight = weight(own);
        const auto own_row = reinterpret_cast<std::uintptr_t>(row(own));
#pragma unroll 8
        for (int i = 0; i < ::min(count - first, int64_t{kWarp}); ++i) {
          const T factor = __shfl_sync(kWholeWarp, own_weight, i);
          const auto* values = reinterpret_cast<const T*>(__shfl_sync(kWholeWarp, own_row, i));
          if (d < width) total += factor * values[d];
        }
      }
      if (d < width) out[d] = total;
    }
  }

  BadIndex* report;
};

/// Neighbouring warps take neighbouring queries of one head, which mostly read the same keys.
struct Queries {
  Queries(int64_t batch, int64_t query_count, int64_t head_count)
      : heads(head_count), count(query_count), tasks(batch * heads * count) {}

  template <class Body>
  __device__ void for_each(const Body& body) const {
    warps.for_tasks(tasks, [&](int64_t batch) {
      const int64_t query = take_digit(batch, count), head = take_digit(batch, heads);
      body(batch, query, head);
    });
  }

  Lanes warps{kWarp};
  int64_t heads, count, tasks;
};

template <class T>
__global__ void listed_kernel(const __grid_constant__ ListedProduct p, Queries queries, Warp<T> warp) {
  queries.for_each(
      [&](int64_t batch, int64_t query, int64_t head) { multiply_listed<T>(p, warp, batch, query, head); });
}

/// What QuadTreeTask::list writes. Null, unless the sums must be repeatable.
template <class T>
struct Lists {
  int64_t *key_rows, *bias_places;
  T* weights;
};

template <class T, bool kBackward>
__global__ void level_kernel(const __grid_constant__ QuadTreeProblem p, Queries queries, Lists<T> lists) {
  queries.for_each([&](int64_t batch, int64_t query, int64_t head) {
    const QuadTreeTask<T, Warp<T>> task(p, {}, batch, query, head);
    if (!kBackward) return task.forward();
    task.backward();
    lists.key_rows == nullptr ? task.scatter() : task.list(lists.key_rows, lists.bias_places, lists.weights);
  });
}

/// Targets are [lists, candidates, heads], weights [lists, family, candidates, heads], and the vectors
/// [lists, family, heads, width].
struct ScatterLayout {
  int64_t family = 1, candidates = 1, heads = 1;
};

template <class T>
struct Sums {
  ScatterLayout layout;
  const int64_t *offsets, *places;
  int64_t rows, width;
  T* table;
  const T *weights, *vectors;
  T scale;
};

constexpr int kTermsAtOnce = 4;
using Team = Slots<kTermsAtOnce, true>;

/// A team takes one row, with a pack in each lane. Each of its slots looks up one term for them all.
template <class T, int kCount>
__global__ void __launch_bounds__(Lanes::kBlock) sums_kernel(const __grid_constant__ Sums<T> p, Team team) {
  using Values = Pack<T, kCount>;
  const auto [family, candidates, heads] = p.layout;
  team.for_tasks(round_up(p.rows, kWarp), [&](int64_t row) {
    const int64_t begin = row < p.rows ? p.offsets[row] : 0, end = row < p.rows ? p.offsets[row + 1] : 0;
    for (int64_t left = 0; left < p.width; left += team.size * kCount) {
      const int64_t column = left + team.lane() * kCount;
      Values total{};
      for (int64_t next = begin; __any_sync(kWholeWarp, next < end); next += kTermsAtOnce) {
        const bool has_term = next + team.slot() < end;
        int64_t list = has_term ? p.places[next + team.slot()] : 0;
        const int64_t within = take_digit(list, candidates * heads);
        int64_t candidate = within;
        const int64_t own_first = (list * family * heads + take_digit(candidate, heads)) * p.width;
        const T* weights = p.weights + list * family * candidates * heads + within;
        int64_t firsts[kTermsAtOnce];
#pragma unroll
        for (int i = 0; i < kTermsAtOnce; ++i) firsts[i] = team.from_slot(own_first, i) + column;
#pragma unroll 1
        for (int member = 0; member < family; ++member) {
          const T own_weight = has_term ? weights[member * candidates * heads] : 0;
          Values vectors[kTermsAtOnce] = {};
#pragma unroll
          for (int i = 0; i < kTermsAtOnce; ++i) {
            if (next + i >= end || column >= p.width) continue;
            vectors[i] = kCount == 1 && p.vectors == nullptr
                             ? Values{1}
                             : load_raw<kCount>(p.vectors + firsts[i] + member * heads * p.width);
          }
#pragma unroll
          for (int i = 0; i < kTermsAtOnce; ++i) {
            const T weight = team.from_slot(own_weight, i);
            for (int j = 0; j < kCount; ++j) total[j] += weight * vectors[i][j];
          }
        }
      }
      for (T& value : total.values) value *= p.scale;
      if (end > begin && column < p.width) store_pack(p.table + row * p.width + column, total);
    }
  });
}

Buffer scratch(int64_t count, DType dtype) { return {{count}, dtype, device()}; }

/// Adds weighted vectors into the rows of a table without atomics, so that the order of each sum is fixed.
class OrderedScatter {
 public:
  /// `targets` holds a row for each candidate, or `rows` to skip it.
  OrderedScatter(const RawArray& targets, int64_t rows, const ScatterLayout& layout)
      : layout_(layout), places_(scratch(targets.numel(), DType::i64)), offsets_(scratch(rows + 1, DType::i64)) {
    group_by_key(elements<int64_t>(places_), elements<int64_t>(offsets_), targets, rows);
  }

  /// Writes the rows that are targets. Null vectors count as ones.
  void run(DType dtype, void* table, const void* weights, const void* vectors, int64_t width, double scale = 1) const {
    with_real_type(dtype, [&]<class T>() {
      const Sums<T> sums{layout_,
                         elements<int64_t>(offsets_),
                         elements<int64_t>(places_),
                         offsets_.numel() - 1,
                         width,
                         static_cast<T*>(table),
                         static_cast<const T*>(weights),
                         static_cast<const T*>(vectors),
                         static_cast<T>(scale)};
      const bool in_packs = width % kPerLane<T> == 0 && vectors != nullptr && is_aligned(table) && is_aligned(vectors);
      const Team team{Lanes(std::max<int64_t>(width / (in_packs ? kPerLane<T> : 1), kTermsAtOnce))};
      launch(in_packs ? sums_kernel<T, kPerLane<T>> : sums_kernel<T, 1>, team.grid(sums.rows), sums, team);
    });
  }

 private:
  ScatterLayout layout_;
  Buffer places_, offsets_;
};

/// A bad index gets the row after the last.
__global__ void key_rows_kernel(const __grid_constant__ ListedProduct p, int64_t* rows, int64_t count,
                                Warp<float> warp) {
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    int64_t batch = at;
    const int64_t head = take_digit(batch, p.heads);
    take_digit(batch, count / p.heads / p.batch);
    rows[at] = warp.has(p.index[at], p.keys, p.op) ? (batch * p.keys + p.index[at]) * p.heads + head
                                                   : p.batch * p.keys * p.heads;
  }
}

void scatter_in_order(const ListedProduct& p) {
  const int64_t family = p.siblings_share_index ? p.siblings : 1;
  const Buffer rows = scratch(p.batch * p.query_count / family * p.candidates * p.heads, DType::i64);
  launch(key_rows_kernel, Grid::of_threads(rows.numel()), p, elements<int64_t>(rows), rows.numel(),
         Warp<float>{bad_index_report()});
  OrderedScatter(rows, p.batch * p.keys * p.heads, {family, p.candidates, p.heads})
      .run(p.dtype, p.table, p.weights, p.queries, p.width);
}

void multiply_lists(const ListedProduct& p) {
  if (p.result == ListedProduct::Result::table && is_deterministic()) return scatter_in_order(p);
  if (multiply_listed_in_packs(p)) return;
  const Queries queries(p.batch, p.query_count, p.heads);
  with_real_type(p.dtype, [&]<class T>() {
    launch(listed_kernel<T>, queries.warps.grid(queries.tasks), p, queries, Warp<T>{bad_index_report()});
  });
}

template <bool kBackward>
void run_level(const QuadTreeProblem& p) {
  const Queries queries(p.batch, p.query_grid.rows * p.query_grid.columns, p.heads);
  const int64_t listed = kBackward && is_deterministic() ? queries.tasks * p.candidates : 0;
  const Buffer key_rows = scratch(listed, DType::i64), weights = scratch(listed, p.dtype),
               bias_places = scratch(p.bias_grad == nullptr ? 0 : listed, DType::i64);
  with_real_type(p.dtype, [&]<class T>() {
    launch(level_kernel<T, kBackward>, queries.warps.grid(queries.tasks), p, queries,
           Lists<T>{elements<int64_t>(key_rows), elements<int64_t>(bias_places), elements<T>(weights)});
  });
  if (listed == 0) return;
  const ScatterLayout layout{.candidates = p.candidates};
  const OrderedScatter by_key(key_rows, p.batch * p.key_grid.rows * p.key_grid.columns * p.heads, layout);
  by_key.run(p.dtype, p.k_grad, p.score_grads, p.q, p.width, p.scale);
  by_key.run(p.dtype, p.v_grad, weights.data_ptr(), p.message_grad, p.value_width);
  if (p.bias_grad == nullptr) return;
  OrderedScatter(bias_places, p.batch * p.heads * p.bias_grid.rows * p.bias_grid.columns, layout)
      .run(p.dtype, p.bias_grad, p.score_grads, nullptr, 1);
}

}  // namespace

const QuadTreeKernels QuadTreeKernels::cuda{multiply_lists, run_level<false>, run_level<true>};

}  // namespace lacuna::detail
