#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "lacuna/sparse/attention/cuda/hopper/tensor_map.h"
#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

namespace lacuna::detail::cuda {

namespace gmma = cute::SM90::GMMA;

/// The copy engine's maps of what a pass loads.
template <int kOwnCount, int kWidth>
struct TileSources {
  explicit TileSources(const TileLaunch& launch) {
    for (int which = 0; which < kOwnCount; ++which)
      own[which] = tensor_map(launch.own[which], panel_width(kWidth), launch.own_order);
    for (int which = 0; which < 2; ++which)
      streamed[which] = tensor_map(launch.streamed[which], panel_width(kWidth), launch.streamed_order);
  }

  CUtensorMap own[kOwnCount], streamed[2];
};

/// Hopper's loads (TMA) and products (wgmma) on matrices of 64 rows. Four warps make each product together, and it runs
/// on after the call that starts it.
template <class T, int kWidth>
struct Wgmma {
  static constexpr int kTile = 64, kPanelWidth = panel_width(kWidth),
                       kPanels = (kWidth + kPanelWidth - 1) / kPanelWidth;
  static constexpr bool kRunsOn = true;

  /// The swizzle repeats every 8 rows, and must start at such a boundary.
  struct alignas(1024) Panel {
    /// Where this lane takes part in moving 16 columns of its warp's rows with ldmatrix or stmatrix.
    __device__ cute::uint128_t& for_lane(int column) {
      static_assert(kPanelWidth == 64);
      const int row = threadIdx.x / kWarp % 4 * 16 + threadIdx.x % 16, pack = column / 8 + threadIdx.x % kWarp / 16;
      return packs[row][pack ^ row % 8];
    }

    cute::uint128_t packs[kPanelRows][kPanelWidth / 8];
  };
  using Matrix = Panel[kPanels];

  /// A band's own matrices are read once, so they are the first to leave the L2 cache.
  static constexpr auto kReadOnce = cute::TMA::CacheHintSm90::EVICT_FIRST;

  __device__ static void load(Matrix& to, const CUtensorMap& map, const Heads& array, const Head& head, int row,
                              uint64_t& barrier,
                              cute::TMA::CacheHintSm90 hint = cute::TMA::CacheHintSm90::EVICT_NORMAL) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, &barrier, static_cast<uint64_t>(hint), &to[panel], panel * kPanelWidth, row,
                                   static_cast<int>(array.own(head)), static_cast<int>(head.batch));
    }
  }

  /// Likewise for the same rows of several arrays, or in place for the box of a grid that begins at that slot.
  template <int kCount>
  __device__ static void load(Matrix* to, const CUtensorMap (&maps)[kCount], const Heads* arrays, const Head& head,
                              int row, const SlotOrder& order, uint64_t& barrier,
                              cute::TMA::CacheHintSm90 hint = cute::TMA::CacheHintSm90::EVICT_NORMAL) {
    if (!order.is_in_place) {
      for (int which = 0; which < kCount; ++which)
        load(to[which], maps[which], arrays[which], head, row, barrier, hint);
      return;
    }
    const int shift = __ffs(order.width * order.height) - 1;
    const int2* corners = reinterpret_cast<const int2*>(order.corners) + (row >> shift);
    int2 next = __ldg(corners);
#pragma unroll 1
    for (int first = 0; first < kPanelRows; first += 1 << shift) {
      const int2 corner = next;
      if (first + (1 << shift) < kPanelRows) next = __ldg(++corners);
#pragma unroll
      for (int part = 0; part < kCount * kPanels; ++part) {
        const int which = part / kPanels, panel = part % kPanels;
        cute::SM90_TMA_LOAD_5D::copy(&maps[which], &barrier, static_cast<uint64_t>(hint), to[which][panel].packs[first],
                                     panel * kPanelWidth, corner.x, corner.y, static_cast<int>(arrays[which].own(head)),
                                     static_cast<int>(head.batch));
      }
    }
  }

  /// out = a b^T
  __device__ static void multiply(Fragment<kTile>& out, const Matrix& a, const Matrix& b) {
    cute::warpgroup_arrive();
    go_on_multiplying<0>(out, nullptr, a, b, false);
  }

  /// out = a b^T, added to what the call before left in it if `adds`. The first columns of a come from the words that
  /// are held in registers, which spares shared memory.
  template <int kHeldColumns>
  __device__ static void go_on_multiplying(Fragment<kTile>& out, const uint32_t* held, const Matrix& a, const Matrix& b,
                                           bool adds) {
    using FromShared = ForType<gmma::MMA_64x64x16_F32F16F16_SS<kAlongDepth, kAlongDepth>,
                               gmma::MMA_64x64x16_F32BF16BF16_SS<kAlongDepth, kAlongDepth>>;
    using FromRegisters = ForType<gmma::MMA_64x64x16_F32F16F16_RS<kAlongDepth, kAlongDepth>,
                                  gmma::MMA_64x64x16_F32BF16BF16_RS<kAlongDepth, kAlongDepth>>;
    const uint64_t left = descriptor(a), right = descriptor(b);
#pragma unroll
    for (int depth = 0; depth < kWidth; depth += 16) {
      with_registers(out, [&](auto&... sums) {
        const int at = at_column(depth), i = depth / 4;
        if (depth < kHeldColumns)
          FromRegisters::fma(held[i], held[i + 1], held[i + 2], held[i + 3], right + at, sums..., keeps(adds || i > 0));
        else
          FromShared::fma(left + at, right + at, sums..., keeps(adds || i > 0));
      });
    }
    cute::warpgroup_commit_batch();
  }

  /// Fills each column of out with the sum of 8 bfloat16. Those of 8 columns lie together, and such stretches begin so
  /// many bytes apart. A step is 16 deep, so it reads them twice, and multiplies them by kHalves.
  static constexpr uint32_t kHalves = 0x3f003f00;
  __device__ static void start_with_sums(Fragment<kTile>& out, const uint32_t (&halves)[4], const void* terms,
                                         int bytes_apart) {
    cute::GmmaDescriptor layout;
    layout.bitfield.stride_byte_offset_ = bytes_apart >> 4;
    cute::warpgroup_arrive();
    with_registers(out, [&](auto&... sums) {
      gmma::MMA_64x64x16_F32BF16BF16_RS<kAlongDepth, kAlongDepth>::fma(halves[0], halves[1], halves[2], halves[3],
                                                                       placed(layout, terms), sums..., keeps(false));
    });
  }

  /// out += a b
  __device__ static void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& a, const Matrix& b) {
    const uint64_t right = descriptor(b);
    pin(out);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kTile; depth += 16) {
      const uint32_t* words = a.words + depth / 4;
      with_registers(out, [&](auto&... sums) {
        decltype(wide_mma<kWidth>())::fma(words[0], words[1], words[2], words[3], right + at_row(depth), sums...);
      });
    }
    cute::warpgroup_commit_batch();
  }

  /// out = a[0]^T b[0] + a[1]^T b[1] + ...
  template <int kCount>
  __device__ static void multiply_transposed(Fragment<kTile>& out, const Panel* a, const Panel* const (&b)[kCount]) {
    using Mma =
        ForType<gmma::MMA_64x64x16_F32F16F16_SS<kAcross, kAcross>, gmma::MMA_64x64x16_F32BF16BF16_SS<kAcross, kAcross>>;
    const uint64_t left = descriptor(a);
    uint64_t right[kCount];
    for (int i = 0; i < kCount; ++i) right[i] = descriptor(b[i]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int depth = 0; depth < kCount * kTile; depth += 16) {
      with_registers(out, [&](auto&... sums) {
        Mma::fma(left + at_row(depth), right[depth / kTile] + at_row(depth % kTile), sums..., keeps(depth > 0));
      });
    }
    cute::warpgroup_commit_batch();
  }

  /// Waits for all but the last few products that were started. They wrote these.
  template <int kStillRunning = 0, class... Fragments>
  __device__ static void wait(Fragments&... results) {
    cute::warpgroup_wait<kStillRunning>();
    (pin(results), ...);
  }

  /// Keeps the compiler from moving a use of these registers to where a product in flight owns them.
  template <int kCount>
  __device__ static void pin(Fragment<kCount>& fragment) {
    fragment.for_each([](float& value, int, int, int) { cute::warpgroup_fence_operand(value); });
  }

  template <class Shared>
  __device__ static Shared& shared_as() {
    extern __shared__ __align__(1024) uint4 aligned_shared[];
    return *reinterpret_cast<Shared*>(aligned_shared);
  }

 private:
  template <class ForF16, class ForBf16>
  using ForType = std::conditional_t<std::is_same_v<T, __half>, ForF16, ForBf16>;
  static constexpr auto kAlongDepth = gmma::Major::K, kAcross = gmma::Major::MN;

  __device__ static gmma::ScaleOut keeps(bool sums) { return sums ? gmma::ScaleOut::One : gmma::ScaleOut::Zero; }

  /// Tells wgmma where a matrix is. Addresses and strides count 16 bytes.
  __device__ static uint64_t descriptor(const Panel* first) {
    cute::GmmaDescriptor layout;
    layout.bitfield.leading_byte_offset_ = sizeof(Panel) >> 4;
    layout.bitfield.stride_byte_offset_ = 8 * kPanelWidth * sizeof(T) >> 4;
    layout.bitfield.layout_type_ =
        static_cast<std::uint8_t>(kPanelWidth == 32 ? gmma::LayoutType::B64 : gmma::LayoutType::B128);
    return placed(layout, first);
  }
  __device__ static uint64_t placed(cute::GmmaDescriptor layout, const void* first) {
    return layout.desc_ | (cute::cast_smem_ptr_to_uint(first) & 0x3ffff) >> 4;
  }
  __device__ static constexpr int at_column(int column) {
    return (column / kPanelWidth * sizeof(Panel) + column % kPanelWidth * sizeof(T)) >> 4;
  }
  __device__ static constexpr int at_row(int row) { return row * kPanelWidth * sizeof(T) >> 4; }

  template <int kColumns>
  __device__ static auto wide_mma() {
    if constexpr (kColumns == 32) {
      return ForType<gmma::MMA_64x32x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x32x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else if constexpr (kColumns == 64) {
      return ForType<gmma::MMA_64x64x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x64x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else if constexpr (kColumns == 96) {
      return ForType<gmma::MMA_64x96x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x96x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else if constexpr (kColumns == 192) {
      return ForType<gmma::MMA_64x192x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x192x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else if constexpr (kColumns == 256) {
      return ForType<gmma::MMA_64x256x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x256x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    } else {
      return ForType<gmma::MMA_64x128x16_F32F16F16_RS<kAlongDepth, kAcross>,
                     gmma::MMA_64x128x16_F32BF16BF16_RS<kAlongDepth, kAcross>>();
    }
  }

  template <int kCount, class Body>
  __device__ static void with_registers(Fragment<kCount>& fragment, const Body& body) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      body(fragment.values[kIndex]...);
    }(std::make_integer_sequence<int, kCount / 2>());
  }
};

}  // namespace lacuna::detail::cuda
