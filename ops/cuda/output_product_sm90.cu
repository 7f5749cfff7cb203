// A softmax may subtract any number from a row's logits that keeps their exponentials in range. The largest is not
// known until the product has ended, so the target's logit is tried first. If that fails in some row, the product is
// run again.

#include "lacuna/ops/cuda/overlapped_product.cuh"
#include "lacuna/ops/detail/hopper_products.h"

namespace lacuna::detail {
namespace {

using namespace cuda;
using namespace cuda::overlapped;
using T = __nv_bfloat16;

/// So far may the largest logit lie from the number subtracted. Later sums and products then stay within float32.
constexpr float kFarthest = 40;

struct Part {
  float sum, top;
};

struct Exponentials : Tiles {
  __device__ bool is_needless() const { return is_second && *alarm == 0; }

  /// Eight lanes take a row, so that its sum needs few exchanges.
  __device__ void run(Shared& shared, int warp) const {
    constexpr int kLanes = 8, kAtOnce = kWarp / kLanes;
    const int lane = threadIdx.x % kLanes;
    if (!is_second && blockIdx.x == 0 && warp == 0) *alarm = 0;
    for_tiles([&](int top, int left, int turn) {
      const int last = min(height, rows - top) - 1, own = threadIdx.x % kWarp / kLanes;
      const auto shift_of = [&](int row) { return row <= last ? shifts[top + row] : 0; };
      float next_shift = shift_of(warp * kAtOnce + own);
      shared.written.wait(turn % 2);
      for (int row = warp * kAtOnce + own; row - own <= last; row += kEpilogueWarps * kAtOnce) {
        const float shift = next_shift;
        next_shift = shift_of(row + kEpilogueWarps * kAtOnce);
        Part part{0, -kInfinity<float>};
#pragma unroll
        for (int pack = lane; pack < lane + kColumns / kPack; pack += kLanes) {
          const int column = left + pack * kPack;
          auto values = unpacked<T>(shared.tile[row][pack]);
          if (column + kPack > classes) {
            for (int i = 0; i < kPack; ++i) values[i] = column + i < classes ? values[i] : -kInfinity<float>;
          }
          for (float& value : values.values) {
            part.top = fmaxf(part.top, value);
            value = fast_exp2((value - shift) * 1.44269504F);
          }
          uint4 rounded;
          store_pack(reinterpret_cast<T*>(&rounded), values);
          for (const float value : unpacked<T>(rounded).values) part.sum += value;
          if (row <= last && column < width)
            *reinterpret_cast<uint4*>(out + int64_t{top + row} * width + column) = rounded;
        }
        part = joined(part, kLanes);
        if (row <= last && lane == 0) parts[int64_t{top + row} * strips + left / kColumns] = part;
      }
      shared.read.arrive();
    });
  }

  __device__ static Part joined(Part part, int lanes) {
    return {across_lanes(part.sum, Plus(), lanes), across_lanes(part.top, Larger(), lanes)};
  }

  T* out;
  Part* parts;  ///< [rows, strips]
  const int64_t* targets;
  const float *target_logits, *shifts;
  float *better_shifts, *losses, *factors;
  int* alarm;
  int64_t ignored;
  int classes;
  bool is_second = false;
};

/// A warp takes a row.
__global__ void finish_rows_kernel(const __grid_constant__ Exponentials p) {
  wait_for_earlier_kernels();
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  if (row >= p.rows || p.is_needless()) return;
  Part all{0, -kInfinity<float>};
  for (int strip = threadIdx.x % kWarp; strip < p.strips; strip += kWarp) {
    const Part part = p.parts[int64_t{row} * p.strips + strip];
    all = {all.sum + part.sum, fmaxf(all.top, part.top)};
  }
  all = p.joined(all, kWarp);
  if (threadIdx.x % kWarp != 0) return;
  const float shift = p.shifts[row];
  p.better_shifts[row] = all.top;
  if (fabsf(all.top - shift) > kFarthest) *p.alarm = 1;
  p.losses[row] = p.factors[row] = 0;
  const int64_t target = p.targets[row];
  if (target == p.ignored || target < 0 || target >= p.classes) return;
  T& at_target = p.out[int64_t{row} * p.width + target];
  const float own = __bfloat162float(at_target), others = all.sum - own;
  // The first form keeps a small loss exact, and the second holds when the target's exponential has underflowed.
  p.losses[row] = own > 1e-9F * all.sum ? log1pf(others / own) : logf(all.sum) + (shift - p.target_logits[row]);
  p.factors[row] = 1 / all.sum;
  at_target = __float2bfloat16(-others);
}

void multiply_output(const OutputProduct& product) {
  const Tiles tiles(product.x, product.weight, product.weight.size(0));
  const Buffer parts({tiles.rows, tiles.strips, 2}, DType::f32, device()), tops({tiles.rows + 1}, DType::f32, device());
  const float* logits = elements<float>(product.target_logits);
  Exponentials p{tiles,
                 elements<T>(product.gradient),
                 elements<Part>(parts),
                 elements<int64_t>(product.targets),
                 logits,
                 logits,
                 elements<float>(tops),
                 elements<float>(product.losses),
                 elements<float>(product.factors),
                 elements<int>(tops) + tiles.rows,
                 product.ignored,
                 static_cast<int>(product.classes)};
  for (int pass = 0; pass < 2; ++pass, p.shifts = p.better_shifts, p.is_second = true) {
    constexpr int kThreads = 1024;
    launch_product<T, false>(p);
    launch_early(finish_rows_kernel, Grid(ceil_div(tiles.rows, kThreads / kWarp), kThreads), p);
  }
}

}  // namespace

const OutputProductKernels OutputProductKernels::cuda{multiply_output};

}  // namespace lacuna::detail
