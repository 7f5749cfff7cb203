#include "lacuna/tensor/cuda/map.cuh"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

struct First {
  template <class Values>
  __device__ Values operator()(const Values& a, const Values&, const Values&) const {
    return a;
  }
};

struct Sum {
  template <class T, int kCount>
  __device__ Pack<T, kCount> operator()(Pack<T, kCount> a, const Pack<T, kCount>& b, const Pack<T, kCount>&) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) a[i] += b[i];
    return a;
  }
};

__global__ void fill_kernel(void* out, DType dtype, double number, int64_t count) {
  wait_for_earlier_kernels();
  with_element_type(dtype, [&]<class Element>(Element) {
    constexpr int kCount = 16 / sizeof(Element);
    Pack<Element, kCount> pack;
    for (Element& value : pack.values) value = convert_element<Element>(number);
    auto* to = static_cast<Element*>(out);
    int64_t at = thread_index() * kCount;
    for (; at + kCount <= count; at += thread_count() * kCount)
      *reinterpret_cast<uint4*>(to + at) = reinterpret_cast<const uint4&>(pack);
    for (; at < count; ++at) to[at] = pack[0];
  });
}

__global__ void cast_kernel(const Cast* casts) {
  constexpr int kStep = kThreads * Cast::kPack, kTurns = Cast::kLongest / kStep;
  const Cast cast = casts[blockIdx.x];
  const int first = threadIdx.x * Cast::kPack;
  Pack<float, Cast::kPack> packs[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) packs[i] = load_raw<Cast::kPack>(cast.from + (first + i * kStep) % cast.count);
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    if (first + i * kStep >= cast.count) return;
    if (cast.dtype == DType::f16)
      store_pack(reinterpret_cast<__half*>(cast.to + first + i * kStep), packs[i]);
    else
      store_pack(reinterpret_cast<__nv_bfloat16*>(cast.to + first + i * kStep), packs[i]);
  }
}

__global__ void count_kernel(int64_t* out, int64_t count, int64_t begin, int64_t step) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) out[i] = begin + i * step;
}

__device__ __noinline__ float exact_normal(uint64_t key, int64_t position) {
  return static_cast<float>(RandomStream{key}.normal(position));
}

/// RandomStream::normal in float32's own arithmetic, to about 1e-6. It is bound by its instructions.
__device__ float normal_float(uint64_t key, int64_t position) {
  // The last step of split_mix changes only the lowest of these bits.
  const auto high_word = [&](int64_t at) { return static_cast<float>(static_cast<int>(mixed_twice(key, at) >> 32)); };
  // This is u where u is under a half, and u - 1 elsewhere. Very near 0 it has too few digits.
  const float gap = high_word(2 * position) * 0x1p-32F, angle = high_word(2 * position + 1) * (3.14159265F * 0x1p-31F);
  // Near 1, the fast logarithm has too few digits, so -2 log(1 - u) is taken from its series.
  const float series = gap * (2 + gap * (1 + gap * (2 / 3.0F + gap * (0.5F + gap * 0.4F))));
  float logarithm, radius;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(gap > 0 ? 1 - gap : -gap));
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(radius) : "f"(gap > 0 && gap < 0x1p-4F ? series : -1.38629436F * logarithm));
  return fabsf(gap) < 0x1p-16F ? exact_normal(key, position) : radius * __cosf(angle);
}

constexpr int kSamplesOfThread = 8;

template <class T, bool kIsNormalFloat>
__global__ void sample_kernel(T* out, int64_t count, Distribution distribution) {
  const RandomStream& given = distribution.stream;
  const uint64_t key = given.key_on_gpu != nullptr ? *given.key_on_gpu : given.key;
  distribution.stream = {key};
  const int64_t first = int64_t{blockIdx.x} * kSamplesOfThread * kThreads + threadIdx.x;
  const auto left = static_cast<int>(min(count - first, int64_t{kSamplesOfThread} * kThreads));
#pragma unroll(sizeof(T) == 4 ? kSamplesOfThread : 1)
  for (int step = 0; step < kSamplesOfThread * kThreads && step < left; step += kThreads) {
    const int64_t i = first + step;
    if constexpr (kIsNormalFloat)
      out[i] = normal_float(key, i);
    else if constexpr (std::is_same_v<T, float>)
      out[i] = static_cast<float>(static_cast<unsigned>(split_mix(key, i) >> 32) & ~0U << (32 - distribution.digits)) *
               0x1p-32F;
    else
      out[i] = distribution.sample<T>(i);
  }
}

constexpr int kSide = 64;

/// A copy whose source is contiguous along dimension `along`, and its target along 0. Squares pass through shared
/// memory, so that both move in whole lines.
template <class Word>
__global__ void transpose_kernel(const __grid_constant__ MapLayout layout, int along, int64_t squares) {
  wait_for_earlier_kernels();
  constexpr int kApart = kThreads / kSide;
  __shared__ Word square[kSide][kSide + (sizeof(Word) == 2 ? 2 : 1)];
  const MapLayout::Array &to = layout.arrays[0], &from = layout.arrays[1];
  const int lane = threadIdx.x % kSide, first = threadIdx.x / kSide;
  for (int64_t task = blockIdx.x; task < squares; task += gridDim.x) {
    Word* target = static_cast<Word*>(to.data);
    const Word* source = static_cast<const Word*>(from.data);
    int64_t rest = task, columns = 0, rows = 0;
    for (int dim = 0; dim < layout.rank; ++dim) {
      const int step = dim == 0 || dim == along ? kSide : 1;
      const int64_t index = take_digit(rest, ceil_div(layout.sizes[dim], step)) * step;
      target += index * to.strides[dim], source += index * from.strides[dim];
      if (dim == 0) columns = layout.sizes[dim] - index;
      if (dim == along) rows = layout.sizes[dim] - index;
    }
    Word words[kSide / kApart];
#pragma unroll
    for (int i = 0; i < kSide / kApart; ++i) {
      const int column = first + i * kApart;
      words[i] = column < columns && lane < rows ? source[column * from.strides[0] + lane] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSide / kApart; ++i) square[first + i * kApart][lane] = words[i];
    __syncthreads();
#pragma unroll
    for (int row = first; row < kSide; row += kApart) {
      if (row < rows && lane < columns) target[row * to.strides[along] + lane] = square[lane][row];
    }
  }
}

/// Returns false if the copy does not suit that kernel.
bool copy_transposed(const MapLayout& layout) {
  constexpr int64_t kLeastSide = 16;
  const MapLayout::Array &to = layout.arrays[0], &from = layout.arrays[1];
  const int64_t* strides = from.strides.data();
  const auto along = static_cast<int>(std::find(strides + 1, strides + layout.rank, 1) - strides);
  const auto bytes = element_size(to.dtype);
  if (along == layout.rank || to.dtype != from.dtype || to.strides[0] != 1 || from.strides[0] <= 1 || bytes == 1 ||
      std::min(layout.sizes[0], layout.sizes[along]) < kLeastSide)
    return false;
  const int64_t squares = layout.numel / (layout.sizes[0] * layout.sizes[along]) * ceil_div(layout.sizes[0], kSide) *
                          ceil_div(layout.sizes[along], kSide);
  launch_early(bytes == 2   ? transpose_kernel<std::uint16_t>
               : bytes == 4 ? transpose_kernel<uint32_t>
                            : transpose_kernel<uint64_t>,
               Grid(squares), layout, along, squares);
  return true;
}

void copy_elements(const MapLayout& layout, DType dtype) {
  const MapLayout::Array &to = layout.arrays[0], &from = layout.arrays[1];
  if (from.data == nullptr && layout.rank == 1 && moves_in_packs(layout, 1)) {
    return launch_early(fill_kernel, Grid::of_threads(ceil_div(layout.numel * element_size(to.dtype), 2 * 16)), to.data,
                        to.dtype, from.number, layout.numel);
  }
  if (layout.rank > 1 && copy_transposed(layout)) return;
  with_mapped_type(dtype, [&]<class T>() { map<T, MapKind::copy>(layout, First{}); });
}

void add_elements(const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { map<T, MapKind::cheap>(layout, Sum{}); });
}

void count_up(const RawArray& out, int64_t begin, int64_t step) {
  launch(count_kernel, Grid::of_threads(out.numel()), elements<int64_t>(out), out.numel(), begin, step);
}

void draw_samples(const RawArray& out, const Distribution& distribution) {
  with_compute_type(out.dtype(), [&]<class T>() {
    const bool is_normal = distribution.kind == Distribution::Kind::normal;
    launch(is_normal ? sample_kernel<T, std::is_same_v<T, float>> : sample_kernel<T, false>,
           Grid::of_threads(ceil_div(out.numel(), kSamplesOfThread)), elements<T>(out), out.numel(), distribution);
  });
}

void cast_stretches(const Cast* casts, int64_t count) { launch(cast_kernel, Grid(count), casts); }

}  // namespace

const void* cuda::any_kernel() { return reinterpret_cast<const void*>(count_kernel); }

const TensorKernels TensorKernels::cuda{copy_elements, add_elements, count_up, draw_samples, cast_stretches};

}  // namespace lacuna::detail
