#include "lacuna/ops/detail/formulas.h"
#include "lacuna/tensor/cuda/map.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

LACUNA_GPU_FUNCTIONS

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
    switch (formula) {
      LACUNA_EXACT_FORMULAS(LACUNA_CASE)
      default: break;
    }
    if constexpr (std::is_floating_point_v<N>) {
      switch (formula) {
        LACUNA_REAL_FORMULAS(LACUNA_CASE)
        default: break;
      }
    }
#undef LACUNA_CASE
    return first;
  }
};

void evaluate_formula(Formula formula, const MapLayout& layout, DType dtype) {
  with_compute_type(dtype, [&]<class T>() { map<T>(layout, Evaluate{formula}); });
}

}  // namespace

const FormulaKernels FormulaKernels::cuda{evaluate_formula};

}  // namespace lacuna::detail
