// A block gathers a room of windows into shared memory, and its warps take the passes over it, a strip of 16 rows at a
// time. So each tensor is read once in forward and once in backward.

#include <cute/arch/copy_sm80.hpp>

#include "lacuna/sparse/attention/cuda/ampere/mma_products.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {
namespace windows {  // The linker needs the kernels' names.

constexpr int kStrip = SlotOrder::kStrip, kMostStrips = SlotOrder::kLargestRoom / kStrip;
static_assert(kStrip == kStripRows);

template <class T, int kWidth, bool kIsBackward>
class Room {
 public:
  static constexpr int kPasses = kIsBackward ? 2 : 1, kQueries = 0, kKeys = kPasses;
  using Rows = SharedRows<T, kStrip, kWidth>;
  struct Strip {
    Rows rows[kKeys + 2];  ///< Of q and in backward out_grad, then of k and v.
    RecordStrip records[kPasses - 1];
    // A warp has too little work on a strip to hide the reading of these from global memory.
    int32_t tokens[kStrip];
    int2 steps[kPasses][kMostStrips];
    int counts[kPasses];
  };

  __device__ Room(const AttentionProblem& p, const TileLaunch& by_row, const TileLaunch& by_column, unsigned rooms)
      : p_(p), strips_(p.queries.room / kStrip) {
    const unsigned turn = blockIdx.x / rooms;
    first_ = (blockIdx.x - turn * rooms) * strips_;
    if (const unsigned slot = 4 * threadIdx.x; slot < p.queries.room) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(
          *reinterpret_cast<const uint4*>(p.queries.tokens + first_ * kStrip + slot),
          reinterpret_cast<uint4&>(strip(first_ + slot / kStrip).tokens[slot % kStrip]));
    }
    head_ = by_row.head(p, turn);
    gather_rows();
    copy_lists({&by_row.lists, &by_column.lists});
    wait_for_copies();
  }

  /// `number` counts through all the rooms.
  __device__ Strip& strip(int number) const {
    extern __shared__ __align__(128) uint4 shared[];
    return reinterpret_cast<Strip*>(shared)[number - first_];
  }

  /// Calls body(band) for each of this warp's strips that has tokens.
  template <class Body>
  __device__ void for_bands(int pass, const Body& body) const {
#pragma unroll 1
    for (int number = first_ + own_warp(); number < first_ + strips_; number += blockDim.x / kWarp) {
      const Strip& own = strip(number);
      if (own.tokens[0] >= 0) body(Band<kStrip>(head_, number, &own.steps[pass][0].x, own.counts[pass]));
    }
  }

 private:
  /// One pack of each row of a head.
  struct Column {
    __device__ Column(const Heads& array, const Head& head, int pack)
        : exists(pack * Rows::kPerPack < static_cast<int>(array.width)),
          first(reinterpret_cast<const uint4*>(array.row<T>(head)) + (exists ? pack : 0)),
          stride(array.row_stride / Rows::kPerPack) {
      asm("" : "+l"(first));  // Or the compiler would work it out again for each row.
    }
    __device__ const uint4& operator[](unsigned row) const { return first[row * stride]; }

    bool exists;
    const uint4* first;
    int64_t stride;
  };

  /// Empty slots and missing columns get zeros.
  __device__ void gather_rows() const {
    const unsigned pack = threadIdx.x % Rows::kPacks;
    const Column q(p_.q, head_, pack), k(p_.k, head_, pack), v(p_.v, head_, pack), out_grad(p_.out_grad, head_, pack),
        out(p_.out, head_, pack);
    const float2* statistics = static_cast<const float2*>(p_.statistics) + p_.place_of(head_, 0);
    wait_for_copies();
#pragma unroll 1
    for (unsigned slot = threadIdx.x / Rows::kPacks; slot < p_.queries.room; slot += blockDim.x / Rows::kPacks) {
      Strip& own = strip(first_ + slot / kStrip);
      const int listed = own.tokens[slot % kStrip];
      const unsigned token = max(listed, 0);
      const auto copy = [&](int which, const Column& from) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(from[token], own.rows[which](slot % kStrip, pack),
                                                           listed >= 0 && from.exists);
      };
      copy(kQueries, q), copy(kKeys, k), copy(kKeys + 1, v);
      if constexpr (kIsBackward) copy(kQueries + 1, out_grad);
      // The warps read these for themselves.
      if (kIsBackward != p_.continues) prefetch(&out[token]);
      if (kIsBackward || p_.continues) prefetch(statistics + token);
    }
  }

  __device__ void copy_lists(const TileLists* const (&lists)[2]) const {
    const int64_t first = p_.masked_matrix(head_.flat) * lists[0]->bands + first_;
#pragma unroll 1
    for (unsigned task = threadIdx.x; task < strips_ * kMostStrips; task += blockDim.x) {
      const unsigned band = task / kMostStrips, step = task % kMostStrips;
      Strip& own = strip(first_ + band);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int64_t begin = __ldg(lists[pass]->offsets + first + band);
        const int count = static_cast<int>(__ldg(lists[pass]->ends + first + band) - begin);
        if (step == 0) own.counts[pass] = count;
        if (step < count)
          cute::SM80_CP_ASYNC_CACHEALWAYS<int2>::copy(reinterpret_cast<const int2*>(lists[pass]->steps)[begin + step],
                                                      own.steps[pass][step]);
      }
    }
  }

  __device__ static void wait_for_copies() {
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    __syncthreads();
  }

  __device__ static void prefetch(const void* data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

  const AttentionProblem& p_;
  const int strips_;
  Head head_;
  int first_;
};

template <class T, int kColumns, TilePass kWhich>
class Engine {
 public:
  using Element = T;
  static constexpr int kTile = kStrip, kWidth = kColumns;
  static constexpr TilePass kPass = kWhich;
  static constexpr bool kRunsOn = false, kWorksInPlace = true;
  using Sources = Room<T, kWidth, kPass != TilePass::forward>;

  __device__ Engine(const Sources& room, const TileLaunch& /*launch*/, const Band<kTile>& band)
      : room_(room), band_(band) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int which = 0; which < kOwnCount; ++which) {
#pragma unroll
      for (int pack = 0; pack < kWidth / 8; pack += 2) {
        load_square<false>(reinterpret_cast<uint32_t (&)[4]>(own_[which].words[2 * pack]),
                           room.strip(band.top / kTile).rows[kOwn + which](lane % 16, pack + lane / 16));
      }
    }
  }

  __device__ void acquire(int /*step*/, int left) { streamed_ = &room_.strip(static_cast<unsigned>(left) / kTile); }
  __device__ void refill(int /*step*/) {}
  template <int kStillRunning = 0, class... Fragments>
  __device__ static void wait(Fragments&...) {}

  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    multiply_rows(out, own_[which], streamed_->rows[kStreamed + which]);
  }
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    add_weighted_rows(out, left, streamed_->rows[kStreamed + which]);
  }

  __device__ RowPair own_rows() const {
    return {threadIdx.x % kWarp / 4, kTile, {.tokens = room_.strip(band_.top / kTile).tokens, .is_in_place = true}};
  }
  __device__ RecordStrip* own_records() const { return room_.strip(band_.top / kTile).records; }
  __device__ const RecordStrip* records() const { return streamed_->records; }

 private:
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;
  static constexpr int kOwn = owns_keys(kPass) ? Sources::kKeys : Sources::kQueries, kStreamed = Sources::kKeys - kOwn;

  const Sources room_;
  const Band<kTile> band_;
  typename Sources::Strip* streamed_;
  Rounded<T, kWidth> own_[kOwnCount];
};

constexpr int most_registers(int width, Variant variant, bool is_backward) {
  if (width > 32) return is_backward ? 168 : 128;
  return (is_backward ? 96 : 64) + (variant == Variant::plain ? 0 : 32);
}

template <class T, int kWidth, Variant kVariant, bool kIsBackward>
__global__ void LACUNA_MOST_REGISTERS(most_registers(kWidth, kVariant, kIsBackward))
    window_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ TileLaunch by_row,
                  const __grid_constant__ TileLaunch by_column, unsigned rooms) {
  let_repair_start();
  const Room<T, kWidth, kIsBackward> room(p, by_row, by_column, rooms);
  using enum TilePass;
  if constexpr (kIsBackward) {
    room.for_bands(0, [&](const auto& band) {
      TileWorker<Engine<T, kWidth, queries>, kVariant>(p, by_row, room, band).differentiate_queries();
    });
    __syncthreads();
    room.for_bands(1, [&](const auto& band) {
      TileWorker<Engine<T, kWidth, keys>, kVariant>(p, by_column, room, band).differentiate_keys();
    });
  } else {
    room.for_bands(0, [&](const auto& band) {
      TileWorker<Engine<T, kWidth, forward>, kVariant>(p, by_row, room, band).forward();
    });
  }
}

/// A warp with two strips spends less on finding its way, but a few blocks need all the warps that they can have.
int warps_for(int strips, int64_t blocks) { return blocks > 2 * multiprocessor_count() ? (strips + 1) / 2 : strips; }

template <class T, int kWidth, Variant kVariant, bool kIsBackward>
void launch_rooms(const AttentionProblem& p, const TileLaunch& by_row, const TileLaunch& by_column) {
  if constexpr (is_compiled(kVariant)) {
    const int strips = p.queries.room / kStrip;
    const int64_t rooms = by_row.lists.bands / strips, blocks = by_row.heads * rooms;
    const Grid grid(blocks, warps_for(strips, blocks) * kWarp,
                    strips * sizeof(typename Room<T, kWidth, kIsBackward>::Strip));
    launch_attention(window_kernel<T, kWidth, kVariant, kIsBackward>, grid,
                     {most_registers(kWidth, kVariant, kIsBackward)}, p, by_row, by_column,
                     static_cast<unsigned>(rooms));
  }
}

}  // namespace windows

void launch_windows(const AttentionProblem& p, const TileLaunch& by_row, const TileLaunch* by_column) {
  with_half_type(p.dtype, [&]<class T>() {
    const auto run = [&]<int kWidth, Variant kVariant>() {
      by_column != nullptr ? windows::launch_rooms<T, kWidth, kVariant, true>(p, by_row, *by_column)
                           : windows::launch_rooms<T, kWidth, kVariant, false>(p, by_row, by_row);
    };
    with_width(p, [&]<int kWidth>() {
      if constexpr (kWidth <= kWidestWindows) {
        by_row.variant == Variant::plain ? run.template operator()<kWidth, Variant::plain>()
                                         : run.template operator()<kWidth, Variant::general>();
      }
    });
  });
}

}  // namespace lacuna::detail::cuda
