// An MLP's activation takes as long as the product beside it, because the hidden layer is so large. Here they overlap.

#include <cuda_pipeline_primitives.h>

#include "lacuna/ops/cuda/overlapped_product.cuh"
#include "lacuna/ops/detail/hopper_products.h"

namespace lacuna::detail {
namespace {

using namespace cuda;
using namespace cuda::overlapped;

/// The width is that of `activated`. In a gated forward pass, a tile has half as many gates, and their values.
template <class T>
struct Problem : Tiles {
  T *hidden, *hidden_grad, *activated;
  const T* bias;
  float* parts;
  Formula activation;
  bool is_gated;
};

#pragma nv_diag_suppress declared_but_not_referenced  // Those for float64 are not used.
LACUNA_GPU_FUNCTIONS

template <Formula kFormula, class N = float>
__device__ N apply(N a, N b = 0, N c = 0) {
#define LACUNA_CASE(name, expression) \
  if constexpr (kFormula == Formula::name) a = expression;
  LACUNA_REAL_FORMULAS(LACUNA_CASE)
#undef LACUNA_CASE
  return a;
}

template <class T, Formula kActivation, bool kGated>
__device__ void bend_forward(const Problem<T>& p, Shared& shared, int warp) {
  constexpr int kHalves = kGated ? 2 : 1, kLanes = kWarp / kHalves;
  const int pack = threadIdx.x % kLanes;
  p.for_tiles([&](int top, int left, int turn) {
    const int column = left + pack * kPack, rows = column < p.width ? min(p.height, p.rows - top) : 0;
    T *hidden = p.hidden + int64_t{top} * kHalves * p.width + column,
      *activated = p.activated + int64_t{top} * p.width + column;
    Pack<float, kPack> biases[kHalves] = {};
    for (int half = 0; half < kHalves && p.bias != nullptr && rows > 0; ++half)
      biases[half] = load_pack<kPack>(p.bias + half * p.width + column);
    shared.written.wait(turn % 2);
#pragma unroll 4
    for (int row = warp * kHalves + threadIdx.x % kWarp / kLanes; row < rows; row += kEpilogueWarps * kHalves) {
      Pack<float, kPack> x[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        x[half] = unpacked<T>(shared.tile[row][half * kLanes + pack]);
        for (int i = 0; i < kPack; ++i) x[half][i] += biases[half][i];
        uint4 rounded;
        store_pack(reinterpret_cast<T*>(&rounded), x[half]);
        *reinterpret_cast<uint4*>(hidden + (kHalves * row + half) * p.width) = rounded;
        x[half] = unpacked<T>(rounded);  // Backward will find it so.
      }
      for (int i = 0; i < kPack; ++i) x[0][i] = apply<kActivation>(x[0][i]) * (kGated ? x[kHalves - 1][i] : 1);
      store_pack(activated + row * p.width, x[0]);
    }
    shared.read.arrive();
  });
}

template <class T, Formula kActivation, Formula kSlope, bool kGated>
__device__ void bend_backward(const Problem<T>& p, Shared& shared, int warp) {
  constexpr int kHalves = kGated ? 2 : 1, kAhead = kComing / kHalves;
  const int pack = threadIdx.x % kWarp;
  p.for_tiles([&](int top, int left, int turn) {
    const int column = left + pack * kPack, rows = column < p.width ? min(p.height, p.rows - top) : 0;
    const int64_t corner = int64_t{top} * kHalves * p.width + column;
    const auto place = [&](int row, int half) {
      return corner + static_cast<unsigned>((row * kHalves + half) * p.width);
    };
    const auto slot = [&](unsigned step, int half) -> uint4& {
      return shared.coming[warp][step % kAhead * kHalves + half][pack];
    };
    // Loads into registers would wait behind the stores.
    const auto fetch = [&](int step) {
      const int row = warp + step * kEpilogueWarps;
      for (int half = 0; half < kHalves && row < rows; ++half)
        __pipeline_memcpy_async(&slot(step, half), p.hidden + place(row, half), sizeof(uint4));
      __pipeline_commit();
    };
    for (int step = 0; step < kAhead; ++step) fetch(step);
    Pack<float, kPack> sums{};
    shared.written.wait(turn % 2);
#pragma unroll 1
    for (int step = 0, row = warp; row < rows; ++step, row += kEpilogueWarps) {
      __pipeline_wait_prior(kAhead - 1);
      auto x = unpacked<T>(slot(step, 0)), values = unpacked<T>(slot(step, kHalves - 1));
      auto results = unpacked<T>(shared.tile[row][pack]);
      fetch(step + kAhead);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float grad = results[i], bent = apply<kActivation>(x[i]), value = kGated ? values[i] : 1;
        x[i] = apply<kSlope>(grad * value, x[i]);
        results[i] = bent * value, values[i] = grad * bent, sums[i] += x[i];
      }
      store_pack(p.hidden_grad + place(row, 0), x);
      if (kGated) store_pack(p.hidden_grad + place(row, 1), values);
      if (p.activated != nullptr) store_pack(p.activated + int64_t{top + row} * p.width + column, results);
    }
    shared.read.arrive();
    if (!kGated && p.parts != nullptr && rows > 0)
      store_pack(p.parts + int64_t{top / p.height * kEpilogueWarps + warp} * p.width + column, sums);
  });
}

template <class T, bool kBackward>
struct Bend : Problem<T> {
  __device__ bool is_needless() const { return false; }

  __device__ void run(Shared& shared, int warp) const {
    const auto bend = [&]<Formula kActivation, Formula kSlope>() {
      if constexpr (kBackward)
        this->is_gated ? bend_backward<T, kActivation, kSlope, true>(*this, shared, warp)
                       : bend_backward<T, kActivation, kSlope, false>(*this, shared, warp);
      else
        this->is_gated ? bend_forward<T, kActivation, true>(*this, shared, warp)
                       : bend_forward<T, kActivation, false>(*this, shared, warp);
    };
    using enum Formula;
    if (this->activation == gelu) return bend.template operator()<gelu, gelu_backward>();
    if (this->activation == gelu_tanh) return bend.template operator()<gelu_tanh, gelu_tanh_backward>();
    bend.template operator()<silu, silu_backward>();
  }
};

template <bool kBackward>
Buffer run(const BentProduct& product, const RawArray& bias, const RawArray& hidden_grad, bool sums_rows) {
  const bool is_gated = product.hidden.size(1) > product.width;
  const Tiles tiles(product.left, product.weight, product.width, is_gated && !kBackward ? kColumns / 2 : kColumns);
  Buffer parts;
  if (sums_rows)
    parts = Buffer({ceil_div(tiles.rows, tiles.height) * kEpilogueWarps, tiles.width}, DType::f32, device());
  with_float_type(product.left.dtype(), [&]<class T>() {
    if constexpr (kIsHalf<T>) {
      launch_product<T, kBackward>(Bend<T, kBackward>{{tiles, elements<T>(product.hidden), elements<T>(hidden_grad),
                                                       elements<T>(product.activated), elements<T>(bias),
                                                       elements<float>(parts), product.activation, is_gated}});
    }
  });
  return parts;
}

void run_forward(const BentProduct& product, const RawArray& bias) { run<false>(product, bias, {}, false); }

Buffer run_backward(const BentProduct& product, const RawArray& hidden_grad, bool sums_rows) {
  return run<true>(product, {}, hidden_grad, sums_rows);
}

}  // namespace

const BentProductKernels BentProductKernels::cuda{run_forward, run_backward};

}  // namespace lacuna::detail
