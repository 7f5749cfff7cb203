// Products and transposes of tiles in the L1 cache. It is compiled once for each instruction set, hence the toggling
// guard.
#if defined(LACUNA_OPS_CPU_SMALL_MATRICES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_OPS_CPU_SMALL_MATRICES_H
#undef LACUNA_OPS_CPU_SMALL_MATRICES_H
#else
#define LACUNA_OPS_CPU_SMALL_MATRICES_H
#endif

#include "lacuna/ops/cpu/amx.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

// A pair is two bf16 in the bits of one float. These may run only if multiplies_bf16(). They are in assembly to spare
// the build a fourth set of every kernel.

inline constexpr bool kHasPairs = HWY_TARGET == HWY_AVX3;

/// sums + both products of each lane's pairs
template <class V>
HWY_INLINE V add_pair_products(V a, V b, V sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
}

/// Rounds the lanes of `low`, and then those of `high`.
template <class V>
HWY_INLINE V pairs_along(V low, V high) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low.raw) : "v"(high.raw));
  return low;
}

/// Rounds each lane of `first` and of `second` to one pair.
template <class V>
HWY_INLINE V pairs_across(V first, V second) {
  const hn::Repartition<std::uint16_t, hn::DFromV<V>> tag;
  const auto place = hn::Iota(tag, 0);
  const auto order = hn::ShiftRight<1>(place) + (place & hn::Set(tag, 1)) * hn::Set(tag, hn::MaxLanes(tag) / 2);
  const auto rounded = hn::BitCast(tag, pairs_along(first, second));
  return hn::BitCast(hn::DFromV<V>(), hn::TableLookupLanes(rounded, hn::IndicesFromVec(tag, order)));
}

/// c [rows, columns] = a [rows, depth] b [depth, columns]. Elements of a are broadcast one by one, so it may have any
/// strides and needs no packing. Rows of b and c are vectors: `columns` is a multiple of their length.
/// With `kPairs`, an element of a or b is a pair of neighbouring terms, and in an AmxScope it uses the matrix units.
template <class T, bool kPairs = false>
struct SmallProduct {
  T* c;
  int64_t c_pitch;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t b_pitch;
  int64_t rows, depth, columns;

  static constexpr bool kManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;
  static constexpr int64_t kBestColumns = (kManyRegisters ? 4 : 2) * kLanes<T>;

  void assign() const { run(false); }
  void add() const { run(true); }

 private:
  void run(bool adds) const {
    int64_t top = 0, column = 0;
    if constexpr (kPairs) {
      if (a_depth_stride == 1 && depth % 16 == 0 && cpu::AmxScope::is_open()) top = rows / 16 * 16;
      if (top > 0) cpu::AmxProduct{c, a, b, c_pitch, a_row_stride, b_pitch, top, depth, columns, adds}.run();
    }
    if constexpr (kManyRegisters) strips<6, 4>(top, column, adds), strips<8, 3>(top, column, adds);
    strips<kManyRegisters ? 8 : 6, 2>(top, column, adds);
    strips<8, 1>(top, column, adds);
  }

  template <int kRows, int kVectors>
  HWY_INLINE void strips(int64_t top, int64_t& column, bool adds) const {
    for (; column + kVectors * kLanes<T> <= columns; column += kVectors * kLanes<T>) {
      int64_t row = top;
      // Eight rows left go as two blocks of four: a block of two would leave the FMA units waiting.
      for (; row + kRows <= rows && (kRows == 8 || rows - row != 8); row += kRows)
        block<kRows, kVectors>(row, column, adds);
      for (; row + 4 <= rows; row += 4) block<4, kVectors>(row, column, adds);
      for (; row < rows; ++row) block<1, kVectors>(row, column, adds);
    }
  }

  /// The sums stay in registers.
  template <int kRows, int kVectors>
  HWY_INLINE void block(int64_t row, int64_t column, bool adds) const {
    const Tag<T> tag;
    T* const out = c + row * c_pitch + column;
    const int64_t out_pitch = c_pitch, row_stride = a_row_stride;
    Vec<T> sums[kRows][kVectors];
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = adds ? hn::LoadU(tag, out + i * out_pitch + j * kLanes<T>) : hn::Zero(tag);
    }
    const T *left = a + row * row_stride, *right = b + column;
    for (int64_t step = depth; step > 0; --step, left += a_depth_stride, right += b_pitch) {
      Vec<T> values[kVectors];
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) values[j] = hn::LoadU(tag, right + j * kLanes<T>);
      HWY_UNROLL(8)
      for (int i = 0; i < kRows; ++i) {
        T element;
        hwy::CopyBytes<sizeof(T)>(left + i * row_stride, &element);  // Pairs were written as bf16.
        const Vec<T> factor = splat(element);
        HWY_UNROLL(4)
        for (int j = 0; j < kVectors; ++j) {
          if constexpr (kPairs)
            sums[i][j] = add_pair_products(factor, values[j], sums[i][j]);
          else
            sums[i][j] = hn::MulAdd(factor, values[j], sums[i][j]);
        }
      }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[i][j], tag, out + i * out_pitch + j * kLanes<T>);
    }
  }
};

/// Writes the transpose of the square whose rows are row(0), row(1) and so on.
template <class T, class Row>
HWY_INLINE void transpose_square(T* to, int64_t pitch, const Row& row) {
  constexpr int kSide = kLanes<T>;
  Vec<T> square[kSide];
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) square[i] = row(i);
  // Each round moves one bit of an element's column into its row.
  HWY_UNROLL(4)
  for (int bit = 1; bit < kSide; bit *= 2) {
    Vec<T> mixed[kSide];
    HWY_UNROLL(8)
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[i] = even_lanes(square[2 * i], square[2 * i + 1]);
      mixed[i + kSide / 2] = odd_lanes(square[2 * i], square[2 * i + 1]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kSide; ++i) square[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) hn::StoreU(square[i], Tag<T>(), to + i * pitch);
}

/// Writes the transpose of [rows, columns], both multiples of 16, as a contiguous matrix.
template <class T>
void transpose_matrix(T* to, const T* from, int64_t pitch, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += kLanes<T>) {
    for (int64_t left = 0; left < columns; left += kLanes<T>) {
      transpose_square(to + left * rows + top, rows,
                       [&](int i) HWY_ATTR { return hn::LoadU(Tag<T>(), from + (top + i) * pitch + left); });
    }
  }
}

/// For a multiple of 16 values. It may say no if their sum overflows.
template <class T>
bool are_finite(const T* values, int64_t count) {
  Vec<T> sums = splat<T>(0), others = sums;
  for (int64_t at = 0; at < count; at += kLanes<T>) {
    sums += hn::LoadU(Tag<T>(), values + at);
    std::swap(sums, others);  // Two chains halve the wait for each sum.
  }
  return hn::AllTrue(Tag<T>(), hn::IsFinite(sums + others));
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
