#pragma once

#include "lacuna/sparse/attention/cuda/ampere/async_loader.cuh"

namespace lacuna::detail::cuda {

/// Tiles of 16 or 32 in 16 bits. Each warp multiplies with mma.sync.
template <class T, int kTile, int kWidth, TilePass kPass>
class MmaEngine : public CopiedStages<T, kTile, kWidth, kPass> {
  using Stages = CopiedStages<T, kTile, kWidth, kPass>;
  using Stages::band_, Stages::stage_;

 public:
  static constexpr int most_registers(Variant variant) {
    if (kWidth > 64 && kTile == 32 && kPass == TilePass::forward && variant == Variant::plain) return 168;
    return kWidth > 64 || variant == Variant::general ? 255 : kPass == TilePass::keys ? 168 : 128;
  }

  static int shared_bytes(const TileLaunch&) { return Stages::kStages * sizeof(typename Stages::Stage); }

  __device__ MmaEngine(const typename Stages::Sources&, const TileLaunch& launch, const Band<kTile>& band)
      : Stages(launch, band) {
    if (band.count == 0) return;
    Stages::start();
#pragma unroll
    for (int which = 0; which < Stages::kOwnCount; ++which) load_own(own_[which], launch.own[which]);
  }

  /// out = own[which] streamed[which]^T
  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    multiply_rows(out, own_[which], stage_->rows[which]);
  }

  /// out += left streamed[which]
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    add_weighted_rows(out, left, stage_->rows[which]);
  }

 private:
  /// A warp's own rows stay in registers: shared memory is what limits the warps that hide the latency of the loads.
  __device__ void load_own(Rounded<T, kWidth>& to, const Heads& from) const {
#pragma unroll
    for (int word = 0; word < kWidth / 4; ++word) {
      const int64_t row = band_.row(word % 2);
      const int column = word / 2 * 8 + Fragment<kWidth>::first_column();
      to.words[word] = row < from.rows && column < from.width
                           ? *reinterpret_cast<const uint32_t*>(from.row<T>(band_.head, row) + column)
                           : 0;
    }
  }

  Rounded<T, kWidth> own_[Stages::kOwnCount];
};

}  // namespace lacuna::detail::cuda
