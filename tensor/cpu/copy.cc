#include <algorithm>

#include "lacuna/tensor/cpu/map.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/tensor/cpu/copy.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/tensor/cpu/move.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using cpu::Patch;

template <class To, class From>
HWY_NOINLINE HWY_FLATTEN void move_rows(Patch to, Patch from, int64_t rows, int64_t columns) {
  To* target = static_cast<To*>(to.data) + to.offset;
  const From* source = static_cast<const From*>(from.data) + from.offset;
  for (int64_t row = 0; row < rows; ++row) {
    if (to.between_columns == 1) {
      move(target + row * to.between_rows, source + row * from.between_rows, from.between_columns, columns);
      continue;
    }
    for (int64_t i = 0; i < columns; ++i) {
      target[row * to.between_rows + i * to.between_columns] =
          cpu::convert_element<To>(source[row * from.between_rows + i * from.between_columns]);
    }
  }
}

void move_patch(Patch to, Patch from, int64_t rows, int64_t columns) {
  if (constexpr int64_t kFew = 8; columns < std::min(rows, kFew)) {
    for (Patch* patch : {&to, &from}) std::swap(patch->between_columns, patch->between_rows);
    std::swap(rows, columns);
  }
  // Elements that keep their dtype move as bits.
  if (to.dtype == from.dtype && element_size(to.dtype) == 2)
    return move_rows<std::uint16_t, std::uint16_t>(to, from, rows, columns);
  if (to.dtype == DType::boolean && from.dtype == DType::boolean) to.dtype = from.dtype = DType::u8;
  cpu::with_element_type(to.dtype, [&]<class To>() {
    cpu::with_element_type(from.dtype, [&]<class From>() { move_rows<To, From>(to, from, rows, columns); });
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

void cpu::copy_patch(const Patch& to, const Patch& from, int64_t rows, int64_t columns) {
  LACUNA_BEST(move_patch)(to, from, rows, columns);
}

void cpu::copy_elements(const MapLayout& layout) {
  constexpr int64_t kPatch = 4096, kSquareSide = 64;
  const MapLayout::Array &to = layout.arrays[0], &from = layout.arrays[1];
  Patch source{from.data, from.dtype, 0, from.strides[0], 0};
  double number = from.number, converted = 0;
  if (from.data == nullptr) {
    source = {&converted, to.dtype, 0, 0, 0};
    copy_patch(source, {&number, DType::f64, 0, 0, 0}, 1, 1);
  }

  // A transposing copy goes by squares, so that both sides move in whole lines of the cache.
  const int64_t* strides = from.strides.data();
  const auto dense = static_cast<int>(std::find(strides, strides + layout.rank, 1) - strides);
  const bool transposes = strides[0] > 1 && dense < layout.rank;
  const int down = transposes ? dense : 1;
  const int64_t width = std::min(layout.sizes[0], transposes ? kSquareSide : kPatch), height = kPatch / width;
  const int64_t rows = layout.rank > 1 ? layout.sizes[down] : 1;
  const int64_t patches =
      layout.numel / layout.sizes[0] / rows * ceil_div(layout.sizes[0], width) * ceil_div(rows, height);
  source.between_rows = strides[down];
  parallel_for(patches, layout.numel / patches, [&](int64_t begin, int64_t end) {
    for (int64_t patch = begin; patch < end; ++patch) {
      Patch own = source, target{to.data, to.dtype, 0, to.strides[0], to.strides[down]};
      int64_t rest = patch, rows_left = rows, columns_left = layout.sizes[0];
      for (int dim = 0; rest > 0; ++dim) {
        const int64_t step = dim == 0 ? width : dim == down ? height : 1, steps = ceil_div(layout.sizes[dim], step);
        const int64_t index = rest % steps * step;
        rest /= steps, own.offset += index * strides[dim], target.offset += index * to.strides[dim];
        if (dim == 0) columns_left -= index;
        if (dim == down) rows_left -= index;
      }
      copy_patch(target, own, std::min(height, rows_left), std::min(width, columns_left));
    }
  });
}

}  // namespace lacuna::detail
#endif
