#include "lacuna/sparse/attention/cuda/tiles/before_passes.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kMostGroups = 4;

/// Each matrix has room for as many steps as the pattern's longest, and each band starts where it does there.
struct Masking {
  TileLists source;
  bool owns_keys;
  int64_t matrices, warps_per_band;
  /// A mask that varies along only one side has the same words for a whole line of full tiles. A matrix's first
  /// `lines` masks are those, and it hands out the others as they are needed.
  int64_t lines, masks_per_matrix;
  int64_t *offsets, *ends;
  int32_t *steps, *masks_used;
  uint64_t* masks;
};

/// One band of the result, and where it comes from.
struct MaskedBand {
  __device__ MaskedBand(const AttentionProblem& p, const Masking& work, int64_t index)
      : matrix(index), band(take_digit(matrix, work.source.bands)), head(p.head(p.masked_matrix.first_with(matrix))) {
    const int64_t first = p.pattern_matrix(head.flat) * work.source.bands;
    source_begin = work.source.offsets[first + band];
    count = work.source.ends[first + band] - source_begin;
    begin = matrix * work.source.most_steps + source_begin - work.source.offsets[first];
  }

  int64_t matrix, band;
  Head head;
  int64_t source_begin, begin, count;
};

/// A warp's work on one tile. A lane has the words of two rows, 32 apart.
class TileMasker {
 public:
  __device__ TileMasker(const AttentionProblem& p, const Masking& work, const Head& head, int64_t own, int64_t streamed)
      : work_(work), tile_(p.route.tile), lane_(threadIdx.x % kWarp) {
    const PairTable& mask = p.rule.mask;
    if (work.owns_keys && p.route.folds > 1) streamed %= ceil_div(p.q.rows, tile_);
    own_stride_ = work.owns_keys ? mask.column_stride : mask.row_stride;
    stride_ = work.owns_keys ? mask.row_stride : mask.column_stride;
    rows_ = static_cast<int>(min((work.owns_keys ? p.k.rows : p.q.rows) - own * tile_, int64_t{tile_}));
    columns_ = static_cast<int>(min((work.owns_keys ? p.q.rows : p.k.rows) - streamed * tile_, int64_t{tile_}));
    corner_ = static_cast<const std::uint8_t*>(mask.data) + mask.start(head) +
              (own * own_stride_ + streamed * stride_) * tile_;
    line_ = own_stride_ == 0 ? streamed : own;
  }

  /// From the number of the pattern's mask, that of the two together.
  __device__ int32_t number_for(int32_t given, int64_t matrix) {
    read_words();
    const uint64_t whole = ~uint64_t{0} >> (64 - tile_);
    bool any = false, all = true;
    for_rows([&](int row, uint64_t& word) {
      word &= given == kFullTile ? whole : work_.source.masks[int64_t{given} * tile_ + row];
      any = any || word != 0, all = all && word == whole;
    });
    if (!__any_sync(kWholeWarp, any)) return kAbsentTile;
    if (__all_sync(kWholeWarp, all)) return kFullTile;
    int64_t number = line_;
    if (work_.lines == 0 || given != kFullTile)
      number = work_.lines + __shfl_sync(kWholeWarp, lane_ == 0 ? atomicAdd(work_.masks_used + matrix, 1) : 0, 0);
    number += matrix * work_.masks_per_matrix;
    for_rows([&](int row, uint64_t word) { work_.masks[number * tile_ + row] = word; });
    return static_cast<int32_t>(number);
  }

 private:
  template <class Body>
  __device__ void for_rows(const Body& body) {
    if (lane_ < tile_) body(lane_, words_[0]);
    if (lane_ + kWarp < tile_) body(lane_ + kWarp, words_[1]);
  }

  __device__ bool sees(int row, int column) const {
    return row < rows_ && column < columns_ && __ldg(corner_ + row * own_stride_ + column * stride_) != 0;
  }

  __device__ uint64_t word_of(int row) const {
    const bool low = sees(row, lane_), high = sees(row, lane_ + kWarp);
    return __ballot_sync(kWholeWarp, low) | uint64_t{__ballot_sync(kWholeWarp, high)} << kWarp;
  }

  /// Neighbouring lanes always read neighbouring bytes.
  __device__ void read_words() {
    if (own_stride_ == 0) {
      words_[0] = words_[1] = word_of(0);
    } else if (stride_ == 0) {
      for_rows([&](int row, uint64_t& word) { word = sees(row, 0) ? ~uint64_t{0} : 0; });
    } else if (work_.owns_keys) {
      for_rows([&](int row, uint64_t& word) {
#pragma unroll 16
        for (int column = 0; column < tile_; ++column) word |= uint64_t{sees(row, column)} << column;
      });
    } else {
#pragma unroll 8
      for (int row = 0; row < tile_; ++row) {
        const uint64_t word = word_of(row);
        if (row == lane_) words_[0] = word;
        if (row == lane_ + kWarp) words_[1] = word;
      }
    }
  }

  const Masking& work_;
  const int tile_, lane_;
  int rows_, columns_;
  int64_t own_stride_, stride_, line_;
  const std::uint8_t* corner_;
  uint64_t words_[2] = {};
};

__global__ void mask_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Masking work,
                            Lanes warp) {
  const int groups = work.source.groups, stride = groups + 1;
  warp.for_tasks(work.matrices * work.source.bands * work.warps_per_band, [&](int64_t task) {
    const int64_t first = take_digit(task, work.warps_per_band);
    const MaskedBand band(p, work, task);
    for (int64_t tile = first; tile < band.count * groups; tile += work.warps_per_band) {
      int64_t step = tile;
      const int64_t group = take_digit(step, groups);
      const int32_t* given = work.source.steps + (band.source_begin + step) * stride;
      int32_t number = given[1 + group];
      if (number != kAbsentTile)
        number = TileMasker(p, work, band.head, band.band * groups + group, given[0]).number_for(number, band.matrix);
      int32_t* found = work.steps + (band.begin + step) * stride;
      if (warp.lane() == 0) found[1 + group] = number;
      if (warp.lane() == 0 && group == 0) found[0] = given[0];
    }
  });
}

/// Closes up each band's steps over those that no group takes.
__global__ void compact_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Masking work,
                               Lanes warp) {
  const int stride = work.source.groups + 1;
  warp.for_tasks(work.matrices * work.source.bands, [&](int64_t task) {
    const MaskedBand band(p, work, task);
    int64_t end = band.begin;
    for (int64_t step = warp.lane(); step - warp.lane() < band.count; step += kWarp) {
      int32_t words[kMostGroups + 1];
      bool is_taken = false;
#pragma unroll
      for (int i = 0; i <= kMostGroups; ++i) {
        words[i] = step < band.count && i < stride ? work.steps[(band.begin + step) * stride + i] : kAbsentTile;
        is_taken = is_taken || (i > 0 && words[i] != kAbsentTile);
      }
      __syncwarp();
      const unsigned taken = __ballot_sync(kWholeWarp, is_taken);
      const int64_t place = end + __popc(taken & ((1U << warp.lane()) - 1));
#pragma unroll
      for (int i = 0; i <= kMostGroups; ++i) {
        if (is_taken && i < stride) work.steps[place * stride + i] = words[i];
      }
      end += __popc(taken);
    }
    if (warp.lane() == 0) work.offsets[task] = band.begin, work.ends[task] = end;
  });
}

}  // namespace

TileLists masked_lists(const AttentionProblem& p, const TileLists& lists, bool owns_keys, std::vector<Buffer>& memory) {
  const int tile = p.route.tile;
  const int64_t matrices = p.masked_matrix.count(), tiles = lists.most_steps * lists.groups;
  const bool is_one_sided = p.rule.mask.row_stride == 0 || p.rule.mask.column_stride == 0;
  Masking work{lists, owns_keys, matrices, ceil_div(tiles, 2 * lists.bands)};
  work.lines = is_one_sided ? ceil_div(std::max(p.q.rows, p.k.rows), tile) : 0;
  work.masks_per_matrix = work.lines + (is_one_sided ? lists.most_partial_tiles : tiles);
  const auto allocate = [&](const Shape& shape, DType dtype) -> auto& {
    return memory.emplace_back(shape, dtype, device());
  };
  work.masks = elements<uint64_t>(allocate({matrices, work.masks_per_matrix, tile}, DType::i64));
  work.steps = elements<int32_t>(allocate({matrices, lists.most_steps, lists.groups + 1}, DType::i32));
  work.offsets = elements<int64_t>(allocate({2, matrices, lists.bands}, DType::i64));
  work.ends = work.offsets + matrices * lists.bands;
  work.masks_used = elements<int32_t>(memory.emplace_back(Buffer::zeros({matrices}, DType::i32, device())));

  const Lanes warp(kWarp);
  launch(mask_kernel, warp.grid(matrices * lists.bands * work.warps_per_band), p, work, warp);
  launch(compact_kernel, warp.grid(matrices * lists.bands), p, work, warp);
  TileLists masked = lists;
  masked.offsets = work.offsets, masked.ends = work.ends, masked.steps = work.steps, masked.masks = work.masks;
  masked.even_length = 0;
  return masked;
}

}  // namespace lacuna::detail::cuda
