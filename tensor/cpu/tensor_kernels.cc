#include "lacuna/tensor/detail/tensor_kernels.h"

#include <array>
#include <numbers>

#include "lacuna/tensor/cpu/map.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/tensor/cpu/tensor_kernels.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// From the first sum of split_mix.
HWY_INLINE Vec<double> uniforms(Vec<uint64_t> x) {
  x = (x ^ hn::ShiftRight<30>(x)) * splat(kSplitMixFirst);
  x = (x ^ hn::ShiftRight<27>(x)) * splat(kSplitMixSecond);
  x = hn::ShiftRight<11>(x ^ hn::ShiftRight<31>(x));
  return hn::ConvertTo(Tag<double>(), hn::BitCast(Tag<int64_t>(), x)) * splat(0x1p-53);
}

/// Sets out[i] to stream.normal(i), to float32's accuracy, for each i from `begin` to `end`.
void fill_with_normals(float* out, RandomStream stream, int64_t begin, int64_t end) {
  constexpr int64_t kBlock = 256;
  const Tag<double> wide;
  const hn::Rebind<float, Tag<double>> narrow;
  const Vec<uint64_t> step = splat(kSplitMixStep), next_vector = splat(2 * kLanes<double> * kSplitMixStep);
  Vec<uint64_t> counters = (hn::Iota(Tag<uint64_t>(), begin) * splat<uint64_t>(2)) * step + step + splat(stream.key);
  alignas(64) std::array<double, kBlock> radii, turns;
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t count = std::min(kBlock, end - first);
    // Short loops let the processor overlap their turns.
    for (int64_t i = 0; i < count; i += kLanes<double>, counters += next_vector) {
      hn::Store(splat(1.0) - uniforms(counters), wide, &radii[i]);
      hn::Store(splat(2 * std::numbers::pi) * uniforms(counters + step), wide, &turns[i]);
    }
    for (int64_t i = 0; i < count; i += kLanes<double>)
      hn::Store(hn::Sqrt(splat(-2.0) * hn::Log(wide, hn::Load(wide, &radii[i]))), wide, &radii[i]);
    for (int64_t i = 0; i < count; i += kLanes<double>) {
      const Vec<double> x = hn::Load(wide, &radii[i]) * hn::Cos(wide, hn::Load(wide, &turns[i]));
      hn::StoreN(hn::DemoteTo(narrow, x), narrow, out + first + i, count - i);
    }
  }
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {
namespace {

template <class T>
void add_block(T* out, const T* a, const T* b, const T* /*unused*/, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = a[i] + b[i];
}

void copy_elements(const MapLayout& layout, DType /*dtype*/) { cpu::copy_elements(layout); }

void add_elements(const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { cpu::map<T>(layout, add_block<T>); });
}

void count_up(const RawArray& out, int64_t begin, int64_t step) {
  auto* values = elements<int64_t>(out);
  for (int64_t i = 0, count = out.numel(); i < count; ++i) values[i] = begin + i * step;
}

void draw_samples(const RawArray& out, const Distribution& distribution) {
  with_compute_type(out.dtype(), [&]<class T>() {
    T* values = elements<T>(out);
    cpu::parallel_for(out.numel(), 8, [&](int64_t begin, int64_t end) {
      if constexpr (std::is_same_v<T, float>) {
        if (distribution.kind == Distribution::Kind::normal)
          return LACUNA_BEST(fill_with_normals)(values, distribution.stream, begin, end);
      }
      for (int64_t i = begin; i < end; ++i) values[i] = distribution.sample<T>(i);
    });
  });
}

}  // namespace

constinit const TensorKernels TensorKernels::cpu{copy_elements, add_elements, count_up, draw_samples};

}  // namespace lacuna::detail
#endif
