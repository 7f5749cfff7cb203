// Products and transposes of tiles in the L1 cache. It is compiled once for each instruction set, hence the toggling
// guard.
#if defined(LACUNA_SPARSE_CPU_SMALL_MATRICES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_CPU_SMALL_MATRICES_H
#undef LACUNA_SPARSE_CPU_SMALL_MATRICES_H
#else
#define LACUNA_SPARSE_CPU_SMALL_MATRICES_H
#endif

#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// c [rows, columns] = a [rows, depth] b [depth, columns]. Elements of a are broadcast one by one, so it may have any
/// strides and needs no packing. Rows of b and c are vectors: `columns` is a multiple of 16.
template <class T>
struct SmallProduct {
  T* c;
  int64_t c_pitch;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t b_pitch;
  int64_t rows, depth, columns;

  void assign() const { run(false); }
  void add() const { run(true); }

 private:
  static constexpr bool kManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;

  void run(bool adds) const {
    int64_t column = 0;
    if constexpr (kManyRegisters) strips<6, 4>(column, adds);
    strips<kManyRegisters ? 8 : 6, 2>(column, adds);
    strips<8, 1>(column, adds);
  }

  template <int kRows, int kVectors>
  HWY_INLINE void strips(int64_t& column, bool adds) const {
    for (; column + kVectors * kLanes<T> <= columns; column += kVectors * kLanes<T>) {
      int64_t row = 0;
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
        const Vec<T> factor = splat(left[i * row_stride]);
        HWY_UNROLL(4)
        for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, values[j], sums[i][j]);
      }
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kRows; ++i) {
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[i][j], tag, out + i * out_pitch + j * kLanes<T>);
    }
  }
};

/// Writes the transpose of [rows, columns], both multiples of 16, as a contiguous matrix.
template <class T>
void transpose_matrix(T* to, const T* from, int64_t pitch, int64_t rows, int64_t columns) {
  constexpr int kSide = kLanes<T>;
  const Tag<T> tag;
  for (int64_t top = 0; top < rows; top += kSide) {
    for (int64_t left = 0; left < columns; left += kSide) {
      Vec<T> square[kSide];
      HWY_UNROLL(16)
      for (int i = 0; i < kSide; ++i) square[i] = hn::LoadU(tag, from + (top + i) * pitch + left);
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
      for (int i = 0; i < kSide; ++i) hn::StoreU(square[i], tag, to + (left + i) * rows + top);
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
