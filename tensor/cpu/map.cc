#include "lacuna/tensor/cpu/map.h"

#include <algorithm>
#include <array>

#include "lacuna/tensor/cpu/copy.h"
#include "lacuna/tensor/cpu/elements.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail::cpu {
namespace {

constexpr int64_t kShortRow = 256;

/// One thread's position in a layout, and its buffers.
template <class T>
class Walker {
 public:
  Walker(const MapLayout& layout, BlockFunction<T> function) : layout_(layout), function_(function) {}

  void walk(int64_t begin, int64_t end) {
    seek(begin);
    const int64_t width = layout_.sizes[0];
    for (; begin < end; begin += rows_ * length_) {
      length_ = std::min({kBlock, end - begin, width - index_[0]});
      // Short rows go several to a block.
      const bool stacks = length_ == width && width < kShortRow && layout_.rank > 1;
      rows_ = stacks ? std::min(std::min(kBlock, end - begin) / width, layout_.sizes[1] - index_[1]) : 1;
      if (!stacks && length_ > kBlockPadding) length_ -= length_ % kBlockPadding;
      process(rows_ * length_);
      if (stacks) step(1, rows_ - 1);
      advance(length_);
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
    step(0, count);
    for (int dim = 0; dim + 1 < layout_.rank && index_[dim] == layout_.sizes[dim]; ++dim) {
      step(dim, -layout_.sizes[dim]);
      step(dim + 1, 1);
    }
  }

  /// The array's own memory, if the block can use it as it is.
  T* direct(int i, int64_t count) const {
    const MapLayout::Array& array = layout_.arrays[i];
    const bool usable = array.data != nullptr && array.dtype == dtype_of<T>() && array.strides[0] == 1 &&
                        (rows_ == 1 || array.strides[1] == length_) && count % kBlockPadding == 0;
    return usable ? static_cast<T*>(array.data) + offsets_[i] : nullptr;
  }

  Patch in_buffer(int i) { return {buffers_[i].data(), dtype_of<T>(), 0, 1, length_}; }
  Patch in_array(int i) const {
    const MapLayout::Array& array = layout_.arrays[i];
    return {array.data, array.dtype, offsets_[i], array.strides[0], array.strides[1]};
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
    copy_patch(in_buffer(i), in_array(i), rows_, length_);
    return buffer;
  }

  void process(int64_t count) {
    std::array<const T*, MapLayout::kMostInputs> inputs{};
    for (int i = 0; i < MapLayout::kMostInputs; ++i)
      inputs[i] = i < layout_.input_count ? load(i + 1, count) : inputs[0];
    if (T* own = direct(0, count)) return function_(own, inputs[0], inputs[1], inputs[2], count);
    function_(buffers_[0].data(), inputs[0], inputs[1], inputs[2], count);
    copy_patch(in_array(0), in_buffer(0), rows_, length_);
  }

  const MapLayout& layout_;
  BlockFunction<T> function_;
  int64_t rows_ = 0, length_ = 0;  // Of the block in hand.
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
