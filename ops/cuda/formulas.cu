#include "lacuna/ops/detail/formulas.h"
#include "lacuna/tensor/cuda/map.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

LACUNA_GPU_FUNCTIONS

/// The cheap formulas have kernels of their own, which need fewer registers and so keep more loads in flight.
template <bool kIsExact>
struct Evaluate {
  Formula formula;

  template <class N, int kCount>
  __device__ Pack<N, kCount> operator()(Pack<N, kCount> first, const Pack<N, kCount>& second,
                                        const Pack<N, kCount>& third) const {
#define LACUNA_CASE(name, expression)                                     \
  case Formula::name:                                                     \
    _Pragma("unroll") for (int i = 0; i < kCount; ++i) {                  \
      [[maybe_unused]] const N a = first[i], b = second[i], c = third[i]; \
      first[i] = expression;                                              \
    }                                                                     \
    return first;
    if constexpr (kIsExact) {
      switch (formula) {
        LACUNA_EXACT_FORMULAS(LACUNA_CASE)
        default: break;
      }
    } else {
      switch (formula) {
        LACUNA_REAL_FORMULAS(LACUNA_CASE)
        default: break;
      }
    }
#undef LACUNA_CASE
    return first;
  }
};

/// For contiguous booleans, of which the second input may be a number. The last thread takes what is left of 16.
__global__ void logic_kernel(Formula formula, bool* out, const bool* a, const bool* b, bool number, int64_t count) {
  wait_for_earlier_kernels();
  for (int64_t at = 16 * thread_index(); at < count; at += 16 * thread_count()) {
    if (at + 16 > count) {
      for (int64_t i = at; i < count; ++i) out[i] = logic_of<std::uint8_t>(formula, a[i], b == nullptr ? number : b[i]);
      return;
    }
    const auto words = [at](const bool* from) { return load_raw<4>(reinterpret_cast<const unsigned*>(from + at)); };
    Pack<unsigned, 4> first = words(a), second{};
    if (b != nullptr) second = words(b);
#pragma unroll
    for (int i = 0; i < 4; ++i) first[i] = logic_of(formula, first[i], second[i] | number * 0x01010101U);
    store_pack(reinterpret_cast<unsigned*>(out + at), first);
  }
}

void evaluate_formula(Formula formula, const MapLayout& layout, DType dtype) {
  const MapLayout::Array &out = layout.arrays[0], &a = layout.arrays[1], &b = layout.arrays[2];
  if (is_logic(formula, dtype) && out.dtype == dtype && layout.rank == 1 && moves_in_packs(layout, 1) &&
      is_aligned(a.data) && is_aligned(b.data) && a.strides[0] == 1 && (b.strides[0] == 1 || b.data == nullptr)) {
    return launch_early(logic_kernel, Grid::of_threads(ceil_div(layout.numel, 16)), formula,
                        static_cast<bool*>(out.data), static_cast<const bool*>(a.data),
                        static_cast<const bool*>(b.data), b.number != 0, layout.numel);
  }
  if (needs_real_numbers(formula))
    return with_real_type(dtype, [&]<class T>() { map<T, MapKind::costly>(layout, Evaluate<false>{formula}); });
  with_mapped_type(dtype, [&]<class T>() { map<T, MapKind::test>(layout, Evaluate<true>{formula}); });
}

}  // namespace

const FormulaKernels FormulaKernels::cuda{evaluate_formula};

}  // namespace lacuna::detail
