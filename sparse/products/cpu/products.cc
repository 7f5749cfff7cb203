#include <algorithm>
#include <array>

#include "lacuna/sparse/products/kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/products/cpu/products.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/packing.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

struct Bf16 {
  explicit operator double() const { return hwy::F32FromBF16(value); }

  hwy::bfloat16_t value;
};

template <class T>
class Multiplier {
 public:
  explicit Multiplier(const SparseProduct& problem)
      : p_{problem},
        entries_(problem.entries),
        is_sddmm_(problem.product == PatternProduct::sddmm),
        threads_(cpu::threads_for(p_.batch * std::max(entries_.stored(), entries_.rows), p_.width / 2)),
        totals_({is_sddmm_ ? 0 : threads_, entries_.side * p_.width}, DType::f64, Device::cpu()) {}

  /// A free thread takes the next few rows, so they need no ordering.
  void by_rows() const {
    constexpr int64_t kRowsPerTask = 64;
    for_tasks(ceil_div(entries_.rows, kRowsPerTask), [&](int64_t member, int64_t task, int thread) {
      for (int64_t row = task * kRowsPerTask; row < std::min(entries_.rows, (task + 1) * kRowsPerTask); ++row) {
        T* own = p_.by_row(member, row);
        for_pieces(row, own, thread,
                   [&](int64_t begin, int64_t end) { multiply_stretch(member, row, begin, end, own); });
      }
    });
  }

  /// In spmm, a task's part of a row that began in an earlier task is kept aside, and added afterwards in order.
  void by_entries(const int64_t* rows) const {
    constexpr int64_t kEntriesPerTask = 512;
    const int64_t tasks = ceil_div(entries_.nnz, kEntriesPerTask);
    const Buffer memory({is_sddmm_ ? 0 : p_.batch * tasks, p_.width}, dtype_of<T>(), Device::cpu());
    T* const carries = elements<T>(memory);
    for_tasks(tasks, [&](int64_t member, int64_t task, int /*thread*/) {
      const int64_t last = std::min(entries_.nnz, (task + 1) * kEntriesPerTask);
      for (int64_t begin = task * kEntriesPerTask; begin < last;) {
        const int64_t row = rows[begin], end = std::min(last, entries_.offsets[row + 1]);
        const bool is_carried = !is_sddmm_ && begin > entries_.offsets[row];
        multiply_stretch(member, row, begin, end,
                         is_carried ? carries + (member * tasks + task) * p_.width : p_.by_row(member, row));
        begin = end;
      }
    });
    auto* const totals = elements<double>(totals_);
    for (int64_t at = 0; at < memory.size(0); ++at) {
      const int64_t begin = at % tasks * kEntriesPerTask, earlier = begin - entries_.offsets[rows[begin]];
      if (earlier == 0) continue;
      T* out = p_.by_row(at / tasks, rows[begin]);
      if (earlier <= kEntriesPerTask) std::copy_n(out, p_.width, totals);
      for (int64_t i = 0; i < p_.width; ++i) out[i] = static_cast<T>(totals[i] += carries[at * p_.width + i]);
    }
  }

  /// The operands are Stored, which is T or Bf16.
  template <class Stored>
  void by_tiles(const SparseProduct& problem) const {
    constexpr bool kInPairs = !std::is_same_v<Stored, T>;
    const ProductArrays<Stored> given(problem);
    const int64_t side = entries_.side, width = p_.width;
    const Buffer scratch({kInPairs ? threads_ : 0, side * width}, DType::f32, Device::cpu());
    for_tasks(entries_.rows, [&](int64_t member, int64_t row, int thread) {
      const cpu::AmxScope tiles(kInPairs);
      T* own = is_sddmm_ ? nullptr : p_.by_row(member, row * side);
      for_pieces(row, own, thread, [&](int64_t begin, int64_t end) {
        if (!is_sddmm_) std::fill_n(own, side * width, 0);
        for (int64_t tile = begin; tile < end; ++tile) {
          const Stored *left = is_sddmm_ ? given.by_row(member, row * side) : given.values(member) + tile * side * side,
                       *right = given.by_column(member, (entries_.first_column(row) + entries_.columns[tile]) * side);
          const int64_t depth = (is_sddmm_ ? width : side) / (kInPairs ? 2 : 1), columns = is_sddmm_ ? side : width;
          const SmallProduct<T, kInPairs> product{
              is_sddmm_ ? p_.values(member) + tile * side * side : own,
              columns,
              reinterpret_cast<const T*>(left),
              depth,
              1,
              as_factor(right, elements<T>(scratch) + (kInPairs ? thread : 0) * side * width),
              columns,
              side,
              depth,
              columns};
          is_sddmm_ ? product.assign() : product.add();
        }
      });
      if (problem.present == nullptr || are_finite(own, side * width)) return;
      for (int64_t at = 0; at < side * width; ++at)
        own[at] = static_cast<T>(
            given.template sum_of_entries<double>(problem.present, nullptr, member, row, at / width, at % width));
    });
  }

 private:
  /// One tile's rows of the operand that goes by column.
  const T* as_factor(const T* rows, T* /*scratch*/) const { return rows; }
  const T* as_factor(const Bf16* rows, T* scratch) const {
    const int64_t side = entries_.side, width = p_.width;
    if (is_sddmm_)
      Units<T, Bf16, Pairing::along>{rows, width, side, width}.transpose_to(scratch, side, side,
                                                                            round_up(width / 2, 16));
    else
      Units<T, Bf16, Pairing::across>{rows, width, side, width}.copy_to(scratch, width, side / 2, width);
    return scratch;
  }

  template <class Body>
  void for_tasks(int64_t per_member, const Body& body) const {
    cpu::parallel_tasks(p_.batch * per_member, threads_,
                        [&](int64_t task, int thread) { body(task / per_member, task % per_member, thread); });
  }

  /// Calls multiply(begin, end) for a row's entries or tiles. In spmm that leaves a sum in `own`, and a long row is
  /// summed in pieces, or its later terms would be lost in rounding.
  template <class Multiply>
  void for_pieces(int64_t row, T* own, int thread, const Multiply& multiply) const {
    constexpr int64_t kPiece = 8192;
    const int64_t first = entries_.offsets[row], last = entries_.offsets[row + 1];
    if (is_sddmm_ || (last - first) * entries_.side <= kPiece) return multiply(first, last);
    const int64_t count = totals_.size(1), step = ceil_div(kPiece, entries_.side);
    double* const totals = elements<double>(totals_) + thread * count;
    std::fill_n(totals, count, 0);
    for (int64_t begin = first; begin < last; begin += step) {
      multiply(begin, std::min(last, begin + step));
      for (int64_t i = 0; i < count; ++i) own[i] = static_cast<T>(totals[i] += own[i]);
    }
  }

  /// Some entries of one row: sddmm reads `own`, and spmm writes it.
  void multiply_stretch(int64_t member, int64_t row, int64_t begin, int64_t end, T* own) const {
    constexpr int64_t kChunk = 32;
    const T* others = p_.by_column(member, entries_.first_column(row));
    std::array<const T*, kChunk> rows;
    if (!is_sddmm_) std::fill_n(own, p_.width, 0);
    for (; begin < end; begin += kChunk) {
      const auto count = static_cast<int>(std::min(kChunk, end - begin));
      for (int i = 0; i < count; ++i) prefetch_row(rows[i] = others + entries_.columns[begin + i] * p_.width, p_.width);
      if (is_sddmm_) {
        std::fill(rows.begin() + count, rows.begin() + round_up(count, kLanes<T>), rows[0]);
        for_spans<T>(count, [&](auto span) HWY_ATTR {
          span.store(p_.values(member) + begin, dot_rows(own, &rows[span.begin], p_.width));
        });
      } else {
        add_rows<T>(own, 1, p_.values(member) + begin, rows.data(), count, p_.width);
      }
    }
  }

  ProductArrays<T> p_;
  Entries entries_;
  bool is_sddmm_;
  int threads_;
  Buffer totals_;  // A row of the result, or a row of its tiles, for each thread.
};

void by_rows(const SparseProduct& p) {
  with_real_type(p.dtype, [&]<class T>() { Multiplier<T>(p).by_rows(); });
}
void by_entries(const SparseProduct& p) {
  with_real_type(p.dtype, [&]<class T>() { Multiplier<T>(p).by_entries(p.entry_rows); });
}
void by_tiles(const SparseProduct& p) {
  if constexpr (kHasPairs) {
    if (p.dtype == DType::bf16) return Multiplier<float>(p).by_tiles<std::conditional_t<kHasPairs, Bf16, float>>(p);
  }
  with_real_type(p.dtype, [&]<class T>() { Multiplier<T>(p).template by_tiles<T>(p); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const ProductKernels ProductKernels::cpu{LACUNA_BEST_TARGET(by_rows), LACUNA_BEST_TARGET(by_entries),
                                                   LACUNA_BEST_TARGET(by_tiles)};

}  // namespace lacuna::detail
#endif
