// Tiles of 32 in float32. Tensor cores read only the first 11 bits of each factor (TF32). So each is split into those
// and the rest, and three products of the parts give 21 bits.

#include <cute/arch/mma_sm80.hpp>

#include "lacuna/sparse/attention/cuda/ampere/async_loader.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {
namespace float32 {  // The linker needs the kernels' names.

constexpr int kTile = 32;

/// A thread's factors for one product. If they are not split, they are rounded.
template <int kCount, bool kSplits>
struct Factors {
  __device__ Factors(const float (&values)[kCount]) {
    constexpr uint32_t kIgnoredBits = 0x1fff;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      high[i] = __float_as_uint(values[i]);
      if constexpr (kSplits)
        low[i] = __float_as_uint(values[i] - __uint_as_float(high[i] & ~kIgnoredBits));
      else
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(values[i]));
    }
  }

  uint32_t high[kCount], low[kCount];
};

/// The order of a sum's terms is free, as is that of a result's columns. Both are chosen so that a lane loads 16 bytes.
template <int kWidth, TilePass kPass>
class Tf32Engine : public CopiedStages<float, kTile, kWidth, kPass> {
  using Stages = CopiedStages<float, kTile, kWidth, kPass>;
  using Rows = typename Stages::Rows;
  using Stages::band_, Stages::stage_, Stages::kOwnCount, Stages::kStages;

 public:
  static constexpr int most_registers(Variant) { return kWidth > 64 ? 255 : kPass == TilePass::forward ? 128 : 168; }
  static int shared_bytes(const TileLaunch& launch) {
    return kStages * sizeof(typename Stages::Stage) + launch.lists.groups * kOwnCount * sizeof(Rows);
  }

  __device__ Tf32Engine(const typename Stages::Sources&, const TileLaunch& launch, const Band<kTile>& band)
      : Stages(launch, band) {
    if (band.count == 0) return;
    for (int group = 0; group < launch.lists.groups; ++group) {
#pragma unroll
      for (int which = 0; which < kOwnCount; ++which)
        Stages::load_rows(own(group, which), launch.own[which], Stages::own_pack(launch.own[which]),
                          band.top + group * kTile);
    }
    Stages::start();
  }

  /// out = own[which] streamed[which]^T
  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    out = {};
    this->launch_.rounds_to_tf32 ? multiply_rows<false>(out, which) : multiply_rows<true>(out, which);
  }

  /// out += left streamed[which]. Its columns are in the order that store_rows expects of float32.
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<float, kTile>& left, int which) const {
    this->launch_.rounds_to_tf32 ? add_rows<false>(out, left.values, which) : add_rows<true>(out, left.values, which);
  }

 private:
  __device__ static Rows& own(int group, int which) {
    return reinterpret_cast<Rows*>(Stages::stages() + kStages)[group * kOwnCount + which];
  }
  __device__ static Pack<float, 4> load(Rows& rows, int row, int pack) {
    return load_raw<4>(reinterpret_cast<const float*>(&rows(row, pack)));
  }

  template <bool kSplits>
  __device__ void multiply_rows(Fragment<kTile>& out, int which) const {
    const int row = threadIdx.x % kWarp / 4, own_row = band_.warp % 2 * 16 + row;
    Rows& own_rows = own(band_.group(), which);
    const int packs = kWidth > 64 ? static_cast<int>(this->launch_.streamed[which].width) / 4 : kWidth / 4;
#pragma unroll 2
    for (int depth = 0; depth < packs; depth += 4) {
      const int pack = depth + threadIdx.x % 4;
      const auto upper = load(own_rows, own_row, pack), lower = load(own_rows, own_row + 8, pack);
      const Factors<4, kSplits> first({upper[0], lower[0], upper[1], lower[1]}),
          second({upper[2], lower[2], upper[3], lower[3]});
#pragma unroll
      for (int column = 0; column < kTile; column += 8) {
        const auto b = load(stage_->rows[which], column + row, pack);
        multiply<kSplits>(out.values + column / 2, first, {{b[0], b[1]}});
        multiply<kSplits>(out.values + column / 2, second, {{b[2], b[3]}});
      }
    }
  }

  /// Tensor cores round their sums towards zero, which would add up along a row. So each tile's sum starts afresh.
  template <bool kSplits>
  __device__ void add_rows(Fragment<kWidth>& out, const float* left, int which) const {
#pragma unroll
    for (int column = 0; column < kWidth; column += 32) {
      if (kWidth > 64 && column >= this->launch_.streamed[which].width) break;
      const int pack = column / 4 + threadIdx.x % kWarp / 4;
      Fragment<32> part{};
#pragma unroll
      for (int depth = 0; depth < kTile; depth += 8) {
        const float* four = left + depth / 2;
        const Factors<4, kSplits> a({four[0], four[2], four[1], four[3]});
        const int row = depth + threadIdx.x % 4 * 2;
        const auto even = load(stage_->rows[which], row, pack), odd = load(stage_->rows[which], row + 1, pack);
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply<kSplits>(part.values + 4 * i, a, {{even[i], odd[i]}});
      }
      part.for_each([&](float x, int, int, int i) { out[column / 2 + i] += x; });
    }
  }

  /// c [16, 8] += a [16, 8] b [8, 8]. The query's low part always goes first, so that every pass finds the same score.
  template <bool kSplits>
  __device__ static void multiply(float* c, const Factors<4, kSplits>& a, const Factors<2, kSplits>& b) {
    const auto add = [&](const uint32_t* x, const uint32_t* y) {
      cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(c[0], c[1], c[2], c[3], x[0], x[1], x[2], x[3], y[0], y[1], c[0], c[1],
                                               c[2], c[3]);
    };
    if constexpr (kSplits && owns_keys(kPass)) add(a.high, b.low), add(a.low, b.high);
    if constexpr (kSplits && !owns_keys(kPass)) add(a.low, b.high), add(a.high, b.low);
    add(a.high, b.high);
  }
};

}  // namespace float32

void launch_tiles_float32(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    const auto run = [&]<int kWidth>() {
      launch_tiles<float32::Tf32Engine<kWidth, kPass>, Variant::plain, Variant::general>(problem, work);
    };
    const int64_t width = std::max(problem.q.width, problem.v.width);
    if (width > 192) return run.template operator()<kWidestOnHopper>();
    if (width > kWidestTile) return run.template operator()<192>();
    with_width(problem, run);
  });
}

}  // namespace lacuna::detail::cuda
