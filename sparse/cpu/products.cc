#include <algorithm>
#include <array>

#include "lacuna/sparse/detail/product_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/raw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/sparse/cpu/products.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/sparse/cpu/gathered_rows.h"
#include "lacuna/sparse/cpu/small_matrices.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
class Multiplier {
 public:
  explicit Multiplier(const SparseProduct& problem)
      : problem_(problem),
        p_(problem),
        entries_(problem.entries),
        is_sddmm_(problem.product == Product::sddmm),
        threads_(cpu::threads_for(p_.batch * std::max(entries_.stored(), entries_.rows), p_.width / 2)) {}

  /// A free thread takes the next few rows, so they need no ordering.
  void by_rows() const {
    constexpr int64_t kRowsPerTask = 64;
    for_tasks(ceil_div(entries_.rows, kRowsPerTask), [&](int64_t member, int64_t task) {
      for (int64_t row = task * kRowsPerTask; row < std::min(entries_.rows, (task + 1) * kRowsPerTask); ++row) {
        multiply_stretch(member, row, entries_.offsets[row], entries_.offsets[row + 1], p_.by_row(member, row));
      }
    });
  }

  /// In spmm, a task's part of a row that began in an earlier task is kept aside, and added afterwards in order.
  void by_entries() const {
    constexpr int64_t kEntriesPerTask = 512;
    const int64_t tasks = ceil_div(entries_.nnz, kEntriesPerTask);
    const auto* rows = elements<int64_t>(entry_rows(problem_.pattern, Device::cpu()));
    const Tensor memory = empty({is_sddmm_ ? 0 : p_.batch * tasks, p_.width}, problem_.values.options());
    T* const carries = elements<T>(memory);
    if (!is_sddmm_ && row_lengths(problem_.pattern).shortest == 0) fill(problem_.by_row, 0);
    for_tasks(tasks, [&](int64_t member, int64_t task) {
      const int64_t last = std::min(entries_.nnz, (task + 1) * kEntriesPerTask);
      for (int64_t begin = task * kEntriesPerTask; begin < last;) {
        const int64_t row = rows[begin], end = std::min(last, entries_.offsets[row + 1]);
        const bool is_carried = !is_sddmm_ && begin > entries_.offsets[row];
        multiply_stretch(member, row, begin, end,
                         is_carried ? carries + (member * tasks + task) * p_.width : p_.by_row(member, row));
        begin = end;
      }
    });
    for (int64_t at = 0; at < memory.size(0); ++at) {
      const int64_t begin = at % tasks * kEntriesPerTask;
      if (begin == entries_.offsets[rows[begin]]) continue;
      T* out = p_.by_row(at / tasks, rows[begin]);
      for (int64_t i = 0; i < p_.width; ++i) out[i] += carries[at * p_.width + i];
    }
  }

  void by_tiles() const {
    const int64_t side = entries_.side, width = p_.width, columns = problem_.by_column.size(1) / side;
    // sddmm wants each tile of keys with its rows across the lanes.
    const Tensor across =
        is_sddmm_ ? cloned(transposed(reshaped(problem_.by_column, {p_.batch, columns, side, width}), 2, 3)) : Tensor();
    const T* turned = elements<T>(across);
    for_tasks(entries_.rows, [&](int64_t member, int64_t row) {
      T* own = p_.by_row(member, row * side);
      if (!is_sddmm_) std::fill_n(own, side * width, 0);
      for (int64_t tile = entries_.offsets[row]; tile < entries_.offsets[row + 1]; ++tile) {
        const int64_t column = entries_.first_column(row) + entries_.columns[tile];
        T* values = p_.values(member) + tile * side * side;
        if (is_sddmm_)
          SmallProduct<T>{values, side, own,   width, 1, turned + (member * columns + column) * side * width,
                          side,   side, width, side}
              .assign();
        else
          SmallProduct<T>{own, width, values, side, 1, p_.by_column(member, column * side), width, side, side, width}
              .add();
      }
    });
  }

 private:
  template <class Body>
  void for_tasks(int64_t per_member, const Body& body) const {
    cpu::parallel_tasks(p_.batch * per_member, threads_,
                        [&](int64_t task, int /*thread*/) { body(task / per_member, task % per_member); });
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

  const SparseProduct& problem_;
  ProductArrays<T> p_;
  Entries entries_;
  bool is_sddmm_;
  int threads_;
};

void multiply_sparse(const SparseProduct& problem) {
  with_real_type(problem.values.dtype(), [&]<class T>() {
    const Multiplier<T> multiplier(problem);
    if (problem.kernel == ProductKernel::tiles) return multiplier.by_tiles();
    return problem.kernel == ProductKernel::rows ? multiplier.by_rows() : multiplier.by_entries();
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(multiply_sparse);
constinit const ProductKernels ProductKernels::cpu{LACUNA_BEST_TARGET(multiply_sparse)};

}  // namespace lacuna::detail
#endif
