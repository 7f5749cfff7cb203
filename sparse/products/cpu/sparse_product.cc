// Gustavson's method: a thread gathers one row of the product at a time, in arrays with a place for every column.

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "lacuna/sparse/pattern/cpu/segments.h"
#include "lacuna/sparse/products/sparse_product_kernels.h"

namespace lacuna::detail {
namespace {

/// A bit for each column, and two more levels with a bit for each word below, so that listing them in order skips the
/// empty stretches.
class ColumnSet {
 public:
  static int64_t words_for(int64_t width) { return round_up((width >> 6) + (width >> 12) + (width >> 18) + 3, 16); }

  /// The words are zero, and drain() leaves them so.
  ColumnSet(uint64_t* words, int64_t width)
      : levels_{words, words + (width >> 6) + 1, words + (width >> 6) + (width >> 12) + 2}, tops_((width >> 18) + 1) {}

  void add(uint64_t column) const {
    levels_[0][column >> 6] |= uint64_t{1} << (column & 63);
    levels_[1][column >> 12] |= uint64_t{1} << (column >> 6 & 63);
    levels_[2][column >> 18] |= uint64_t{1} << (column >> 12 & 63);
  }

  /// Returns the end of the list.
  int32_t* drain(int32_t* out) const {
    for (int64_t word = 0; word < tops_; ++word) out = drain<2>(word, out);
    return out;
  }

 private:
  template <int kLevel>
  int32_t* drain(int64_t word, int32_t* out) const {
    for (uint64_t bits = std::exchange(levels_[kLevel][word], 0); bits != 0; bits &= bits - 1) {
      const int64_t below = word * 64 + std::countr_zero(bits);
      if constexpr (kLevel == 0)
        *out++ = static_cast<int32_t>(below);
      else
        out = drain<kLevel - 1>(below, out);
    }
    return out;
  }

  std::array<uint64_t*, 3> levels_;
  int64_t tops_;
};

/// All the threads' scratch arrays, of this length, hold no more elements than there are pairs.
int parts_for(const Meetings& m, int64_t scratch) {
  return static_cast<int>(std::clamp<int64_t>(m.by_row.total / scratch, 1, cpu::threads_for(m.by_row.total, 4)));
}

/// Calls visit(entry of a, begin, end) with each row of b that a row of a meets.
template <class T = int32_t, class Visit>
void for_met_rows(const Meetings& m, int64_t row, const Visit& visit, const T* b_values = nullptr) {
  constexpr int64_t kAhead = 4;
  const int64_t *offsets = m.b.offsets, last = m.a.nnz - 1;
  const int32_t* met = m.a.columns;
  for (int64_t entry = m.a.offsets[row], end = m.a.offsets[row + 1]; entry < end; ++entry) {
    __builtin_prefetch(offsets + met[std::min(entry + 3 * kAhead, last)]);
    const int64_t soon = offsets[met[std::min(entry + kAhead, last)]];
    __builtin_prefetch(m.b.columns + soon);
    if (b_values != nullptr) __builtin_prefetch(b_values + soon);
    visit(entry, offsets[met[entry]], offsets[met[entry] + 1]);
  }
}

CsrBuffers find_product_pattern(const Meetings& m) {
  const int64_t rows = m.a.rows, width = m.b.width, words = ColumnSet::words_for(width);
  const int parts = parts_for(m, words);
  const Buffer sets = Buffer::zeros({parts, words}, DType::i64, Device::cpu());
  const Buffer offsets({rows + 1}, DType::i64, Device::cpu()), bounds({rows + 1}, DType::i64, Device::cpu());
  int64_t *offset = elements<int64_t>(offsets), *bound = elements<int64_t>(bounds);
  // Each row is first listed in room for as many columns as it could have.
  offset[0] = bound[0] = 0;
  for (int64_t row = 0; row < rows; ++row)
    bound[row + 1] = bound[row] + std::min(m.by_row.offsets[row + 1] - m.by_row.offsets[row], width);
  const Buffer room({bound[rows]}, DType::i32, Device::cpu());
  cpu::for_segments(m.by_row, parts, [&](int64_t row, int64_t part) {
    const ColumnSet set(elements<uint64_t>(sets) + part * words, width);
    for_met_rows(m, row, [set, columns = m.b.columns](int64_t /*entry*/, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) set.add(columns[i]);
    });
    int32_t* listed = elements<int32_t>(room) + bound[row];
    offset[row + 1] = bound[row + 1] == bound[row] ? 0 : set.drain(listed) - listed;
  });
  std::partial_sum(offset, offset + rows + 1, offset);
  const Buffer columns({offset[rows]}, DType::i32, Device::cpu());
  cpu::for_segments(m.by_row, parts, [&](int64_t row, int64_t /*part*/) {
    std::copy_n(elements<int32_t>(room) + bound[row], offset[row + 1] - offset[row],
                elements<int32_t>(columns) + offset[row]);
  });
  return {offsets, columns};
}

template <class T>
void sum_products(const SparseProductSums& p) {
  const Meetings& m = p.meetings;
  T *a = static_cast<T*>(p.values[p.kA]), *b = static_cast<T*>(p.values[p.kB]), *c = static_cast<T*>(p.values[p.kC]);
  // Any row may add to any of b's sums, so each thread has its own.
  const int64_t width = m.b.width, b_sums = p.result == p.kB ? m.b.nnz : 0;
  const int parts = parts_for(m, width + b_sums);
  const Buffer dense_rows({parts, width}, DType::f64, Device::cpu());
  const Buffer all_sums = Buffer::zeros({parts, b_sums}, DType::f64, Device::cpu());
  const int32_t *b_columns = m.b.columns, *c_columns = p.c.columns;
  cpu::for_segments(m.by_row, parts, [&](int64_t row, int64_t part) {
    double *dense = elements<double>(dense_rows) + part * width, *sums = elements<double>(all_sums) + part * b_sums;
    const int64_t first = p.c.offsets[row], last = p.c.offsets[row + 1];
    for (int64_t i = first; i < last; ++i) dense[c_columns[i]] = p.result == p.kC ? 0 : c[i];
    const auto meet = [&](int64_t entry, int64_t begin, int64_t end) {
      double own = p.result == p.kA ? 0 : a[entry];
      if (p.result == p.kC) {
        for (int64_t i = begin; i < end; ++i) dense[b_columns[i]] += own * b[i];
      } else if (p.result == p.kB) {
        for (int64_t i = begin; i < end; ++i) sums[i] += own * dense[b_columns[i]];
      } else {
        for (int64_t i = begin; i < end; ++i) own += b[i] * dense[b_columns[i]];
        a[entry] = static_cast<T>(own);
      }
    };
    p.result == p.kB ? for_met_rows(m, row, meet, sums) : for_met_rows(m, row, meet, b);
    for (int64_t i = first; p.result == p.kC && i < last; ++i) c[i] = static_cast<T>(dense[c_columns[i]]);
  });
  cpu::parallel_for(b_sums, parts, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      double total = 0;
      for (int part = 0; part < parts; ++part) total += elements<double>(all_sums)[part * b_sums + i];
      b[i] = static_cast<T>(total);
    }
  });
}

void find_product_sums(const SparseProductSums& sums) {
  with_real_type(sums.dtype, [&]<class T>() { sum_products<T>(sums); });
}

}  // namespace

constinit const SparseProductKernels SparseProductKernels::cpu{find_product_pattern, find_product_sums};

}  // namespace lacuna::detail
