#include "lacuna/sparse/quadtree/cuda/ordered_scatter.h"

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"

namespace lacuna::detail::cuda {
namespace {

__global__ void spans_kernel(int64_t* spans, int64_t rows, const int64_t* targets, int64_t count) {
  for (int64_t at = thread_index(); at < count && targets[at] < rows; at += thread_count()) {
    if (at == 0 || targets[at - 1] != targets[at]) spans[2 * targets[at]] = at;
    if (at + 1 == count || targets[at + 1] != targets[at]) spans[2 * targets[at] + 1] = at + 1;
  }
}

template <class T>
struct Sums {
  OrderedScatter::Layout layout;
  const int64_t *spans, *places;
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
    const int64_t begin = row < p.rows ? p.spans[2 * row] : 0, end = row < p.rows ? p.spans[2 * row + 1] : 0;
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
      if (end > 0 && column < p.width) store_pack(p.table + row * p.width + column, total);
    }
  });
}

}  // namespace

OrderedScatter::OrderedScatter(const RawArray& targets, int64_t rows, const Layout& layout)
    : layout_(layout),
      places_({targets.numel()}, DType::i64, device()),
      spans_(Buffer::zeros({rows, 2}, DType::i64, device())) {
  const Buffer sorted = sort_keys(elements<int64_t>(places_), targets, rows);
  launch(spans_kernel, Grid::of_threads(targets.numel()), elements<int64_t>(spans_), rows, elements<int64_t>(sorted),
         targets.numel());
}

void OrderedScatter::run(DType dtype, void* table, const void* weights, const void* vectors, int64_t width,
                         double scale) const {
  with_real_type(dtype, [&]<class T>() {
    const Sums<T> sums{layout_,
                       elements<int64_t>(spans_),
                       elements<int64_t>(places_),
                       spans_.size(0),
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

}  // namespace lacuna::detail::cuda
