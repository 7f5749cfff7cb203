#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/conv/kernel/default_conv2d_wgrad.h>
#include <cutlass/device_kernel.h>

#include "lacuna/ops/detail/window_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/settings.h"

// CUTLASS's convolutions on tensor cores, for 16 bits and for TF32.

namespace lacuna::detail {
namespace {

using namespace cuda;
namespace conv = cutlass::conv;
using cutlass::gemm::GemmShape;
using Layout = cutlass::layout::TensorNHWC;

template <template <class, class, class, class, class, class, class, class, class, class, class, class, class, class,
                    int, class, conv::IteratorAlgorithm, conv::StrideSupport, int, int> class Default,
          conv::StrideSupport kStrides, class T, class Out, int kRows, int kColumns, int kPack = 16 / sizeof(T)>
using Product =
    typename Default<T, Layout, T, Layout, Out, Layout, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
                     GemmShape<kRows, kColumns, 4 * kPack>, GemmShape<64, 64, 4 * kPack>, GemmShape<16, 8, 2 * kPack>,
                     cutlass::epilogue::thread::LinearCombination<Out, 16 / sizeof(Out), float, float>,
                     cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, 3, cutlass::arch::OpMultiplyAdd,
                     conv::IteratorAlgorithm::kOptimized, kStrides, kPack, kPack>::Kernel;

/// A tile has few output channels, so that narrow layers waste little of it.
template <class T>
using Forward = Product<conv::kernel::DefaultConv2dFprop, conv::StrideSupport::kUnity, T, T, 256, 64>;

constexpr int kFilterTile = 128;
template <class T>
using ForFilter =
    Product<conv::kernel::DefaultConv2dWgrad, conv::StrideSupport::kStrided, T, float, kFilterTile, kFilterTile>;

/// Calls body.operator()<T>() if CUTLASS can take the job, and returns whether it did.
template <class Body>
bool with_element_type(const WideGroup& job, std::initializer_list<const void*> arrays, const Body& body) {
  const Windows& w = job.windows;
  // It counts bytes in an int, keeps a bit for each tap along an axis, and loads 16 bytes at a time.
  const int64_t largest = std::max(
      {w.outer * w.y.in * w.x.in * w.inner, w.outer * w.y.out * w.x.out * job.outs, job.outs * job.patch_size()});
  if (largest >= 1 << 29 || std::max(job.outs, job.patch_size()) > 1 << 20 ||
      std::max({w.x.stride, w.x.dilation, w.y.dilation, w.x.padding, w.y.padding}) > 1 << 12 ||
      std::max(w.y.size, w.x.size) > 32 || w.inner % 8 != 0 || job.outs % 8 != 0 ||
      !std::ranges::all_of(arrays, is_aligned) || w.dtype == DType::f64 || (w.dtype == DType::f32 && !allow_tf32()))
    return false;
  if (w.dtype == DType::bf16) body.template operator()<cutlass::bfloat16_t>();
  if (w.dtype == DType::f16) body.template operator()<cutlass::half_t>();
  if (w.dtype == DType::f32) body.template operator()<float>();
  return true;
}

conv::Conv2dProblemSize problem_of(const WideGroup& job, int parts = 1) {
  const auto& [outer, inner, y, x, dtype] = job.windows;
  const conv::Mode mode = job.turns_filter ? conv::Mode::kConvolution : conv::Mode::kCrossCorrelation;
  const auto images = static_cast<int>(outer), ins = static_cast<int>(inner), outs = static_cast<int>(job.outs);
  const cutlass::Tensor4DCoord read(images, y.in, x.in, ins), filter(outs, y.size, x.size, ins),
      padding(y.padding, y.padding, x.padding, x.padding), written(images, y.out, x.out, outs);
  return {read, filter, padding, {y.stride, x.stride}, {y.dilation, x.dilation}, written, mode, parts};
}

template <class T>
cutlass::TensorRef<T, Layout> array_at(const void* data, cutlass::Tensor4DCoord extent) {
  return {static_cast<T*>(const_cast<void*>(data)), Layout::packed(extent)};
}

template <class Kernel>
void run(const typename Kernel::Arguments& arguments) {
  const typename Kernel::Params parameters(arguments);
  constexpr int kShared = sizeof(typename Kernel::SharedStorage);
  allow_shared_memory(reinterpret_cast<const void*>(cutlass::Kernel<Kernel>), kShared);
  const dim3 grid = typename Kernel::ThreadblockSwizzle().get_grid_shape(parameters.grid_tiled_shape);
  cutlass::Kernel<Kernel><<<grid, Kernel::kThreadCount, kShared, stream()>>>(parameters);
  check(cudaGetLastError());
}

bool convolve_group(const WideGroup& job, const void* images, const void* filter, const void* bias, void* results) {
  // A few long sums would leave most of the GPU idle, where cuBLAS splits them.
  constexpr int64_t kLongSum = 1024, kFewResults = 1 << 19;
  if (job.patch_size() > kLongSum && job.pixels() * job.outs < kFewResults) return false;
  return with_element_type(job, {images, filter, bias, results}, [&]<class T>() {
    const conv::Conv2dProblemSize problem = problem_of(job);
    run<Forward<T>>({problem,
                     array_at<T>(images, problem.activation_extent()),
                     array_at<T>(filter, problem.filter_extent()),
                     array_at<T>(bias, {0, 0, 0, 0}),
                     array_at<T>(results, problem.output_extent()),
                     {1, bias == nullptr ? 0.0F : 1.0F}});
  });
}

Buffer correlate_group(const WideGroup& job, const void* images, const void* results) {
  // With more outputs, the patches take little time beside cuBLAS's faster product.
  constexpr int64_t kMostOuts = 256, kLeastPixels = 256;
  Buffer totals;
  if (job.outs > kMostOuts) return totals;
  with_element_type(job, {images, results}, [&]<class T>() {
    const int64_t tiles = ceil_div(job.outs, kFilterTile) * ceil_div(job.patch_size(), kFilterTile),
                  at_once = 2 * gpu::multiprocessors(current_device()),
                  parts = std::max<int64_t>(std::min(at_once / tiles, job.pixels() / kLeastPixels), 1);
    const conv::Conv2dProblemSize problem = problem_of(job, static_cast<int>(parts));
    totals = Buffer({parts, job.outs * job.patch_size()}, DType::f32, device());
    const auto out = array_at<float>(totals.data_ptr(), problem.filter_extent());
    run<ForFilter<T>>({problem,
                       array_at<T>(results, problem.output_extent()),
                       array_at<T>(images, problem.activation_extent()),
                       out,
                       out,
                       {1, 0},
                       conv::SplitKMode::kParallel});
  });
  return totals;
}

}  // namespace

const PatchlessKernels PatchlessKernels::cuda{convolve_group, correlate_group};

}  // namespace lacuna::detail
