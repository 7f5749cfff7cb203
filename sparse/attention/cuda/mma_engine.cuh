#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "lacuna/sparse/attention/cuda/tile_parts.cuh"

namespace lacuna::detail::cuda {

/// Tiles of 16 or 32 on any GPU from sm_80: all threads load with cp.async, and each warp multiplies with mma.sync.
template <class T, int kTileSize, int kColumns, TilePass kWhich>
class MmaEngine {
 public:
  using Element = T;
  static constexpr int kTile = kTileSize, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;
  static constexpr bool kStagesBiases = false;
  static constexpr int most_registers(Variant variant) {
    if (kWidth > 64 && kTile == 32 && kPass == TilePass::forward && variant == Variant::plain) return 168;
    return kWidth > 64 || variant == Variant::general ? 255 : kPass == TilePass::keys ? 168 : 128;
  }

  struct Sources {
    explicit Sources(const TileLaunch&) {}
  };

  static int shared_bytes(const TileLaunch&) { return kStages * sizeof(Stage); }

  __device__ MmaEngine(const Sources&, const TileLaunch& launch, const Band<kTile>& band)
      : launch_(launch), band_(band) {
    extern __shared__ __align__(128) uint4 shared[];
    stages_ = reinterpret_cast<Stage*>(shared);
    if (band.count == 0) return;
    const int row = threadIdx.x / kPacks, column = threadIdx.x % kPacks * 8;
#pragma unroll
    for (int which = 0; which < 2; ++which)
      streamed_[which] = launch.streamed[which].template row<T>(band.head, row) + column;
    next_left_ = band.left(0);
    for (int step = 0; step < kStages - 1; ++step) load_stage(step);
#pragma unroll
    for (int which = 0; which < kOwnCount; ++which) load_own(own_[which], launch.own[which]);
  }

  /// The barrier both publishes this step's stage, and frees the last step's for the next load.
  __device__ void acquire(int step) {
    cute::cp_async_wait<kStages - 2>();
    __syncthreads();
    load_stage(step + kStages - 1);
    stage_ = stages_ + step % kStages;
  }
  __device__ void refill(int /*step*/) {}
  __device__ void skip(int /*step*/) {}

  /// out = own[which] streamed[which]^T
  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    out = {};
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int depth = 0; depth < kWidth / 8; depth += 2) {
      std::uint32_t b[4];
#pragma unroll
      for (int column = 0; column < kTile; column += 16) {
        load_matrices<cute::SM75_U32x4_LDSM_N>(
            b, stage_->rows[which](column + lane / 16 * 8 + lane % 8, depth + lane / 8 % 2));
        multiply_16(out.values + column / 2, own_[which].words + 2 * depth, b);
      }
    }
  }

  /// out += left streamed[which]
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int depth = 0; depth < kTile; depth += 16) {
#pragma unroll
      for (int column = 0; column < kWidth; column += 16) {
        std::uint32_t b[4];
        load_matrices<cute::SM75_U16x8_LDSM_T>(b, stage_->rows[which](depth + lane % 16, column / 8 + lane / 16));
        multiply_16(out.values + column / 2, left.words + depth / 4, b);
      }
    }
  }

  template <int kStillRunning = 0, class... Fragments>
  __device__ void wait(Fragments&...) const {}

  __device__ const QueryRecord* records() const { return stage_->records; }

 private:
  /// Tiles of 32 gain more from room for further blocks than from a third stage.
  static constexpr int kStages = kTile == 32 ? 2 : 3, kPacks = kWidth / 8;
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;

  /// Swizzled, so that the same pack of eight rows lies in different banks, and a row still fills whole lines.
  struct Rows {
    __device__ uint4& operator()(int row, int pack) { return packs[row][pack ^ (kPacks < 8 ? row / 2 % 4 : row % 8)]; }

    alignas(128) uint4 packs[kTile][kPacks];
  };
  struct Stage {
    Rows rows[2];
    QueryRecord records[kPass == TilePass::keys ? kTile : 1];
  };
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  /// A warp's own rows stay in registers: shared memory is what limits the warps that hide the latency of the loads.
  __device__ void load_own(Rounded<T, kWidth>& to, const Heads& from) const {
#pragma unroll
    for (int word = 0; word < kWidth / 4; ++word) {
      const int64_t row = band_.row(word % 2);
      const int column = word / 2 * 8 + Fragment<kWidth>::first_column();
      to.words[word] = row < from.rows && column < from.width
                           ? *reinterpret_cast<const std::uint32_t*>(from.row<T>(band_.head, row) + column)
                           : 0;
    }
  }

  /// What lies outside the matrix arrives as zeros. `own_pack` is this thread's in the first tile.
  __device__ static void load_rows(Rows& to, const Heads& from, const T* own_pack, int first) {
    const int pack = threadIdx.x % kPacks, row = threadIdx.x / kPacks, apart = blockDim.x / kPacks;
    const int available = pack * 8 < from.width ? static_cast<int>(from.rows) - first : 0;
    const T* source = own_pack + first * from.row_stride;
#pragma unroll
    for (int turn = 0; turn < kPacks / 2; ++turn, source += apart * from.row_stride) {
      const int at = row + turn * apart;
      if (at < kTile)
        Copy::copy(*reinterpret_cast<const uint4*>(at < available ? source : from.data), to(at, pack), at < available);
    }
  }

  __device__ void load_stage(int step) {
    if (step < band_.count) {
      Stage& stage = stages_[step % kStages];
      const int left = next_left_;
      next_left_ = band_.left(min(step + 1, band_.count - 1));
#pragma unroll
      for (int which = 0; which < 2; ++which)
        load_rows(stage.rows[which], launch_.streamed[which], streamed_[which], left);
      if (kPass == TilePass::keys && threadIdx.x < kTile) {
        const QueryRecord& record = launch_.records[band_.head.flat * launch_.padded_queries + left + threadIdx.x];
        Copy::copy(reinterpret_cast<const uint4&>(record), reinterpret_cast<uint4&>(stage.records[threadIdx.x]), true);
      }
    }
    cute::cp_async_fence();
  }

  template <class Load>
  __device__ static void load_matrices(std::uint32_t (&to)[4], const uint4& from) {
    Load::copy(reinterpret_cast<const cute::uint128_t&>(from), to[0], to[1], to[2], to[3]);
  }

  /// c [16, 16] += a [16, 16] b [16, 16]
  __device__ static void multiply_16(float* c, const std::uint32_t* a, const std::uint32_t* b) {
    using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
    Mma::fma(c[4], c[5], c[6], c[7], a[0], a[1], a[2], a[3], b[2], b[3], c[4], c[5], c[6], c[7]);
  }

  const TileLaunch& launch_;
  const Band<kTile> band_;  // A reference into the worker would keep both out of registers.
  Stage* stages_;
  Stage* stage_;

  int next_left_;
  Rounded<T, kWidth> own_[kOwnCount];
  const T* streamed_[2];
};

}  // namespace lacuna::detail::cuda
