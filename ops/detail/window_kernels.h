#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw_array.h"

// Kernels that slide a window over images, for convolutions and for max_pool2d. All arrays are contiguous.

namespace lacuna::detail {

/// How a window of `size` taps slides along one axis. The padded length fits an int.
struct Slide {
  int in, out, size, stride, padding, dilation;

  /// What a tap of an output reads; -1 for padding.
  LACUNA_HOST_DEVICE int input_at(int output, int tap) const {
    const int input = output * stride - padding + tap * dilation;
    return input >= 0 && input < in ? input : -1;
  }
  /// The output that reads an input with this tap; -1 for none.
  LACUNA_HOST_DEVICE int output_at(int input, int tap) const {
    const int start = input + padding - tap * dilation, output = stride <= 2 ? start >> (stride - 1) : start / stride;
    return start >= 0 && output * stride == start && output < out ? output : -1;
  }

  /// How many outputs have that tap before an input.
  LACUNA_HOST_DEVICE int outputs_before(int input, int tap) const {
    const int start = input + padding - tap * dilation;
    return start <= 0 ? 0 : std::min(out, (start - 1) / stride + 1);
  }
  /// The windows that span an input are those from the first to before the second.
  LACUNA_HOST_DEVICE int first_window(int input) const { return outputs_before(input, size - 1); }
  LACUNA_HOST_DEVICE int end_window(int input) const { return outputs_before(input + 1, 0); }
};

/// The images are [outer, y.in, x.in, inner], and the results [outer, y.out, x.out, inner]. A row counts through both
/// of the first two dimensions.
struct Windows {
  int64_t outer, inner;
  Slide y, x;
  DType dtype;  ///< A kernel_dtype.
};

/// Some rows of the results, each with its window: [rows, x.out, y.size, x.size, inner].
struct Patches {
  void* data;
  int64_t first_row, rows;
};

/// A convolution whose groups are too narrow for matrix products. `inner` counts the groups, and each pixel has `ins`
/// of those stretches in what is read, and `outs` in what is written.
struct NarrowGroups {
  Windows windows;
  int64_t ins, outs;
};

struct WindowKernels {
  void (*unfold)(const Windows& windows, const void* images, const Patches& patches);
  /// Its adjoint, for those rows of the images. The patches hold all the windows that span them.
  void (*fold)(const Windows& windows, const Patches& patches, void* images, int64_t first_row, int64_t rows);

  /// The filter is [y.size, x.size, ins, outs, inner] and the bias [outs, inner] or null, both in the compute dtype.
  /// The adjoint reads results and writes images.
  void (*convolve)(const NarrowGroups& groups, bool is_adjoint, const void* from, const void* filter, const void* bias,
                   void* to);
  /// Returns rows that add up to the filter's gradient.
  Buffer (*correlate)(const NarrowGroups& groups, const void* images, const void* results);

  /// Unless `ties` is null, it gets the number of each window's winners, each of which counts for its `votes`, or for 1
  /// if those are null. Both are in the compute dtype.
  void (*max_pool)(const Windows& windows, const void* images, const void* votes, void* results, void* ties);
  /// Each winner gets the gradient over the ties, or all of it if those are null.
  void (*max_pool_backward)(const Windows& windows, const void* images, const void* results, const void* ties,
                            const void* results_grad, void* images_grad);

  static const WindowKernels cpu, cuda;
};

/// A convolution of one group, whose results have `outs` channels.
struct WideGroup {
  Windows windows;
  int64_t outs;
  bool turns_filter = false;  ///< The taps go from the last to the first.

  int64_t patch_size() const { return windows.inner * windows.y.size * windows.x.size; }
  int64_t pixels() const { return windows.outer * windows.y.out * windows.x.out; }
};

/// Products that read the patches from the images as they go. Where they do not suit the dtype or the sizes,
/// they do nothing, and return false or an undefined Buffer.
struct PatchlessKernels {
  /// The filter is [outs, y.size, x.size, inner] and the bias [outs] or null, both in the images' dtype.
  bool (*convolve)(const WideGroup& group, const void* images, const void* filter, const void* bias, void* results);
  /// Returns float32 rows that add up to the filter's gradient.
  Buffer (*correlate)(const WideGroup& group, const void* images, const void* results);

  static const PatchlessKernels cpu, cuda;
};

/// WindowKernels::correlate shares out rows in pieces of so many columns.
inline constexpr int kCorrelatedColumns = 128;

}  // namespace lacuna::detail
