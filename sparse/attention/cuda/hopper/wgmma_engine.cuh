#pragma once

#include "lacuna/sparse/attention/cuda/hopper/wgmma.cuh"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"

namespace lacuna::detail::cuda {

/// Tiles of 64 on Hopper, with a group of four warps for each row of tiles.
/// There is no producer warp. Whichever warp is the last to finish with a stage refills it, so none waits for another.
template <class T, int kColumns, TilePass kWhich>
class WgmmaEngine : public Wgmma<T, kColumns> {
  using Ops = Wgmma<T, kColumns>;
  using Matrix = typename Ops::Matrix;

 public:
  using Element = T;
  static constexpr int kTile = 64, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;
  static constexpr bool kWorksInPlace = true;
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;
  using Sources = TileSources<kOwnCount, kWidth>;

  /// 128 registers let four groups share a multiprocessor, and 168 three: one's softmax hides in the others' products.
  static constexpr int most_registers(Variant variant) {
    const bool is_plain = variant == Variant::plain, reads_biases = variant >= Variant::general;
    if (kWidth > kWidestTile || (kWidth > 64 && reads_biases)) return 255;
    if (kPass == TilePass::forward || (kWidth <= 32 && is_plain)) return 128;
    if (kPass == TilePass::keys) return kWidth <= 32 || (kWidth <= 64 && is_plain) ? 168 : 255;
    return (kWidth <= 64 && is_plain) || (kWidth <= 32 && !reads_biases) ? 128 : 168;
  }

  static int shared_bytes(const TileLaunch& launch) {
    return sizeof(Shared) + launch.lists.groups * kOwnCount * sizeof(Matrix);
  }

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

  __device__ void acquire(int step, int /*left*/) {
    stage_ = step % kStages;
    cute::wait_barrier(shared().loaded[stage_], step / kStages % 2);
  }

  /// Gives up the stage of the step before. It is called while this step's products run, which hides its latency.
  __device__ void refill(int step) {
    if (step == 0 || step - 1 + kStages >= band_.count) return;
    const int left = band_.left(step - 1 + kStages);
    if constexpr (kPass == TilePass::keys) {
      // Ordinary reads of the records need a barrier before the load. This pass has one group, so it costs little.
      __syncthreads();
      if (threadIdx.x == 0) load_stage(step - 1 + kStages, left);
    } else {
      const unsigned last = blockDim.x / kWarp - 1;
      __syncwarp();
      if (threadIdx.x % kWarp == 0 && atomicInc(&shared().finished[(step - 1) % kStages], last) == last) {
        load_stage(step - 1 + kStages, left);
      }
    }
    __syncwarp();
  }

  /// Starts out = own[which] streamed[which]^T.
  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    Ops::multiply(out, own(band_.group(), which), shared().streamed[stage_][which]);
  }

  /// Starts out += left streamed[which].
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    Ops::add_product(out, left, shared().streamed[stage_][which]);
  }

  __device__ const RecordStrip* records() const { return shared().records[stage_]; }

 private:
  /// What leaves room for the most groups.
  static constexpr int kStages = kWidth <= 64 && kPass != TilePass::queries ? 3 : 2;

  /// The groups' own matrices follow it.
  struct Shared {
    Matrix streamed[kStages][2];
    RecordStrip records[kStages][kPass == TilePass::keys ? kTile / kStripRows : 1];
    uint64_t loaded[kStages];
    unsigned finished[kStages];  // Counts warps.
  };

  __device__ static Shared& shared() { return Ops::template shared_as<Shared>(); }
  __device__ static Matrix& own(int group, int which) {
    return reinterpret_cast<Matrix*>(&shared() + 1)[group * kOwnCount + which];
  }

  /// The own matrices arrive with the first stage.
  __device__ void load_stage(int step, int left) const {
    constexpr int kRecordBytes = kPass == TilePass::keys ? sizeof(shared().records[0]) : 0;
    const int stage = step % kStages, own_groups = step == 0 ? launch_.lists.groups : 0;
    uint64_t& barrier = shared().loaded[stage];
    cute::set_barrier_transaction_bytes(barrier, (2 + own_groups * kOwnCount) * sizeof(Matrix) + kRecordBytes);
    for (int group = 0; group < own_groups; ++group) {
      Ops::load(&own(group, 0), sources_.own, launch_.own, band_.head, band_.top + group * kTile, launch_.own_order,
                barrier, Ops::kReadOnce);
    }
    Head head = band_.head;
    const int row = owns_keys(kPass) ? launch_.unfold(head, left) : left;
    Ops::load(shared().streamed[stage], sources_.streamed, launch_.streamed, head, row, launch_.streamed_order,
              barrier);
    if constexpr (kRecordBytes > 0) {
      cute::SM90_BULK_COPY_G2S::copy(records_at(launch_, band_.head, left), &barrier, shared().records[stage],
                                     kRecordBytes);
    }
  }

  const Sources& sources_;
  const TileLaunch& launch_;
  const Band<kTile> band_;  // A reference into the worker would keep both out of registers.
  int stage_;
};

}  // namespace lacuna::detail::cuda
