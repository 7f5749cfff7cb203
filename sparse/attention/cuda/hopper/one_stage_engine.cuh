#pragma once

#include "lacuna/sparse/attention/cuda/hopper/wgmma.cuh"

namespace lacuna::detail::cuda {

/// Tiles of 64 on Hopper, for the passes that own queries, where a block has a single group of warps.
///
/// Stages that serve one group would leave room for only two groups on a multiprocessor. This engine keeps one tile of
/// keys and one of values, so three or four fit. Each tile is replaced as soon as it has been used, and the other
/// groups fill the wait.
template <class T, int kColumns, TilePass kWhich>
class OneStageEngine : public Wgmma<T, kColumns> {
  using Ops = Wgmma<T, kColumns>;
  using Matrix = typename Ops::Matrix;

 public:
  using Element = T;
  static constexpr int kTile = 64, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;
  using Sources = TileSources<kOwnCount, kWidth>;

  static constexpr int most_registers(Variant) { return kPass == TilePass::forward ? 128 : 168; }
  static int shared_bytes(const TileLaunch&) { return sizeof(Shared); }

  __device__ OneStageEngine(const Sources& sources, const TileLaunch& launch, const Band<kTile>& band)
      : sources_(sources), launch_(launch), band_(band) {
    if (band.count == 0) return;
    if (threadIdx.x == 0) {
      for (std::uint64_t& barrier : shared().loaded) cute::initialize_barrier(barrier);
      cute::tma_store_fence();  // Shows the barriers to the copy engine.
      const int left = band.left(0);
      load(0, left, kOwnCount);
      for (int which = 0; which < kOwnCount; ++which)
        Ops::load(shared().own[which], sources.own[which], launch.own[which], band.head, band.top, shared().loaded[0],
                  Ops::kReadOnce);
      load(1, left);
    }
    __syncthreads();
  }

  __device__ void acquire(int step) {
    if (step > 0) replace(1 - kUsedFirst);
    step_ = step;
    next_left_ = band_.left(min(step + 1, band_.count - 1));
    await(0);
    if constexpr (kPass == TilePass::queries) await(1);
  }
  __device__ void refill(int /*step*/) {}
  __device__ void release_used() { replace(kUsedFirst); }
  __device__ void skip(int /*step*/) { await(1), release_used(); }

  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    Ops::multiply(out, shared().own[which], shared().streamed[which]);
  }

  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    if constexpr (kPass == TilePass::forward) await(1);
    Ops::add_product(out, left, shared().streamed[which]);
  }

 private:
  /// The streamed matrix that a step's last product does not read.
  static constexpr int kUsedFirst = kPass == TilePass::forward ? 0 : 1;

  struct Shared {
    Matrix streamed[2], own[kOwnCount];
    std::uint64_t loaded[2];
  };

  __device__ static Shared& shared() { return Ops::template shared_as<Shared>(); }

  __device__ void await(int which) const { cute::wait_barrier(shared().loaded[which], step_ % 2); }

  __device__ void replace(int which) const {
    if (step_ + 1 == band_.count) return;
    __syncthreads();
    if (threadIdx.x == 0) load(which, next_left_);
    __syncwarp();
  }

  __device__ void load(int which, int left, int further_matrices = 0) const {
    std::uint64_t& barrier = shared().loaded[which];
    cute::set_barrier_transaction_bytes(barrier, (1 + further_matrices) * sizeof(Matrix));
    Ops::load(shared().streamed[which], sources_.streamed[which], launch_.streamed[which], band_.head, left, barrier);
  }

  const Sources& sources_;
  const TileLaunch& launch_;
  const Band<kTile> band_;  // A reference into the worker would keep both out of registers.
  int step_, next_left_;
};

}  // namespace lacuna::detail::cuda
