// The products of attention's tiles, in float32 or in bf16. It is compiled once for each instruction set, hence the
// toggling guard.
#if defined(LACUNA_SPARSE_ATTENTION_CPU_TILE_PRODUCTS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_ATTENTION_CPU_TILE_PRODUCTS_H
#undef LACUNA_SPARSE_ATTENTION_CPU_TILE_PRODUCTS_H
#else
#define LACUNA_SPARSE_ATTENTION_CPU_TILE_PRODUCTS_H
#endif

#include "lacuna/ops/cpu/packing.h"
#include "lacuna/sparse/attention/kernels/problem.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// A tile is [keys, queries], and its first key is `left`. The band's own factors must have been prepared.
class TileProducts {
 public:
  /// The scratch has room for a tile's rows of k or of v.
  TileProducts(const AttentionProblem& p, const Head& head, float* scratch)
      : head_(head), tile_(p.route.tile), in_pairs_(kHasPairs && p.route.bf16_tiles), turned_(scratch) {}

  /// A band's rows in float32, padded with zeros.
  void load_rows(float* to, const Heads& from, int64_t top) const {
    if (in_pairs_) return rows_of<Bf16, Pairing::none>(from, top).copy_to(to, from.width, tile_, from.width);
    rows_of<float, Pairing::none>(from, top).copy_to(to, from.width, tile_, from.width);
  }

  /// Turns a contiguous matrix into a right factor, in place.
  void prepare(float* matrix, int64_t rows, int64_t columns) const {
    if constexpr (kHasPairs) {
      if (in_pairs_)
        Units<float, float, Pairing::across>{matrix, columns, rows, columns}.copy_to(matrix, columns, rows / 2,
                                                                                     columns);
    }
  }

  /// tile = the keys' rows times `across` [width, queries]
  void find_tile(float* tile, const Heads& keys, int64_t left, const float* across) const {
    const int64_t count = count_from(keys, left);
    if (!in_pairs_)
      return Plain{tile,       tile_, keys.row<float>(head_, left), keys.row_stride, 1, across, tile_, count,
                   keys.width, tile_}
          .assign();
    const auto* rows = reinterpret_cast<const float*>(keys.row<Bf16>(head_, left));
    Paired{tile, tile_, rows, keys.row_stride / 2, 1, across, tile_, count, keys.width / 2, tile_}.assign();
  }

  /// across [width, queries] += the transpose of the keys' rows times the tile. It may overwrite `spare`, which may be
  /// the tile.
  void add_to_queries(float* across, const Heads& keys, int64_t left, const float* tile, float* spare) const {
    const int64_t count = count_from(keys, left);
    if (!in_pairs_)
      return Plain{across, tile_, keys.row<float>(head_, left), 1, keys.row_stride, tile, tile_, keys.width,
                   count,  tile_}
          .add();
    if constexpr (kHasPairs) {
      Units<float, float, Pairing::across>{tile, tile_, count, tile_}.copy_to(spare, tile_, tile_ / 2, tile_);
      rows_of<Bf16, Pairing::across>(keys, left).transpose_to(turned_, half_tile(), half_tile(), keys.width);
      Paired{across, tile_, turned_, half_tile(), 1, spare, tile_, keys.width, tile_ / 2, tile_}.add();
    }
  }

  /// The keys' rows of the gradient += the tile times `rows` [queries, width]. It may overwrite the tile.
  void add_to_keys(const Heads& gradient, int64_t left, float* tile, const float* rows, int64_t queries) const {
    const int64_t count = count_from(gradient, left), width = gradient.width;
    float* sums = gradient.row<float>(head_, left);
    if (!in_pairs_) return Plain{sums, gradient.row_stride, tile, tile_, 1, rows, width, count, queries, width}.add();
    if constexpr (kHasPairs) {
      Units<float, float, Pairing::along>{tile, tile_, count, queries}.copy_to(tile, tile_, count, half_tile());
      Paired{sums, gradient.row_stride, tile, tile_, 1, rows, width, count, tile_ / 2, width}.add();
    }
  }

 private:
  using Bf16 = hwy::bfloat16_t;
  using Plain = SmallProduct<float>;
  using Paired = SmallProduct<float, kHasPairs>;

  int64_t count_from(const Heads& array, int64_t first) const { return std::min(tile_, array.rows - first); }
  int64_t half_tile() const { return round_up(tile_ / 2, kLanes<float>); }

  template <class Stored, Pairing kPairing>
  Units<float, Stored, kPairing> rows_of(const Heads& array, int64_t first) const {
    return {array.row<Stored>(head_, first), array.row_stride, count_from(array, first), array.width};
  }

  Head head_;
  int64_t tile_;
  bool in_pairs_;
  float* turned_;
};

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
