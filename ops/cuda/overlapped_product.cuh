#pragma once

// A product on Hopper whose epilogue runs beside it, for results so large that a pass over them would take as long.
//
// One block stays on each multiprocessor. Two groups of warps multiply a tile of 128 x 256, leave it in shared memory,
// and go on to the next, while seven other warps finish it and one loads. Two blocks that lie above each other share
// the loads of the weight.

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "lacuna/tensor/cuda/early_launch.cuh"
#include "lacuna/tensor/cuda/tensor_map.h"

namespace lacuna::detail::cuda::overlapped {

namespace gmma = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kSide = 64, kRows = 128, kColumns = 256, kStages = 3, kCluster = 2, kComing = 4, kPack = 8;
constexpr int kProductWarps = 8, kEpilogueWarps = 7, kBlock = (kProductWarps + kEpilogueWarps + 1) * kWarp;

struct alignas(1024) Panel {
  std::uint16_t elements[kSide * kSide];
};

struct Shared {
  struct Stage {
    Panel left[kRows / kSide], right[kColumns / kSide];
  } stages[kStages];
  uint4 tile[kRows][kColumns / kPack + 1];       // The spare pack spreads a column over the banks.
  uint4 coming[kEpilogueWarps][kComing][kWarp];  // Rows of the hidden layer, on their way to a warp in backward.
  Barrier loaded[kStages], used[kStages], written, read;
};

struct Tiles {
  /// A strip that is half as wide as a tile takes the tile's other half from `columns` further on.
  Tiles(const RawArray& x, const RawArray& weight, int64_t columns, int columns_of_strip = kColumns)
      : left(map(x)), right(map(weight)), rows(x.size(0)), width(columns), strip_width(columns_of_strip) {
    steps = ceil_div(x.size(1), kSide), strips = ceil_div(width, strip_width);
    // Tiles use as few of their rows as takes no further turn, so that no block idles in the last.
    const int clusters = multiprocessor_count() / kCluster;
    const int turns = ceil_div(ceil_div(rows, kRows * kCluster) * strips, clusters);
    height = ceil_div(rows, turns * clusters / strips * kCluster), bands = ceil_div(rows, height * kCluster);
  }

  static CUtensorMap map(const RawArray& x) {
    const auto rows = static_cast<cuuint64_t>(x.size(0)), columns = static_cast<cuuint64_t>(x.size(1));
    return tensor_map(x.data_ptr(), {columns, rows}, {2 * columns}, kSide, kSide);
  }

  /// Calls body(top, left, turn) for this block's tiles. Those that run together share their operands in the cache.
  template <class Body>
  __device__ void for_tiles(const Body& body) const {
    constexpr int kTogether = 8;
    int turn = 0;
    for (int task = blockIdx.x / kCluster; task < bands * strips; task += gridDim.x / kCluster, ++turn) {
      const int first = task / (kTogether * strips) * kTogether, together = min(kTogether, bands - first);
      const int rest = task - first * strips;
      body(((first + rest % together) * kCluster + static_cast<int>(blockIdx.x % kCluster)) * height,
           rest / together * strip_width, turn);
    }
  }

  CUtensorMap left, right;
  int rows, width, strip_width, steps, height, bands, strips;
};

template <bool kBackward>
__device__ void load(const Tiles& p, Shared& shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  constexpr int kShare = kColumns / kSide / kCluster;
  unsigned count = 0;
  p.for_tiles([&](int top, int left, int) {
    for (int depth = 0; depth < p.steps * kSide; depth += kSide, ++count) {
      Shared::Stage& stage = shared.stages[count % kStages];
      auto* barrier = reinterpret_cast<uint64_t*>(&shared.loaded[count % kStages]);
      shared.used[count % kStages].wait((count / kStages + 1) % 2);
      shared.loaded[count % kStages].arrive_and_expect_tx(sizeof(stage));
      for (int i = 0; i < kRows / kSide; ++i)
        cute::SM90_TMA_LOAD_2D::copy(&p.left, barrier, kHint, &stage.left[i], depth, top + i * kSide);
      for (int i = 0; i < kShare; ++i) {
        const int panel = blockIdx.x % kCluster * kShare + i;
        const int column = left + panel * kSide % p.strip_width + panel * kSide / p.strip_width * p.width;
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.right, barrier, (1 << kCluster) - 1, kHint, &stage.right[panel],
                                               kBackward ? column : depth, kBackward ? depth : column);
      }
    }
  });
}

/// Tells wgmma where a matrix is. Addresses and strides count 16 bytes.
__device__ inline uint64_t descriptor(const Panel* first) {
  cute::GmmaDescriptor layout;
  layout.bitfield.leading_byte_offset_ = sizeof(Panel) >> 4;
  layout.bitfield.stride_byte_offset_ = 8 * kSide * 2 >> 4;
  layout.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
  return layout.desc_ | (cute::cast_smem_ptr_to_uint(first) & 0x3ffff) >> 4;
}

template <class T, bool kBackward>
__device__ void multiply(const Tiles& p, Shared& shared, int warp) {
  constexpr auto kOfWeight = kBackward ? gmma::Major::MN : gmma::Major::K;
  using Mma = std::conditional_t<std::is_same_v<T, __half>, gmma::MMA_64x128x16_F32F16F16_SS<gmma::Major::K, kOfWeight>,
                                 gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, kOfWeight>>;
  const int lane = threadIdx.x % kWarp;
  unsigned count = 0;
  p.for_tiles([&](int, int, int turn) {
    float sums[kColumns / 2];
    for (int step = 0; step < p.steps; ++step, ++count) {
      const Shared::Stage& stage = shared.stages[count % kStages];
      const uint64_t left = descriptor(&stage.left[warp / 4]), right = descriptor(stage.right);
      shared.loaded[count % kStages].wait(count / kStages % 2);
      cute::warpgroup_arrive();
#pragma unroll
      for (int depth = 0; depth < kSide; depth += 16) {
        // ptxas refuses one instruction for all the columns, since a thread starts with fewer registers than that
        // takes.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int elements = half * 2 * kSide * kSide + depth * (kBackward ? kSide : 1);
          [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
            Mma::fma(left + depth / kPack, right + elements / kPack, sums[half * kColumns / 4 + kIndex]...,
                     step + depth > 0 ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
          }(std::make_integer_sequence<int, kColumns / 4>());
        }
      }
      cute::warpgroup_commit_batch();
      // The other group keeps the tensor cores busy meanwhile, and the stage is free a step sooner.
      cute::warpgroup_wait<0>();
      shared.used[count % kStages].arrive(lane, lane < kCluster);
    }
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    shared.read.wait((turn + 1) % 2);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 8) {
      const auto word = [&](int at) {
        if constexpr (std::is_same_v<T, __half>)
          return __builtin_bit_cast(uint32_t, __half2_raw(__floats2half2_rn(sums[at], sums[at + 1])));
        else
          return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(sums[at], sums[at + 1])));
      };
      cute::SM90_U32x4_STSM_N::copy(
          word(i), word(i + 2), word(i + 4), word(i + 6),
          reinterpret_cast<cute::uint128_t&>(shared.tile[warp * 16 + lane % 16][i / 4 + lane / 16]));
    }
    shared.written.arrive();
  });
}

template <class T>
__device__ Pack<float, kPack> unpacked(uint4 word) {
  auto values = load_pack<kPack>(reinterpret_cast<const T*>(&word));
  // For bf16, that would take two instructions for every other element.
  for (int i = 0; i < kPack && std::is_same_v<T, __nv_bfloat16>; ++i) {
    const uint32_t pair = reinterpret_cast<const uint32_t*>(&word)[i / 2];
    values[i] = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  }
  return values;
}

/// The epilogue is a Tiles. For each of them, its run(shared, warp) waits on `written` and then arrives at `read`.
template <class T, bool kBackward, class Epilogue>
__global__ void __cluster_dims__(kCluster) __launch_bounds__(kBlock, 1)
    overlapped_product_kernel(const __grid_constant__ Epilogue p) {
  extern __shared__ __align__(1024) uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i) shared.loaded[i].init(1), shared.used[i].init(kCluster * kProductWarps);
    shared.written.init(kProductWarps * kWarp), shared.read.init(kEpilogueWarps * kWarp);
    cutlass::arch::fence_barrier_init();
    cute::prefetch_tma_descriptor(&p.left), cute::prefetch_tma_descriptor(&p.right);
  }
  cute::cluster_sync();
  wait_for_earlier_kernels();
  if (p.is_needless()) return;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
  if (warp < kProductWarps) {
    cutlass::arch::warpgroup_reg_alloc<160>();
    multiply<T, kBackward>(p, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<96>();
    if (warp < kProductWarps + kEpilogueWarps)
      p.run(shared, warp - kProductWarps);
    else if (threadIdx.x % kWarp == 0)
      load<kBackward>(p, shared);
  }
  __syncwarp();
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

/// x times the weight in backward, and otherwise times its transpose.
template <class T, bool kBackward, class Epilogue>
void launch_product(const Epilogue& p) {
  const auto kernel = overlapped_product_kernel<T, kBackward, Epilogue>;
  const int clusters = std::min(p.bands * p.strips, multiprocessor_count() / kCluster);
  allow_shared_memory(reinterpret_cast<const void*>(kernel), sizeof(Shared));
  launch_early(kernel, Grid(kCluster * clusters, kBlock, sizeof(Shared)), p);
}

}  // namespace lacuna::detail::cuda::overlapped
