#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "lacuna/sparse/attention/cuda/ampere/mma_products.cuh"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"

namespace lacuna::detail::cuda {

/// The half of an engine that loads, on any GPU from sm_80: all threads copy the streamed tiles with cp.async.
template <class T, int kTileSize, int kColumns, TilePass kWhich>
class CopiedStages {
 public:
  using Element = T;
  static constexpr int kTile = kTileSize, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;
  static constexpr bool kRunsOn = false, kWorksInPlace = false;

  struct Sources {
    explicit Sources(const TileLaunch&) {}
  };

  /// The barrier both publishes this step's stage, and frees the last step's for the next load.
  __device__ void acquire(int step, int /*left*/) {
    if constexpr (kStages == 1) __syncthreads(), load_stage(step);
    cute::cp_async_wait<std::max(kStages - 2, 0)>();
    __syncthreads();
    if constexpr (kStages > 1) load_stage(step + kStages - 1);
    stage_ = stages() + step % kStages;
  }
  __device__ void refill(int /*step*/) {}

  template <int kStillRunning = 0, class... Fragments>
  __device__ static void wait(Fragments&...) {}

  __device__ const RecordStrip* records() const { return stage_->records; }

 protected:
  /// Tiles of 32 gain more from room for further blocks than from a third stage, and wide float32 even than from a
  /// second.
  static constexpr int kStages = kWidth * sizeof(T) > 256 ? 1
                                 : kTile == 32            ? 2
                                                          : 3,
                       kPerPack = 16 / sizeof(T), kPacks = kWidth / kPerPack;
  static constexpr int kLanesOnRow = kStages == 1 ? 8 : kPacks;
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;

  using Rows = SharedRows<T, kTile, kWidth>;
  struct Stage {
    Rows rows[2];
    RecordStrip records[kPass == TilePass::keys ? kTile / kStripRows : 1];
  };

  __device__ CopiedStages(const TileLaunch& launch, const Band<kTile>& band) : launch_(launch), band_(band) {}

  __device__ static Stage* stages() {
    extern __shared__ __align__(128) uint4 shared[];
    return reinterpret_cast<Stage*>(shared);
  }

  /// Any copies that have been begun arrive with the first stage.
  __device__ void start() {
#pragma unroll
    for (int which = 0; which < 2; ++which) streamed_[which] = own_pack(launch_.streamed[which]);
    next_left_ = band_.left(0);
    for (int step = 0; step < kStages - 1; ++step) load_stage(step);
  }

  /// This thread's in the first tile.
  __device__ const T* own_pack(const Heads& from) const {
    return from.row<T>(band_.head, threadIdx.x / kLanesOnRow) + threadIdx.x % kLanesOnRow * kPerPack;
  }

  /// What lies outside the matrix arrives as zeros, but wide rows end with their last line of the cache.
  __device__ static void load_rows(Rows& to, const Heads& from, const T* own_pack, int first) {
    const int pack = threadIdx.x % kLanesOnRow, row = threadIdx.x / kLanesOnRow, apart = blockDim.x / kLanesOnRow;
    const int available = pack * kPerPack < from.width ? static_cast<int>(from.rows) - first : 0;
    const T* source = own_pack + first * from.row_stride;
#pragma unroll
    for (int turn = 0; turn < kLanesOnRow / 2; ++turn, source += apart * from.row_stride) {
      const int at = row + turn * apart, packs = static_cast<int>(from.width) / kPerPack;
      if (at >= kTile) continue;
      const auto* own = reinterpret_cast<const uint4*>(at < available ? source : from.data);
      Copy::copy(*own, to(at, pack), at < available);
#pragma unroll
      for (int more = kLanesOnRow; more < kPacks; more += kLanesOnRow) {
        if (more < packs) Copy::copy(own[more], (&to(at, pack))[more], at < available && pack + more < packs);
      }
    }
  }

  const TileLaunch& launch_;
  const Band<kTile> band_;  // A reference into the worker would keep both out of registers.
  Stage* stage_;

 private:
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  __device__ void load_stage(int step) {
    if (step < band_.count) {
      Stage& stage = stages()[step % kStages];
      const int left = next_left_;
      next_left_ = band_.left(min(step + 1, band_.count - 1));
      const auto load = [&](int row, int64_t further_heads) {
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const Heads& from = launch_.streamed[which];
          load_rows(stage.rows[which], from, streamed_[which] + further_heads * from.head_stride, row);
        }
      };
      // Small tiles feel every instruction here, so folds have a copy of their own.
      if (owns_keys(kPass) && launch_.folds > 1) {
        Head further{};
        const int row = launch_.unfold(further, left);
        load(row, further.query);
      } else {
        load(left, 0);
      }
      if (kPass == TilePass::keys && threadIdx.x < kTile) {
        Copy::copy(reinterpret_cast<const uint4*>(records_at(launch_, band_.head, left))[threadIdx.x],
                   reinterpret_cast<uint4*>(stage.records)[threadIdx.x], true);
      }
    }
    cute::cp_async_fence();
  }

  int next_left_;
  const T* streamed_[2];
};

}  // namespace lacuna::detail::cuda
