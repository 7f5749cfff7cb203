#include "lacuna/tensor/cpu/map.h"

#include <algorithm>
#include <array>

#include "lacuna/tensor/cpu/elements.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail::cpu {
namespace {

constexpr int64_t kShortRow = 256;

/// One thread's position in a layout, and its buffers.
template <class T>
class Walker {
 public:
  Walker(const MapLayout& layout, BlockFunction<T> function) : layout_(layout), function_(function) {
    // Blocks run through several rows if those are short, or if that costs less than a remainder in each row.
    const auto is_cheap = [&](const MapLayout::Array& array) {
      return runs_on(array) || array.strides[0] == 0 || array.strides[1] == 0;
    };
    spans_rows_ = layout.rank > 1 &&
                  (width_ < kShortRow ||
                   (width_ % kBlockPadding != 0 && width_ < 4 * kBlock &&
                    std::all_of(layout.arrays.begin(), layout.arrays.begin() + layout.input_count + 1, is_cheap)));
  }

  void walk(int64_t begin, int64_t end) {
    seek(begin);
    for (int64_t count = 0; begin < end; begin += count) {
      const int64_t rows_left = spans_rows_ ? layout_.sizes[1] - index_[1] : 1;
      count = std::min({kBlock, end - begin, rows_left * width_ - index_[0]});
      if (count > kBlockPadding) count -= count % kBlockPadding;
      process(count);
      advance(count);
    }
  }

 private:
  // A block of 1,024 booleans takes less time than setting it up.
  static constexpr int64_t kBlock = sizeof(T) == 1 ? 8192 : 1024;

  void seek(int64_t position) {
    for (int dim = 0; position > 0; ++dim) {
      step(dim, position % layout_.sizes[dim]);
      position /= layout_.sizes[dim];
      if (dim + 1 == layout_.rank) break;
    }
  }

  void step(int dim, int64_t by) {
    index_[dim] += by;
    for (int i = 0; i <= layout_.input_count; ++i) offsets_[i] += by * layout_.arrays[i].strides[dim];
  }

  void advance(int64_t count) {
    if (const int64_t rows = spans_rows_ ? (index_[0] + count - 1) / width_ : 0; rows > 0)
      step(1, rows), count -= rows * width_;
    step(0, count);
    for (int dim = 0; dim + 1 < layout_.rank && index_[dim] == layout_.sizes[dim]; ++dim) {
      step(dim, -layout_.sizes[dim]);
      step(dim + 1, 1);
    }
  }

  bool runs_on(const MapLayout::Array& array) const { return array.strides[1] == width_ * array.strides[0]; }
  bool is_one_run(const MapLayout::Array& array, int64_t count) const {
    return index_[0] + count <= width_ || runs_on(array);
  }

  /// The array's own memory, if the block can use it as it is.
  T* direct(int i, int64_t count) const {
    const MapLayout::Array& array = layout_.arrays[i];
    const bool usable = array.data != nullptr && array.dtype == dtype_of<T>() && array.strides[0] == 1 &&
                        is_one_run(array, count) && count % kBlockPadding == 0;
    return usable ? static_cast<T*>(array.data) + offsets_[i] : nullptr;
  }

  /// Fills an input's buffer or empties the output's: the end of a row, whole rows, and the start of one.
  void transfer(int i, int64_t count) {
    const MapLayout::Array& array = layout_.arrays[i];
    const auto copy = [&](int64_t done, int64_t offset, int64_t rows, int64_t columns) {
      const Patch buffer{buffers_[i].data(), dtype_of<T>(), done, 1, width_};
      const Patch own{array.data, array.dtype, offset, array.strides[0], array.strides[1]};
      if (rows * columns > 0) copy_patch(i == 0 ? own : buffer, i == 0 ? buffer : own, rows, columns);
    };
    if (is_one_run(array, count)) return copy(0, offsets_[i], 1, count);
    const int64_t first = width_ - index_[0], rows = (count - first) / width_, done = first + rows * width_;
    const int64_t next_row = offsets_[i] - index_[0] * array.strides[0] + array.strides[1];
    copy(0, offsets_[i], 1, first);
    copy(first, next_row, rows, width_);
    copy(done, next_row + rows * array.strides[1], 1, count - done);
  }

  const T* load(int i, int64_t count) {
    if (const T* own = direct(i, count)) return own;
    const MapLayout::Array& array = layout_.arrays[i];
    T* buffer = buffers_[i].data();
    if (array.data == nullptr) {
      if (count > filled_[i]) convert_run(buffer, 1, &array.number, 0, filled_[i] = round_up(count, kBlockPadding));
      return buffer;
    }
    std::fill_n(buffer + round_up(count, kBlockPadding) - kBlockPadding, kBlockPadding, T{1});
    transfer(i, count);
    return buffer;
  }

  void process(int64_t count) {
    std::array<const T*, MapLayout::kMostInputs> inputs{};
    for (int i = 0; i < MapLayout::kMostInputs; ++i)
      inputs[i] = i < layout_.input_count ? load(i + 1, count) : inputs[0];
    if (T* own = direct(0, count)) return function_(own, inputs[0], inputs[1], inputs[2], count);
    function_(buffers_[0].data(), inputs[0], inputs[1], inputs[2], count);
    transfer(0, count);
  }

  const MapLayout& layout_;
  BlockFunction<T> function_;
  const int64_t width_ = layout_.sizes[0];
  bool spans_rows_;
  std::array<int64_t, kMaxRank> index_{};
  std::array<int64_t, 1 + MapLayout::kMostInputs> offsets_{};
  std::array<int64_t, 1 + MapLayout::kMostInputs> filled_{};  // How much of a number's buffer holds it.
  alignas(64) std::array<std::array<T, kBlock>, 1 + MapLayout::kMostInputs> buffers_;
};

/// Scalars are common on a tape, and need no walker. Returns false if an array has another type.
template <class T>
bool map_one_element(const MapLayout& layout, BlockFunction<T> function) {
  alignas(64) std::array<std::array<T, kBlockPadding>, 1 + MapLayout::kMostInputs> blocks;
  for (int i = 0; i <= layout.input_count; ++i) {
    const MapLayout::Array& array = layout.arrays[i];
    if (array.data != nullptr && array.dtype != dtype_of<T>()) return false;
    if (i > 0) blocks[i].fill(array.data == nullptr ? convert<T>(array.number) : *static_cast<const T*>(array.data));
  }
  const auto input = [&](int i) { return blocks[std::min(i, layout.input_count)].data(); };
  function(blocks[0].data(), input(1), input(2), input(3), 1);
  *static_cast<T*>(layout.arrays[0].data) = blocks[0][0];
  return true;
}

}  // namespace

template <class T>
void map(const MapLayout& layout, BlockFunction<T> function) {
  if (layout.numel == 1 && map_one_element(layout, function)) return;
  parallel_for(ceil_div(layout.numel, kBlockPadding), kBlockPadding, [&](int64_t begin, int64_t end) {
    Walker<T> walker(layout, function);
    walker.walk(begin * kBlockPadding, std::min(layout.numel, end * kBlockPadding));
  });
}

template void map(const MapLayout&, BlockFunction<float>);
template void map(const MapLayout&, BlockFunction<double>);
template void map(const MapLayout&, BlockFunction<int64_t>);
template void map(const MapLayout&, BlockFunction<bool>);

}  // namespace lacuna::detail::cpu
