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

/// A thread takes one pack of one row.
template <class T, int kCount>
__global__ void sums_kernel(const __grid_constant__ Sums<T> p) {
  const auto [family, candidates, heads] = p.layout;
  for (int64_t at = thread_index() * kCount; at < p.rows * p.width; at += thread_count() * kCount) {
    int64_t row = at;
    const int64_t column = take_digit(row, p.width), end = p.spans[2 * row + 1];
    if (end == 0) continue;
    Pack<T, kCount> total{};
    for (int64_t next = p.spans[2 * row]; next < end; ++next) {
      int64_t list = p.places[next];
      const int64_t within = take_digit(list, candidates * heads);
      int64_t candidate = within;
      const int64_t head = take_digit(candidate, heads);
      const T* weights = p.weights + list * family * candidates * heads + within;
      const int64_t first = (list * family * heads + head) * p.width + column;
#pragma unroll 4
      for (int member = 0; member < family; ++member) {
        const T weight = weights[member * candidates * heads];
        const auto vector =
            p.vectors == nullptr ? Pack<T, kCount>{1} : load_raw<kCount>(p.vectors + first + member * heads * p.width);
        for (int j = 0; j < kCount; ++j) total[j] += weight * vector[j];
      }
    }
    for (T& value : total.values) value *= p.scale;
    store_pack(p.table + at, total);
  }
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
    launch(in_packs ? sums_kernel<T, kPerLane<T>> : sums_kernel<T, 1>,
           Grid::of_threads(sums.rows * width / (in_packs ? kPerLane<T> : 1)), sums);
  });
}

}  // namespace lacuna::detail::cuda
