#include "lacuna/ops/image.h"

#include <array>
#include <ranges>

#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/resize_kernels.h"
#include "lacuna/ops/detail/slides.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

void require_images(const Tensor& x) {
  require_defined(x, "x");
  require(x.dim() == 4, "x must be [B, channels, rows, columns], not ", x.shape());
}

/// Where kernels find the channels of x [B, channels, ...]: in its second dimension, or after all the others.
struct Layout {
  explicit Layout(const Tensor& x, bool wants_channels_last = false)
      : keeps_channels_last(x.size(1) > 1 && x.strides()[1] == 1 && !x.is_contiguous()),
        has_channels_last(keeps_channels_last || wants_channels_last) {}

  /// x as a kernel reads it.
  Tensor arranged(const Tensor& x) const {
    return packed(has_channels_last ? with_dim_moved(x, 1, x.dim() - 1) : x, kernel_dtype(x));
  }
  /// Room for a kernel's result of that shape.
  Tensor room(const Shape& shape, TensorOptions options) const {
    if (!has_channels_last) return empty(shape, options);
    Shape moved = shape;
    moved.erase(1), moved.push_back(shape[1]);
    return empty(moved, options);
  }
  Tensor restored(const Tensor& result, DType dtype) const {
    Tensor out = packed(result, dtype);
    if (!has_channels_last) return out;
    const Tensor moved = owning(with_dim_moved(out, out.dim() - 1, 1));
    return keeps_channels_last ? moved : packed(moved);
  }

  /// The numbers of elements before and after some dimensions.
  int64_t outer(const Shape& shape, int first) const {
    return product(shape, 0, first) / (has_channels_last ? shape[1] : 1);
  }
  int64_t inner(const Shape& shape, int end) const {
    return product(shape, end, static_cast<int>(shape.size())) * (has_channels_last ? shape[1] : 1);
  }

  bool keeps_channels_last, has_channels_last;  ///< In the result, and in the kernels.

 private:
  static Tensor with_dim_moved(const Tensor& x, int from, int to) {
    Shape shape = x.shape(), strides = x.strides();
    for (Shape* each : {&shape, &strides}) {
      const int64_t moved = (*each)[from];
      each->erase(from), each->insert(to, moved);
    }
    return view(x, shape, strides);
  }
};

/// Resizes one or two dimensions, which end before `end`. For one, `down` is the default, which changes nothing.
struct Resizer {
  const char* op;
  Layout layout;
  int first, end;
  Resizing down, across;

  Tensor operator()(const Tensor& x) const {
    Shape shape = x.shape();
    shape[first] = down.to(), shape[end - 1] = across.to();
    const Tensor out = layout.room(shape, {kernel_dtype(x), x.device()});
    if (x.numel() == 0) fill(out, 0);
    if (x.numel() > 0 && out.numel() > 0) {
      mark_numbers({static_cast<double>(across.kind), 1.0 * across.factor, across.aligns_corners ? 1.0 : 0.0});
      kernels<ResizeKernels>(x.device())
          .resize({layout.outer(shape, first), layout.inner(shape, end), down, across, out.dtype()},
                  layout.arranged(x).data_ptr(), out.data_ptr());
    }
    Resizer adjoint = *this;
    adjoint.down.is_adjoint = adjoint.across.is_adjoint = !across.is_adjoint;
    return record(op, layout.restored(out, x.dtype()), {x}, {},
                  [adjoint](const RuleContext& c) { return Gradients{adjoint(c.grad)}; });
  }
};

Tensor resized_by(const char* op, const Tensor& x, Resizing::Kind kind, int factor) {
  const auto along = [&](int dim) {
    const int in = checked_size(x.size(dim), "the length of an axis", 0);
    const int64_t out = kind == Resizing::Kind::mean ? in / factor : int64_t{in} * factor;
    return Resizing{kind, in, checked_size(out, "the length of the result", 0), factor};
  };
  return Resizer{op, Layout(x), 2, 4, along(2), along(3)}(x);
}

/// For whole numbers, which the kernels do not take.
Tensor nearest_elements(Tensor x, const Shape& sizes) {
  for (int dim = 2; dim < x.dim(); ++dim) {
    const Tensor scaled = arange(sizes[dim - 2], {DType::i64, x.device()}) * static_cast<double>(x.size(dim));
    x = index_select(x, dim, floor_divide(scaled, static_cast<double>(std::max<int64_t>(sizes[dim - 2], 1))));
  }
  return x;
}

Tensor max_pool_definition(const Tensor& x, const Slide& down, const Slide& across) {
  const Tensor padded = pad(x, std::vector<int64_t>(4, down.padding), -kInfinity<double>);
  std::vector<Tensor> taps;
  for (int row = 0; row < down.size; ++row) {
    const Tensor rows = slice(padded, 2, row, padded.size(2) - down.size + row + 1, down.stride);
    for (int column = 0; column < across.size; ++column)
      taps.push_back(slice(rows, 3, column, padded.size(3) - across.size + column + 1, across.stride));
  }
  return amax(stack(taps), 0);
}

/// A window of this size or more is pooled along each axis in turn, which reads 2 size elements in place of size^2.
constexpr int64_t kLargeWindow = 5;

std::vector<Windows> passes_for(const Windows& whole) {
  if (whole.x.size < kLargeWindow) return {whole};
  Windows across = whole, down = whole;
  across.y = slide_along(whole.y.in, 1, 1, 0), down.x = slide_along(whole.x.out, 1, 1, 0);
  return {across, down};
}

/// It has saved x, the result, the number of ties, and what a first of two passes gave. The last two are as the kernels
/// wrote them.
Tensor max_pool_gradient(const RuleContext& c, const Layout& layout, const Windows& whole) {
  const Tensor& x = c.saved[0];
  const std::vector<Windows> passes = passes_for(whole);
  Tensor grad = layout.arranged(c.grad), best = layout.arranged(c.saved[1]), ties = c.saved[2];
  for (const Windows& pass : std::views::reverse(passes)) {
    const Tensor images = &pass == passes.data() ? layout.arranged(x) : c.saved[3], out = empty_like(images);
    if (out.numel() > 0) {
      kernels<WindowKernels>(x.device())
          .max_pool_backward(pass, images.data_ptr(), best.data_ptr(), elements<void>(ties), grad.data_ptr(),
                             out.data_ptr());
    }
    grad = out, best = images, ties = {};
  }
  return layout.restored(grad, x.dtype());
}

}  // namespace

Tensor max_pool2d(const TensorArg& x, int64_t size, MaxPool2dOptions options) {
  const OpScope scope("max_pool2d", x);
  const int64_t padding = options.padding,
                stride = checked_size(options.stride, "stride", 0) == 0 ? size : options.stride;
  require_float(x, "x");
  require_images(x);
  checked_size(size, "size", 1);
  require(padding >= 0 && padding <= size / 2, "padding must be from 0 to half the size, ", size, ", not ", padding);
  // A short row would leave most of a CPU's vector empty, so the channels fill it.
  const Layout layout(x, x.device().is_cpu() && x.size(3) < 16 * stride && x.size(1) >= 16);
  const Windows windows{layout.outer(x.shape(), 2), layout.inner(x.shape(), 4),
                        slide_along(x.size(2), size, stride, padding), slide_along(x.size(3), size, stride, padding),
                        kernel_dtype(x)};
  require(windows.y.out > 0 && windows.x.out > 0, "a square of size ", size, " does not fit x of shape ", x.shape(),
          " with padding ", padding);

  Tensor images, best = layout.arranged(x), ties;
  for (const Windows& pass : passes_for(windows)) {
    images = std::exchange(best, layout.room({x.size(0), x.size(1), pass.y.out, pass.x.out}, best.options()));
    const Tensor votes = ties;
    if (is_grad_enabled() && x.requires_grad()) ties = empty(best.shape(), {compute_dtype(x.dtype()), x.device()});
    if (best.numel() == 0) continue;
    kernels<WindowKernels>(x.device())
        .max_pool(pass, images.data_ptr(), elements<void>(votes), best.data_ptr(), elements<void>(ties));
  }
  const Tensor out = layout.restored(best, x.dtype());
  return record("max_pool2d", out, {x}, {x, out, ties, only_if(size >= kLargeWindow, images)},
                [layout, windows](const RuleContext& c) {
                  if (!is_grad_enabled()) return Gradients{max_pool_gradient(c, layout, windows)};
                  return differentiate_definition(
                      c, 1, [&](const auto& in) { return max_pool_definition(in[0], windows.y, windows.x); });
                });
}

Tensor avg_pool2d(const TensorArg& x, int64_t size) {
  const OpScope scope("avg_pool2d", x);
  constexpr int kLargestForOneThread = 16;
  require_float(x, "x");
  require_images(x);
  if (const int side = checked_size(size, "size", 1); side <= kLargestForOneThread)
    return resized_by("avg_pool2d", x, Resizing::Kind::mean, side);
  const int64_t rows = x.size(2) / size, columns = x.size(3) / size;
  const Tensor covered = slice(slice(x, 2, 0, rows * size), 3, 0, columns * size);
  return mean(reshape(covered, {x.size(0), x.size(1), rows, size, columns, size}), {3, 5});
}

Tensor upsample_nearest2d(const TensorArg& x, int64_t factor) {
  const OpScope scope("upsample_nearest2d", x);
  require_images(x);
  const int times = checked_size(factor, "factor", 1);
  if (is_floating_point(x.dtype())) return resized_by("upsample_nearest2d", x, Resizing::Kind::repeat, times);
  return nearest_elements(x, {x.size(2) * factor, x.size(3) * factor});
}

Tensor interpolate(const TensorArg& x, const Shape& sizes, InterpolateOptions options) {
  const OpScope scope("interpolate", x);
  require_defined(x, "x");
  require(x.dim() > 2 && std::ssize(sizes) == x.dim() - 2, "x has shape ", x.shape(),
          ", which is not [B, channels] and then a dimension for each of the sizes ", sizes);
  const bool is_nearest = options.mode == Interpolation::nearest;
  require(!is_nearest || !options.align_corners, "align_corners needs the mode linear or cubic");
  if (!is_nearest) require_float(x, "x");
  constexpr std::array kKinds{Resizing::Kind::nearest, Resizing::Kind::linear, Resizing::Kind::cubic};
  std::vector<Resizing> axes(2);
  for (const int64_t size : sizes) {
    axes.push_back({.kind = kKinds.at(static_cast<int>(options.mode)),
                    .in = checked_size(x.size(static_cast<int>(axes.size())), "the length of an axis", 1),
                    .out = checked_size(size, "a size", 1),
                    .aligns_corners = options.align_corners});
  }
  if (!is_floating_point(x.dtype())) return nearest_elements(x, sizes);

  // Two dimensions at a time, from the last. Only the end result is rounded to 16 bits.
  Tensor out = sizes.size() > 2 ? widened(x) : Tensor(x);
  for (int end = x.dim(); end > 2; end -= 2)
    out = Resizer{"interpolate", Layout(out), std::max(end - 2, 2), end, axes[end - 2], axes[end - 1]}(out);
  return to(out, x.dtype());
}

}  // namespace lacuna
