#include "lacuna/ops/cuda/teams.cuh"
#include "lacuna/ops/detail/gate_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

LACUNA_GPU_FUNCTIONS

template <Formula kFormula, class N>
__device__ N apply(N a, N b = 0, N c = 0) {
#define LACUNA_CASE(name, expression) \
  if constexpr (kFormula == Formula::name) a = expression;
  LACUNA_REAL_FORMULAS(LACUNA_CASE)
#undef LACUNA_CASE
  return a;
}

template <class T, int kCount, Formula kForward, Formula kBackward>
__global__ void gate_backward_kernel(T* hidden_grad, T* products, const T* hidden, int64_t packs, int64_t width) {
  for (int64_t pack = thread_index(); pack < packs; pack += thread_count()) {
    int64_t row = pack * kCount;
    const int64_t column = take_digit(row, width), at = 2 * row * width + column;
    auto gates = load_pack<kCount>(hidden + at), values = load_pack<kCount>(hidden + at + width);
    auto results = load_pack<kCount>(products + pack * kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto grad = results[i], bent = apply<kForward>(gates[i]);
      results[i] = bent * values[i];
      gates[i] = apply<kBackward>(grad * values[i], gates[i]);
      values[i] = grad * bent;
    }
    store_pack(hidden_grad + at, gates);
    store_pack(hidden_grad + at + width, values);
    store_pack(products + pack * kCount, results);
  }
}

void gate_backward(Formula activation, const RawArray& hidden_grad, const RawArray& products, const RawArray& hidden) {
  const int64_t width = products.size(-1);
  with_packs(hidden.dtype(), width, {hidden.data_ptr()}, [&]<class T, int kCount>() {
    const int64_t packs = products.numel() / kCount;
    launch(activation == Formula::silu ? gate_backward_kernel<T, kCount, Formula::silu, Formula::silu_backward>
           : activation == Formula::gelu
               ? gate_backward_kernel<T, kCount, Formula::gelu, Formula::gelu_backward>
               : gate_backward_kernel<T, kCount, Formula::gelu_tanh, Formula::gelu_tanh_backward>,
           Grid::of_threads(packs), elements<T>(hidden_grad), elements<T>(products), elements<T>(hidden), packs, width);
  });
}

}  // namespace

const GateKernels GateKernels::cuda{gate_backward};

}  // namespace lacuna::detail
