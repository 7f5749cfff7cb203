// An MLP's activation takes as long as the product beside it, because the hidden layer is so large. Here they overlap.
//
// One block stays on each multiprocessor. Two groups of warps multiply a tile of 128 x 256, leave it in shared memory,
// and go on to the next, while seven other warps apply the activation and one loads. Two blocks that lie above each
// other share the loads of the weight.

#include <cuda_pipeline_primitives.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "lacuna/ops/detail/bent_product.h"
#include "lacuna/tensor/cuda/early_launch.cuh"
#include "lacuna/tensor/cuda/tensor_map.h"

namespace lacuna::detail {
namespace {

using namespace cuda;
namespace gmma = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kSide = 64, kRows = 128, kColumns = 256, kStages = 3, kCluster = 2, kComing = 4, kPack = 8;
constexpr int kProductWarps = 8, kBendWarps = 7, kBlock = (kProductWarps + kBendWarps + 1) * kWarp;

struct alignas(1024) Panel {
  std::uint16_t elements[kSide * kSide];
};

struct Shared {
  struct Stage {
    Panel left[kRows / kSide], right[kColumns / kSide];
  } stages[kStages];
  uint4 tile[kRows][kColumns / kPack + 1];   // The spare pack spreads a column over the banks.
  uint4 coming[kBendWarps][kComing][kWarp];  // Rows of the hidden layer, on their way to a warp in backward.
  Barrier loaded[kStages], used[kStages], written, read;
};

template <class T>
struct Problem {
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
  T *hidden, *hidden_grad, *activated;
  const T* bias;
  float* parts;
  int rows, width, steps, height, bands, strips;
  int strip_width;  ///< Of `activated`. In a gated forward pass, a tile has half as many gates, and their values.
  Formula activation;
  bool is_gated;
};

template <class T, bool kBackward>
__device__ void load(const Problem<T>& p, Shared& shared) {
  constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  constexpr int kShare = kColumns / kSide / kCluster;
  unsigned count = 0;
  p.for_tiles([&](int top, int left, int) {
    for (int depth = 0; depth < p.steps * kSide; depth += kSide, ++count) {
      Shared::Stage& stage = shared.stages[count % kStages];
      auto* barrier = reinterpret_cast<std::uint64_t*>(&shared.loaded[count % kStages]);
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
__device__ std::uint64_t descriptor(const Panel* first) {
  cute::GmmaDescriptor layout;
  layout.bitfield.leading_byte_offset_ = sizeof(Panel) >> 4;
  layout.bitfield.stride_byte_offset_ = 8 * kSide * 2 >> 4;
  layout.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
  return layout.desc_ | (cute::cast_smem_ptr_to_uint(first) & 0x3ffff) >> 4;
}

template <class T, bool kBackward>
__device__ void multiply(const Problem<T>& p, Shared& shared, int warp) {
  constexpr auto kOfWeight = kBackward ? gmma::Major::MN : gmma::Major::K;
  using Mma = std::conditional_t<std::is_same_v<T, __half>, gmma::MMA_64x128x16_F32F16F16_SS<gmma::Major::K, kOfWeight>,
                                 gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, kOfWeight>>;
  const int lane = threadIdx.x % kWarp;
  unsigned count = 0;
  p.for_tiles([&](int, int, int turn) {
    float sums[kColumns / 2];
    for (int step = 0; step < p.steps; ++step, ++count) {
      const Shared::Stage& stage = shared.stages[count % kStages];
      const std::uint64_t left = descriptor(&stage.left[warp / 4]), right = descriptor(stage.right);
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
          return __builtin_bit_cast(std::uint32_t, __half2_raw(__floats2half2_rn(sums[at], sums[at + 1])));
        else
          return __builtin_bit_cast(std::uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(sums[at], sums[at + 1])));
      };
      cute::SM90_U32x4_STSM_N::copy(
          word(i), word(i + 2), word(i + 4), word(i + 6),
          reinterpret_cast<cute::uint128_t&>(shared.tile[warp * 16 + lane % 16][i / 4 + lane / 16]));
    }
    shared.written.arrive();
  });
}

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

template <class T>
__device__ Pack<float, kPack> unpacked(uint4 word) {
  auto values = load_pack<kPack>(reinterpret_cast<const T*>(&word));
  // For bf16, that would take two instructions for every other element.
  for (int i = 0; i < kPack && std::is_same_v<T, __nv_bfloat16>; ++i) {
    const std::uint32_t pair = reinterpret_cast<const std::uint32_t*>(&word)[i / 2];
    values[i] = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  }
  return values;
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
    for (int row = warp * kHalves + threadIdx.x % kWarp / kLanes; row < rows; row += kBendWarps * kHalves) {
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
      const int row = warp + step * kBendWarps;
      for (int half = 0; half < kHalves && row < rows; ++half)
        __pipeline_memcpy_async(&slot(step, half), p.hidden + place(row, half), sizeof(uint4));
      __pipeline_commit();
    };
    for (int step = 0; step < kAhead; ++step) fetch(step);
    Pack<float, kPack> sums{};
    shared.written.wait(turn % 2);
#pragma unroll 1
    for (int step = 0, row = warp; row < rows; ++step, row += kBendWarps) {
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
      store_pack(p.parts + int64_t{top / p.height * kBendWarps + warp} * p.width + column, sums);
  });
}

template <class T, bool kBackward>
__global__ void __cluster_dims__(kCluster) __launch_bounds__(kBlock, 1)
    bent_product_kernel(const __grid_constant__ Problem<T> p) {
  extern __shared__ __align__(1024) uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i) shared.loaded[i].init(1), shared.used[i].init(kCluster * kProductWarps);
    shared.written.init(kProductWarps * kWarp), shared.read.init(kBendWarps * kWarp);
    cutlass::arch::fence_barrier_init();
    cute::prefetch_tma_descriptor(&p.left), cute::prefetch_tma_descriptor(&p.right);
  }
  cute::cluster_sync();
  wait_for_earlier_kernels();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
  if (warp < kProductWarps) {
    cutlass::arch::warpgroup_reg_alloc<160>();
    multiply<T, kBackward>(p, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<96>();
    const auto bend = [&]<Formula kActivation, Formula kSlope>() {
      const int own = warp - kProductWarps;
      if constexpr (kBackward)
        p.is_gated ? bend_backward<T, kActivation, kSlope, true>(p, shared, own)
                   : bend_backward<T, kActivation, kSlope, false>(p, shared, own);
      else
        p.is_gated ? bend_forward<T, kActivation, true>(p, shared, own)
                   : bend_forward<T, kActivation, false>(p, shared, own);
    };
    if (warp == kProductWarps + kBendWarps) {
      if (threadIdx.x % kWarp == 0) load<T, kBackward>(p, shared);
    } else if (p.activation == Formula::gelu) {
      bend.template operator()<Formula::gelu, Formula::gelu_backward>();
    } else if (p.activation == Formula::gelu_tanh) {
      bend.template operator()<Formula::gelu_tanh, Formula::gelu_tanh_backward>();
    } else {
      bend.template operator()<Formula::silu, Formula::silu_backward>();
    }
  }
  __syncwarp();
  cute::cluster_sync();  // The other block may still signal this one's barriers.
}

template <bool kBackward>
Buffer run(const BentProduct& product, const RawArray& bias, const RawArray& hidden_grad, bool sums_rows) {
  const auto map = [](const RawArray& x) {
    const auto rows = static_cast<cuuint64_t>(x.size(0)), columns = static_cast<cuuint64_t>(x.size(1));
    return tensor_map(x.data_ptr(), {columns, rows}, {2 * columns}, kSide, kSide);
  };
  const auto over = [](int64_t a, int64_t b) { return static_cast<int>(ceil_div(a, b)); };
  const auto rows = static_cast<int>(product.left.size(0)), width = static_cast<int>(product.width);
  const bool is_gated = product.hidden.size(1) > width;
  const int strip_width = is_gated && !kBackward ? kColumns / 2 : kColumns, strips = over(width, strip_width);
  // Tiles use as few of their rows as takes no further turn, so that no block idles in the last.
  const int clusters = multiprocessor_count() / kCluster, turns = over(over(rows, kRows * kCluster) * strips, clusters);
  const int height = over(rows, turns * clusters / strips * kCluster), bands = over(rows, height * kCluster);
  const Buffer parts = sums_rows ? Buffer({over(rows, height) * kBendWarps, width}, DType::f32, device()) : Buffer();
  const Grid grid(kCluster * std::min(bands * strips, clusters), kBlock, sizeof(Shared));
  with_float_type(product.left.dtype(), [&]<class T>() {
    if constexpr (kIsHalf<T>) {
      allow_shared_memory(reinterpret_cast<const void*>(bent_product_kernel<T, kBackward>), grid.shared_bytes);
      launch_early(bent_product_kernel<T, kBackward>, grid,
                   Problem<T>{map(product.left), map(product.weight), elements<T>(product.hidden),
                              elements<T>(hidden_grad), elements<T>(product.activated), elements<T>(bias),
                              elements<float>(parts), rows, width, over(product.left.size(1), kSide), height, bands,
                              strips, strip_width, product.activation, is_gated});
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
