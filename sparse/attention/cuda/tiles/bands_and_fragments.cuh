#pragma once

#include <concepts>

#include "lacuna/sparse/attention/cuda/tiles/before_passes.h"
#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/products/cuda/mma.cuh"

// The vocabulary of the tile kernels.
//
// A block keeps a band of rows of one or two matrices ("own") in shared memory, and streams past them the tiles of two
// others that the band's list names. Each warp has 16 of the rows. An engine, mma.sync or wgmma, does the loads and
// the products; both keep a result in registers in the same way, so the maths is written once.

namespace lacuna::detail::cuda {

enum class TilePass {
  forward,           ///< Own q; streams k and v.
  queries,           ///< Own q and out_grad; streams k and v. Finds q's gradient.
  keys,              ///< Own k and v; streams q, out_grad and the queries' records. Finds the other gradients.
  keys_and_queries,  ///< That pass, which also adds to q's gradient.
};

LACUNA_HOST_DEVICE constexpr bool owns_keys(TilePass pass) { return pass >= TilePass::keys; }

/// Scaling and shifting a score in one instruction rounds the shift, which a score like -1e9 would not survive.
inline constexpr float kLargestFusedShift = 1024;

struct RecordStrip;

struct TileLaunch {
  /// With folds, the streamed queries run on through the next heads. This returns the row, and moves the head on.
  __device__ int unfold(Head& head, int left) const {
    if (folds == 1) return left;
    const unsigned further = static_cast<unsigned>(left) / static_cast<unsigned>(padded_queries);
    head.query += further;
    return left - static_cast<int>(further * padded_queries);
  }

  __device__ Head head(const AttentionProblem& p, unsigned turn) const {
    return p.head((first_head + (goes_backwards ? heads - 1 - turn : turn)) * folds);
  }

  TileLists lists;
  Heads own[2], streamed[2];
  RecordStrip* records;  ///< [B * H, padded_queries / kStripRows]
  int64_t padded_queries;
  int64_t first_head;
  unsigned heads;
  /// Blocks go through the heads in sets small enough for the L2 cache, and through a set's bands longest first.
  /// The last set starts at a head of its own and takes the rest, since its longest bands must not start late.
  unsigned heads_per_set, last_set;
  /// Whether it begins with the last heads, which the kernel before has left in that cache.
  bool goes_backwards;

  Variant variant;
  float dropout_scale;
  bool rounds_to_tf32;
  int splits, folds;
  StagedBiases staged;
  SlotOrder own_order, streamed_order;
};

/// Each is compiled in a file of its own.
void launch_tiles16(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);
void launch_tiles32(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);
void launch_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);
void launch_general_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);
void launch_wide_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);
void launch_tiles_float32(TilePass pass, const AttentionProblem& problem, const TileLaunch& work);

template <class Body>
void with_pass(TilePass pass, const Body& body) {
  if (pass == TilePass::forward) return body.template operator()<TilePass::forward>();
  if (pass == TilePass::queries) return body.template operator()<TilePass::queries>();
  body.template operator()<TilePass::keys>();
}

/// With the lists by column, it takes both passes of backward.
void launch_windows(const AttentionProblem& problem, const TileLaunch& by_row, const TileLaunch* by_column = nullptr);
void launch_one_pass(const AttentionProblem& problem, const TileLaunch& work);

void attend_sharing(const AttentionProblem& problem);
/// It leaves out the pass over the keys if a bias by key is learned.
void differentiate_sharing(const AttentionProblem& problem, RecordStrip* records);

/// The shuffle tells the compiler that the whole warp has one value.
__device__ inline int own_warp() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0); }

/// Where the arrays have a thread's two rows, which are 8 apart. It is -1 for one that they lack.
struct RowPair {
  __device__ RowPair(int64_t first, int64_t count, const SlotOrder& order = {})
      : rows{order.row(first, count), order.row(first + 8, count)} {}
  __device__ int operator[](int half) const { return rows[half]; }

  int rows[2];
};

/// The work of one block, and a thread's place in it.
template <int kTile>
struct Band {
  Band() = default;
  __device__ Band(const AttentionProblem& problem, const TileLaunch& launch, unsigned number = blockIdx.x)
      : stride(launch.lists.groups + 1) {
    const TileLists& lists = launch.lists;
    const unsigned per_set = launch.heads_per_set * static_cast<unsigned>(lists.bands);
    const unsigned before = min(number / per_set * launch.heads_per_set, launch.last_set);
    const unsigned within = number - before * static_cast<unsigned>(lists.bands);
    const unsigned in_set = before == launch.last_set ? launch.heads - before : launch.heads_per_set;
    head = launch.head(problem, before + within % in_set);
    int band = static_cast<int>(within / in_set);
    if (lists.even_length == 0) band = lists.order[problem.pattern_matrix(head.flat) * lists.bands + band];
    const int64_t listed = problem.masked_matrix(head.flat) * lists.bands + band;
    int64_t begin = listed * lists.even_length;
    count = static_cast<int>(lists.even_length);
    if (count == 0) begin = lists.offsets[listed], count = static_cast<int>(lists.ends[listed] - begin);
    steps = lists.steps + begin * stride;
    if (launch.splits > 1) {
      const int share = (count + launch.splits - 1) / launch.splits,
                skipped = min(share * static_cast<int>(blockIdx.y), count);
      steps += skipped * stride;
      count = min(share, count - skipped);
    }
    top = band * lists.groups * kTile;
    warp = own_warp();
  }

  /// A band of one group, which one warp takes alone.
  __device__ Band(const Head& own, int band, const int32_t* list, int length)
      : head(own), steps(list), stride(2), count(length), top(band * kTile), warp(0) {}

  __device__ int group() const { return warp / (kTile / 16); }
  /// A thread holds parts of two rows, 8 apart.
  __device__ int64_t row(int half) const { return int64_t{top} + warp * 16 + threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ int left(int step) const { return steps[step * stride] * kTile; }
  __device__ int mask_number(int step) const { return steps[step * stride + 1 + group()]; }

  Head head;
  const int32_t* steps;
  int stride, count, top, warp;
};

/// A warp's 16 rows of a matrix. Of each 8 columns, a thread has two neighbours in each of its two rows.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;

  __device__ static constexpr int half(int i) { return i / 2 % 2; }
  /// Element i's column, counted from the thread's first.
  __device__ static constexpr int offset(int i) { return i / 4 * 8 + i % 2; }
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }

  __device__ float& operator[](int i) { return values[i]; }

  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) body(values[i], half(i), offset(i), i);
  }

  float values[kSize];
};

/// Raises the problem's alarm unless all of these results are finite. A branch would cost the one-pass kernel 5%.
template <int kCount>
__device__ void watch(const AttentionProblem& p, const float (&results)[kCount]) {
  float sums[2] = {results[0], results[1]};
#pragma unroll
  for (int i = 2; i < kCount; ++i) sums[i % 2] += results[i];
  const bool rings = !isfinite(sums[0] + sums[1]) & (p.alarm != nullptr);
  asm volatile("{ .reg .pred rings; setp.ne.u32 rings, %2, 0; @rings st.relaxed.gpu.global.u64 [%0], %1; }"
               :
               : "l"(p.alarm), "l"(kAlarm), "r"(unsigned{rings}));
}

/// The low (0) or the high (1) half of a packed pair.
template <class T>
__device__ float unpack_half(uint32_t word, int which) {
  if constexpr (std::is_same_v<T, __half>) return __half2float(__ushort_as_half(which == 0 ? word : word >> 16));
  return __uint_as_float(which == 0 ? word << 16 : word & 0xffff0000);
}

/// Adds atomically, four elements at a time, to words that are `stride` apart. It needs Hopper.
template <int kColumns>
__device__ void add_fragment(float4* to, int stride, const Fragment<kColumns>& from) {
#pragma unroll
  for (int word = 0; word < kColumns / 8; ++word) {
    const float* four = from.values + 4 * word;
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + word * stride), "f"(four[0]),
                 "f"(four[1]), "f"(four[2]), "f"(four[3]));
  }
}

/// A fragment in 16 bits, which is just how the tensor cores take a left operand: four words for each 16 columns.
template <class T, int kColumns>
struct Rounded {
  Rounded() = default;
  __device__ explicit Rounded(const Fragment<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) words[i] = pack_pair<T>(from.values[2 * i], from.values[2 * i + 1]);
  }

  uint32_t words[kColumns / 4];
};

template <int kColumns>
struct Rounded<float, kColumns> : Fragment<kColumns> {
  __device__ explicit Rounded(const Fragment<kColumns>& from) : Fragment<kColumns>(from) {}
};

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasWideAtomics = true;
#else
inline constexpr bool kHasWideAtomics = false;
#endif

template <class T>
__device__ void add_pairs(T* to, Pack<uint32_t, 2> pairs) {
  Pack<float, 4> sums = load_pack<4>(to);
  for (int i = 0; i < 4; ++i) sums[i] += unpack_half<T>(pairs[i / 2], i % 2);
  store_pack(to, sums);
}

/// Writes a fragment, each row times its factor. Neighbouring lanes trade halves, so that stores fill 32-byte sectors.
/// It can also add them to what is there.
template <class T, bool kAdds = false, int kColumns>
  requires kIsHalf<T>
__device__ void store_rows(const Heads& to, const Head& head, const RowPair& rows, Fragment<kColumns>& from,
                           const float (&factors)[2]) {
  from.for_each([&](float& value, int half, int, int) { value *= factors[half]; });
  const Rounded<T, kColumns> rounded(from);
  const bool is_odd = threadIdx.x % 2 == 1;
  const int first = threadIdx.x % 4 / 2 * 4 + (is_odd ? 8 : 0), width = static_cast<int>(to.width);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    T* row = to.row<T>(head, static_cast<unsigned>(rows[half])) + first;
    const int room = rows[half] >= 0 ? width - first : 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint32_t left = rounded.words[column / 4 + half], right = rounded.words[column / 4 + 2 + half];
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, is_odd ? left : right, 1);
      // Left to itself, the compiler puts a branch round each store.
#define LACUNA_IF_INSIDE(instruction)                                                                       \
  asm volatile("{ .reg .pred inside; setp.gt.s32 inside, %0, %1; @inside " instruction " [%2], {%3, %4}; }" \
               :                                                                                            \
               : "r"(room), "r"(column), "l"(row + column), "r"(is_odd ? traded : left), "r"(is_odd ? right : traded))
      if constexpr (!kAdds) {
        LACUNA_IF_INSIDE("st.global.v2.b32");
      } else if constexpr (!kHasWideAtomics) {
        if (column < room) add_pairs(row + column, {is_odd ? traded : left, is_odd ? right : traded});
      } else if constexpr (std::is_same_v<T, __half>) {
        LACUNA_IF_INSIDE("red.relaxed.gpu.global.add.noftz.v2.f16x2");
      } else {
        LACUNA_IF_INSIDE("red.relaxed.gpu.global.add.noftz.v2.bf16x2");
      }
#undef LACUNA_IF_INSIDE
    }
  }
}

/// In a result in float32, a thread has 8 neighbours of each 32 columns, and every fourth element is the next of them.
template <std::same_as<float> T, bool /*never adds*/ = false, int kColumns>
__device__ void store_rows(const Heads& to, const Head& head, const RowPair& rows, Fragment<kColumns>& from,
                           const float (&factors)[2]) {
  from.for_each([&](float& value, int half, int, int) { value *= factors[half]; });
#pragma unroll
  for (int word = 0; word < kColumns / 8; ++word) {
    const int i = word / 4 * 16 + word % 4, column = word / 4 * 32 + threadIdx.x % 4 * 8 + word % 2 * 4;
    const int row = rows[Fragment<kColumns>::half(i)];
    if (row >= 0 && column < to.width)
      store_pack(to.row<T>(head, row) + column, Pack<float, 4>{from[i], from[i + 4], from[i + 8], from[i + 12]});
  }
}

/// Which of a thread's elements of one tile exist.
template <int kTile>
struct TileMask {
  __device__ TileMask(const TileLists& lists, const Band<kTile>& band, int number) : is_full(number == kFullTile) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      words[half] = is_full ? ~uint64_t{0} : lists.masks[int64_t{number} * kTile + (band.row(half) & (kTile - 1))];
  }

  __device__ bool has(int half, int offset) const {
    auto word = static_cast<uint32_t>(words[half] >> (offset & 32));
    // Left to itself, the compiler shifts each bit that it tests for, in place of the word.
    asm("shr.b32 %0, %0, %1;" : "+r"(word) : "r"(Fragment<kTile>::first_column()));
    return (word >> (offset & 31) & 1) != 0;
  }

  /// Without what lies past the edges of the matrix, which only some lists leave out.
  __device__ TileMask within(const Band<kTile>& band, int rows, int columns) const {
    TileMask inside = *this;
    inside.is_full = false;
    for (int half = 0; half < 2; ++half)
      inside.words[half] &= band.row(half) < rows ? ~uint64_t{0} >> max(64 - columns, 0) : 0;
    return inside;
  }

  bool is_full;
  uint64_t words[2];
};

}  // namespace lacuna::detail::cuda
