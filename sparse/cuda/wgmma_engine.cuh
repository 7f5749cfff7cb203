#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "lacuna/sparse/cuda/tensor_map.h"
#include "lacuna/sparse/cuda/tile_parts.cuh"

namespace lacuna::detail::cuda {

namespace gmma = cute::SM90::GMMA;

/// Tiles of 64 on Hopper: the copy engine (TMA) loads, and each group of four warps multiplies with wgmma.
/// There is no producer warp. Whichever warp is the last to finish with a stage refills it, so none waits for another.
template <class T, int kColumns, TilePass kWhich>
class WgmmaEngine {
 public:
  using Element = T;
  static constexpr int kTile = 64, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;

  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;

  /// 128 registers let four groups share a multiprocessor, and 168 three: one's softmax hides in the others' products.
  static constexpr int most_registers(bool extras) {
    if (kPass == TilePass::keys) return kWidth <= 64 && !extras ? 168 : 255;
    return kWidth <= 64 || (kPass == TilePass::forward && !extras) ? 128 : extras ? 255 : 168;
  }

  struct Sources {
    explicit Sources(const TileLaunch& launch) {
      for (int which = 0; which < kOwnCount; ++which) own[which] = tensor_map(launch.own[which]);
      for (int which = 0; which < 2; ++which) streamed[which] = tensor_map(launch.streamed[which]);
    }

    CUtensorMap own[kOwnCount], streamed[2];
  };

  static int shared_bytes(int groups) { return sizeof(Shared) + groups * kOwnCount * sizeof(Matrix); }

  __device__ WgmmaEngine(const Sources& sources, const TileLaunch& launch, const Band<kTile>& band)
      : sources_(sources), launch_(launch), band_(band) {
    if (band.count == 0) return;
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        cute::initialize_barrier(shared().loaded[stage]);
        shared().finished[stage] = 0;
      }
      cute::tma_store_fence();  // Shows the barriers to the copy engine.
      for (int step = 0; step < min(kStages, band.count); ++step) load_stage(step, band.left(step));
    }
    __syncthreads();
  }

  __device__ void acquire(int step) {
    stage_ = step % kStages;
    next_left_ = step > 0 && step - 1 + kStages < band_.count ? band_.left(step - 1 + kStages) : -1;
    cute::wait_barrier(shared().loaded[stage_], step / kStages % 2);
  }

  /// Gives up the stage of the step before. It is called while this step's products run, which hides its latency.
  __device__ void refill(int step) {
    if (next_left_ < 0) return;
    if constexpr (kPass == TilePass::keys) {
      // Ordinary reads of the records need a barrier before the load. This pass has one group, so it costs little.
      __syncthreads();
      if (threadIdx.x == 0) load_stage(step - 1 + kStages, next_left_);
    } else {
      const unsigned last = blockDim.x / kWarp - 1;
      __syncwarp();
      if (threadIdx.x % kWarp == 0 && atomicInc(&shared().finished[(step - 1) % kStages], last) == last) {
        load_stage(step - 1 + kStages, next_left_);
      }
    }
    __syncwarp();
  }

  /// Starts out = own[which] streamed[which]^T.
  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    using Mma = std::conditional_t<kIsF16, gmma::MMA_64x64x16_F32F16F16_SS<kAlongDepth, kAlongDepth>,
                                   gmma::MMA_64x64x16_F32BF16BF16_SS<kAlongDepth, kAlongDepth>>;
    const std::uint64_t a = descriptor(own(band_.group(), which)), b = descriptor(shared().streamed[stage_][which]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kWidth; depth += 16) {
      const int advance = (depth / kPanelSide * sizeof(Panel) + depth % kPanelSide * sizeof(T)) >> 4;
      with_registers(out, [&](auto&... sums) {
        Mma::fma(a + advance, b + advance, sums..., depth == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
      });
    }
    cute::warpgroup_commit_batch();
  }

  /// Starts out += left streamed[which].
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    const std::uint64_t b = descriptor(shared().streamed[stage_][which]);
    pin(out);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kTile; depth += 16) {
      const std::uint32_t* a = left.words + depth / 4;
      const int advance = depth * kPanelSide * sizeof(T) >> 4;
      with_registers(out,
                     [&](auto&... sums) { decltype(wide_mma())::fma(a[0], a[1], a[2], a[3], b + advance, sums...); });
    }
    cute::warpgroup_commit_batch();
  }

  /// Waits for all but the last few products that were started. They wrote these.
  template <int kStillRunning = 0, class... Fragments>
  __device__ void wait(Fragments&... results) const {
    cute::warpgroup_wait<kStillRunning>();
    (pin(results), ...);
  }

  __device__ const QueryRecord* records() const { return shared().records[stage_]; }

 private:
  static constexpr int kStages =
      kWidth <= 64 && kPass != TilePass::queries ? 3 : 2;  // What leaves room for the most groups.
  static constexpr int kPanels = (kWidth + kPanelSide - 1) / kPanelSide;
  static constexpr bool kIsF16 = std::is_same_v<T, __half>;
  static constexpr auto kAlongDepth = gmma::Major::K, kAcross = gmma::Major::MN;

  /// The swizzle repeats every 8 rows of 128 bytes, and must start at such a boundary.
  struct alignas(1024) Panel {
    T elements[kPanelSide * kPanelSide];
  };
  using Matrix = Panel[kPanels];

  /// The groups' own matrices follow it.
  struct Shared {
    Matrix streamed[kStages][2];
    QueryRecord records[kStages][kPass == TilePass::keys ? kTile : 1];
    std::uint64_t loaded[kStages];
    unsigned finished[kStages];  // Counts warps.
  };

  __device__ static Shared& shared() {
    extern __shared__ __align__(1024) uint4 aligned_shared[];
    return *reinterpret_cast<Shared*>(aligned_shared);
  }
  __device__ static Matrix& own(int group, int which) {
    return reinterpret_cast<Matrix*>(&shared() + 1)[group * kOwnCount + which];
  }

  __device__ void load_matrix(Matrix& to, const CUtensorMap& map, const Heads& array, int row,
                              std::uint64_t& barrier) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, &barrier, static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   &to[panel], panel * kPanelSide, row, static_cast<int>(array.own(band_.head)),
                                   static_cast<int>(band_.head.batch));
    }
  }

  /// The own matrices arrive with the first stage.
  __device__ void load_stage(int step, int left) const {
    constexpr int kRecordBytes = kPass == TilePass::keys ? kTile * sizeof(QueryRecord) : 0;
    const int stage = step % kStages, own_groups = step == 0 ? launch_.lists.groups : 0;
    std::uint64_t& barrier = shared().loaded[stage];
    cute::set_barrier_transaction_bytes(barrier, (2 + own_groups * kOwnCount) * sizeof(Matrix) + kRecordBytes);
    for (int group = 0; group < own_groups; ++group) {
      for (int which = 0; which < kOwnCount; ++which)
        load_matrix(own(group, which), sources_.own[which], launch_.own[which], band_.top + group * kTile, barrier);
    }
    for (int which = 0; which < 2; ++which)
      load_matrix(shared().streamed[stage][which], sources_.streamed[which], launch_.streamed[which], left, barrier);
    if constexpr (kRecordBytes > 0) {
      cute::SM90_BULK_COPY_G2S::copy(launch_.records + band_.head.flat * launch_.padded_queries + left, &barrier,
                                     shared().records[stage], kRecordBytes);
    }
  }

  /// Tells wgmma where a matrix is. Addresses and strides count 16 bytes.
  __device__ static std::uint64_t descriptor(const Matrix& matrix) {
    cute::GmmaDescriptor layout;
    layout.bitfield.leading_byte_offset_ = sizeof(Panel) >> 4;
    layout.bitfield.stride_byte_offset_ = 8 * kPanelSide * sizeof(T) >> 4;
    layout.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
    return layout.desc_ | (cute::cast_smem_ptr_to_uint(&matrix) & 0x3ffff) >> 4;
  }

  __device__ static auto wide_mma() {
    if constexpr (kWidth == 32) {
      return std::conditional_t<kIsF16, gmma::MMA_64x32x16_F32F16F16_RS<kAlongDepth, kAcross>,
                                gmma::MMA_64x32x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else if constexpr (kWidth == 64) {
      return std::conditional_t<kIsF16, gmma::MMA_64x64x16_F32F16F16_RS<kAlongDepth, kAcross>,
                                gmma::MMA_64x64x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else {
      return std::conditional_t<kIsF16, gmma::MMA_64x128x16_F32F16F16_RS<kAlongDepth, kAcross>,
                                gmma::MMA_64x128x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    }
  }

  template <int kCount, class Body>
  __device__ static void with_registers(Fragment<kCount>& fragment, const Body& body) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      body(fragment.values[kIndex]...);
    }(std::make_integer_sequence<int, kCount / 2>());
  }

  /// Keeps the compiler from moving a use of these registers to where a product in flight owns them.
  template <int kCount>
  __device__ static void pin(Fragment<kCount>& fragment) {
    fragment.for_each([](float& value, int, int, int) { cute::warpgroup_fence_operand(value); });
  }

  const Sources& sources_;
  const TileLaunch& launch_;
  const Band<kTile> band_;  // A reference into the worker would keep both out of registers.
  int stage_, next_left_;
};

}  // namespace lacuna::detail::cuda
