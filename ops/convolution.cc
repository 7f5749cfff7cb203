#include <array>
#include <bit>
#include <numeric>

#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/slides.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/image.h"
#include "lacuna/tensor/settings.h"

// The general way copies the windows of some rows side by side, and multiplies that matrix of patches by the filter.
// The copy is made again for the backward pass. It is spared where PatchlessKernels are faster. Groups of very few
// channels, as in a depthwise convolution, have kernels of their own.

namespace lacuna {

using namespace detail;

namespace {

/// The images and the results are [B, rows, columns, channels], and the filter is as conv2d takes it.
enum Role : std::uint8_t { kImages, kFilter, kResults };
using Operands = std::array<Tensor, 3>;

void* part_of(const Tensor& x, int64_t group) { return narrowed(x, 0, group, 1).data_ptr(); }

bool are_narrow(int64_t groups, const Shape& filter) {
  return filter[1] * (filter[0] / groups) <= std::min<int64_t>(2 * groups, 64);
}

/// Some rows of some groups. Where there are several groups, it has all their rows.
struct Chunk {
  int64_t group, groups, row, rows;

  /// Of x [groups, rows, columns, width]: [groups, rows * columns, width].
  Tensor of(const Tensor& x) const {
    return reshaped(narrowed(narrowed(x, 0, group, groups), 1, row, rows), {groups, rows * x.size(2), x.size(3)});
  }
  /// Of a filter [groups, outs, ...]: [groups, outs, the size of a patch].
  Tensor of_filter(const Tensor& filter) const {
    return reshaped(narrowed(filter, 0, group, groups),
                    {groups, filter.size(1), product(filter.shape(), 2, filter.dim())});
  }
};

struct Convolution {
  const char* op;
  int64_t batch, groups, ins, outs;  ///< The last two count the channels of one group.
  Slide y, x;
  bool is_narrow;

  Shape shape_of(Role role) const {
    if (role == kFilter) return {groups * outs, ins, y.size, x.size};
    return role == kImages ? Shape(batch, y.in, x.in, groups * ins) : Shape(batch, y.out, x.out, groups * outs);
  }

  /// The sum of the results times a gradient is linear in each of three tensors. Given two, this is its gradient for
  /// the third. So the results are one case, and the gradients of each case are the other two.
  Tensor solve(Role wanted, Operands known, const Tensor& bias = {}) const {
    known[wanted] = {};
    const auto is_needed = [&](int role) { return known[role].defined() && known[3 - wanted - role].requires_grad(); };
    return record(op, computed(wanted, known, bias), {known[0], known[1], known[2], bias},
                  {only_if(is_needed(0), known[0]), only_if(is_needed(1), known[1]), only_if(is_needed(2), known[2])},
                  [*this, wanted, bias_dtype = bias.defined() ? bias.dtype() : DType::f32](const RuleContext& c) {
                    Operands given{c.saved[0], c.saved[1], c.saved[2]};
                    given[wanted] = contiguous(c.grad);
                    Gradients gradients(4);
                    for (const Role role : {kImages, kFilter, kResults}) {
                      if (c.needs(role)) gradients[role] = solve(role, given);
                    }
                    if (c.needs(3)) gradients[3] = sum_rows(flatten(given[wanted], 0, 2), bias_dtype);
                    return gradients;
                  });
  }

 private:
  Tensor computed(Role wanted, const Operands& known, const Tensor& bias) const {
    const Tensor &one = known[(wanted + 1) % 3], &other = known[(wanted + 2) % 3];
    if (one.numel() == 0 || other.numel() == 0 || shape_of(wanted).numel() == 0)
      return cloned(broadcast(bias.defined() ? bias : zeros({}, one.options()), shape_of(wanted)), one.options());
    Operands split;
    for (const Role role : {kImages, kFilter, kResults}) {
      if (role != wanted) split[role] = reshaped(known[role], split_shape(role));
    }
    const TensorOptions working(kernel_dtype(one), one.device());
    Tensor out = is_narrow ? by_kernels(wanted, split, bias, working) : by_products(wanted, split, bias, working);
    if (!is_narrow && groups > 1 && bias.defined()) {
      const Tensor unbiased = std::exchange(out, empty(out.shape(), one.options()));
      add_into(out, unbiased, reshaped(bias, {groups, outs}));
    }
    return owning(reshaped(packed(out, one.dtype()), shape_of(wanted)));
  }

  /// With the groups in a dimension of their own, and the rows of all the images in one.
  Shape split_shape(Role role) const {
    if (role == kFilter) return {groups, outs, ins, y.size, x.size};
    return role == kImages ? Shape(batch * y.in, x.in, groups, ins) : Shape(batch * y.out, x.out, groups, outs);
  }

  /// The groups go last, where they fill the vectors.
  Tensor by_kernels(Role wanted, const Operands& known, const Tensor& bias, TensorOptions working) const {
    const auto& family = kernels<WindowKernels>(working.device);
    const auto arranged = [&](Role role) { return packed(transposed(known[role], 2, 3), working); };
    const DType wide = compute_dtype(working.dtype);
    NarrowGroups job{{batch, groups, y, x, working.dtype}, ins, outs};
    if (wanted == kFilter) {
      const Buffer parts = family.correlate(job, arranged(kImages).data_ptr(), arranged(kResults).data_ptr());
      return permuted(reshaped(sum_rows(parts.tensor(), wide), {y.size, x.size, ins, outs, groups}), {4, 3, 2, 0, 1});
    }
    const bool is_adjoint = wanted == kImages;
    if (is_adjoint) std::swap(job.ins, job.outs);
    const Tensor filter = permuted(is_adjoint ? transposed(known[kFilter], 1, 2) : known[kFilter], {3, 4, 2, 1, 0}),
                 shifts = bias.defined() ? packed(transposed(reshaped(bias, {groups, outs}), 0, 1), wide) : bias,
                 out = empty(concatenated(leading(split_shape(wanted), 2), {job.outs, groups}), working);
    family.convolve(job, is_adjoint, arranged(is_adjoint ? kResults : kImages).data_ptr(),
                    packed(filter, wide).data_ptr(), elements<void>(shifts), out.data_ptr());
    return transposed(out, 2, 3);
  }

  /// The groups go first, as more images.
  Tensor by_products(Role wanted, const Operands& known, const Tensor& bias, TensorOptions working) const {
    const auto arranged = [&](Role role) {
      const Shape shape = split_shape(role);
      return role == wanted ? empty({groups, shape[0], shape[1], shape[3]}, working)
                            : packed(permuted(known[role], {2, 0, 1, 3}), working);
    };
    const Tensor images = arranged(kImages), results = arranged(kResults);
    if (wanted == kFilter)
      return permuted(reshaped(find_filter(images, results), {groups, outs, y.size, x.size, ins}), {0, 1, 4, 2, 3});
    const Tensor filter = packed(permuted(known[kFilter], {0, 1, 3, 4, 2}), working);
    if (wanted == kImages) {
      find_images(images, filter, results);
    } else {
      find_results(images, filter, results, packed(only_if(groups == 1, bias), working));
    }
    return permuted(wanted == kImages ? images : results, {1, 2, 0, 3});
  }

  /// Those kernels take one group at a time, which on a GPU is a launch.
  bool may_skip_patches(const Tensor& images) const {
    return (images.device().is_cpu() || groups <= 8) && !is_pointwise();
  }
  WideGroup one_group(const Tensor& images) const { return {{batch, ins, y, x, images.dtype()}, outs}; }

  static bool convolves_without_patches(const WideGroup& job, const Tensor& from, const Tensor& filter,
                                        const Tensor& to, const Tensor& bias = {}) {
    for (int64_t group = 0; group < from.size(0); ++group) {
      if (!kernels<PatchlessKernels>(from.device())
               .convolve(job, part_of(from, group), part_of(filter, group), elements<void>(bias), part_of(to, group)))
        return false;
    }
    return true;
  }

  void find_results(const Tensor& images, const Tensor& filter, const Tensor& results, const Tensor& bias) const {
    if (may_skip_patches(images) && convolves_without_patches(one_group(images), images, filter, results, bias)) return;
    for (const Chunk& chunk : chunks(y.out, rows_at_once(images)))
      multiply_into(chunk.of(results), patches_of(images, chunk), transposed(chunk.of_filter(filter), 1, 2), {bias});
  }

  Tensor find_filter(const Tensor& images, const Tensor& results) const {
    std::vector<Tensor> found;
    for (int64_t group = 0; group < groups && may_skip_patches(images); ++group) {
      const Buffer parts = kernels<PatchlessKernels>(images.device())
                               .correlate(one_group(images), part_of(images, group), part_of(results, group));
      if (!parts.defined()) break;
      found.push_back(sum_rows(parts.tensor(), DType::f32));
      if (group + 1 == groups) return groups == 1 ? found[0] : cat(found);
    }
    const Tensor filter = zeros({groups, outs, patch_size()}, {compute_dtype(images.dtype()), images.device()});
    for (const Chunk& chunk : chunks(y.out, rows_at_once(images))) {
      const Tensor patches = patches_of(images, chunk), grads = chunk.of(results), total = chunk.of_filter(filter);
      if (chunk.groups == 1 || images.device().is_cpu()) {
        multiply_into(total, transposed(grads, 1, 2), patches, {.addend = total});
        continue;
      }
      // cuBLAS splits a long sum among its processors only in a single product.
      const int64_t parts =
          std::gcd(grads.size(1), std::bit_floor<uint64_t>(std::clamp<int64_t>(grads.size(1) / 512, 1, 64)));
      const auto in_parts = [&](const Tensor& rows) {
        return reshaped(rows, {chunk.groups, parts, rows.size(1) / parts, rows.size(2)});
      };
      copy(total, sum(product_of(transposed(in_parts(grads), 2, 3), in_parts(patches), filter.dtype()), 1));
    }
    return filter;
  }

  /// Each chunk of the images gets all the windows that span it, so those near its edges are computed twice.
  void find_images(const Tensor& images, const Tensor& filter, const Tensor& results) const {
    // With a stride of 1 it is a convolution of the results, with the filter turned round.
    const auto backwards = [](const Slide& axis) {
      return Slide{axis.out, axis.in, axis.size, 1, (axis.size - 1) * axis.dilation - axis.padding, axis.dilation};
    };
    const WideGroup adjoint{{batch, outs, backwards(y), backwards(x), images.dtype()}, ins, true};
    if (may_skip_patches(images) && y.stride == 1 &&
        std::min(adjoint.windows.y.padding, adjoint.windows.x.padding) >= 0 &&
        convolves_without_patches(adjoint, results, packed(transposed(filter, 1, 4)), images))
      return;
    int64_t rows = std::max(ceil_div(rows_at_once(images) * y.in, y.out), int64_t{8} * (y.size - 1) * y.dilation);
    if (rows > y.in) rows -= rows % y.in;
    for (const Chunk& own : chunks(y.in, rows)) {
      if (is_pointwise()) return multiply_into(own.of(images), own.of(results), own.of_filter(filter));
      Chunk read{own.group, own.groups, 0, batch * y.out};
      if (const int64_t last = own.row + own.rows - 1; own.groups == 1) {
        read.row = own.row / y.in * y.out + y.first_window(static_cast<int>(own.row % y.in));
        read.rows = std::max<int64_t>(last / y.in * y.out + y.end_window(static_cast<int>(last % y.in)) - read.row, 0);
      }
      const Tensor patches = product_of(read.of(results), own.of_filter(filter), images.dtype());
      kernels<WindowKernels>(images.device())
          .fold(windows(images), as_patches(patches, read), images.data_ptr(), own.group * batch * y.in + own.row,
                own.groups * own.rows);
    }
  }

  /// [groups, rows * columns, patch_size()]
  Tensor patches_of(const Tensor& images, const Chunk& chunk) const {
    if (is_pointwise()) return chunk.of(images);
    Tensor patches = empty({chunk.groups, chunk.rows * x.out, patch_size()}, images.options());
    kernels<WindowKernels>(images.device()).unfold(windows(images), images.data_ptr(), as_patches(patches, chunk));
    return patches;
  }

  /// The rows of results whose patches are made together. On the CPU they stay in the caches, where the filter allows
  /// that. On a GPU they take about twice the memory of the images and the results.
  int64_t rows_at_once(const Tensor& images) const {
    constexpr int64_t kForOneThread = 1 << 17, kLeastPixels = 512, kLeastOnAGpu = 1 << 23, kPixelsOfAProcessor = 256;
    if (is_pointwise()) return groups * batch * y.out;
    int64_t pixels = num_threads() * std::max(kForOneThread / patch_size(), kLeastPixels);
    if (images.device().is_cuda()) {
      // A product that leaves a few tiles over for one more turn of the processors takes much longer.
      const int64_t turn = kPixelsOfAProcessor * gpu::multiprocessors(images.device().index());
      pixels = std::max(kLeastOnAGpu, 2 * (images.numel() + shape_of(kResults).numel())) / patch_size();
      if (pixels > turn) pixels -= pixels % turn;
    }
    return std::clamp<int64_t>(pixels / x.out, 1, groups * batch * y.out);
  }

  /// Chunks of at most so many rows, for images of that height.
  std::vector<Chunk> chunks(int64_t height, int64_t step) const {
    const int64_t all = batch * height, together = std::max<int64_t>(step / all, 1);
    std::vector<Chunk> found;
    for (int64_t group = 0; group < groups; group += together) {
      for (int64_t row = 0; row < all; row += step)
        found.push_back({group, std::min(together, groups - group), row, std::min(step, all - row)});
    }
    return found;
  }

  int64_t patch_size() const { return ins * y.size * x.size; }
  bool is_pointwise() const { return patch_size() == ins && y.stride == 1 && y.padding == 0 && x.padding == 0; }
  Windows windows(const Tensor& images) const { return {groups * batch, ins, y, x, images.dtype()}; }
  Patches as_patches(const Tensor& patches, const Chunk& chunk) const {
    return {patches.data_ptr(), chunk.group * batch * y.out + chunk.row, chunk.groups * chunk.rows};
  }
};

Tensor convolve(const char* op, int axes, const TensorArg& x, const Tensor& weight, const Tensor& bias,
                const Conv2dOptions& options) {
  const OpScope scope(op, x);
  require_float(x, "x");
  require(x.dim() == axes + 2, "x must be [B, channels, ", axes == 1 ? "length" : "rows, columns", "], not ",
          x.shape());
  require_alike(x, "x", weight, "weight");
  const int64_t groups = checked_size(options.groups, "groups", 1);
  checked_size(std::max(x.size(1), weight.dim() > 0 ? weight.size(0) : 0), "the number of channels", 0);
  const Shape filter = weight.shape();
  const auto slide = [&](int dim) {
    return slide_along(x.size(dim), filter[dim], options.stride, options.padding, options.dilation);
  };
  require(weight.dim() == x.dim() && x.size(1) % groups == 0 && filter[1] == x.size(1) / groups &&
              filter[0] % groups == 0 && slide(2).out > 0 && slide(-1).out > 0,
          "a weight of shape ", filter, " does not suit x of shape ", x.shape(), " with ", groups, " groups, padding ",
          options.padding, " and dilation ", options.dilation);
  require_parameter_for(x, bias, "bias", {filter[0]});

  Convolution job{
      op, x.size(0), groups, filter[1], filter[0] / groups, slide(2), slide(-1), are_narrow(groups, filter)};
  if (axes == 2)
    return owning(permute(job.solve(kResults, {contiguous(permute(x, {0, 2, 3, 1})), weight}, bias), {0, 3, 1, 2}));
  // A signal is one row for the kernels, which work along rows, and one column for the products, which take some rows.
  const int extra = job.is_narrow ? 1 : 2;
  (job.is_narrow ? job.y : job.x) = slide_along(1, 1, options.stride, 0);
  const Operands known{unsqueeze(contiguous(transpose(x, 1, 2)), extra), unsqueeze(weight, extra + 1)};
  return owning(transpose(squeeze(job.solve(kResults, known, bias), extra), 1, 2));
}

}  // namespace

Tensor conv2d(const TensorArg& x, const Tensor& weight, const Tensor& bias, Conv2dOptions options) {
  return convolve("conv2d", 2, x, weight, bias, options);
}

Tensor conv1d(const TensorArg& x, const Tensor& weight, const Tensor& bias, Conv1dOptions options) {
  return convolve("conv1d", 1, x, weight, bias, options);
}

}  // namespace lacuna
