// Brings the rows that a kernel gathers near to the core: by copying them together, or by asking for them early. It is
// compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_SPARSE_ATTENTION_CPU_NEAR_ROWS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_ATTENTION_CPU_NEAR_ROWS_H
#undef LACUNA_SPARSE_ATTENTION_CPU_NEAR_ROWS_H
#else
#define LACUNA_SPARSE_ATTENTION_CPU_NEAR_ROWS_H
#endif

#include <array>
#include <span>

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// Rows that lie far apart, as in [rows, H, D], crowd into a few of the cache's sets and spread over many pages. If
/// they are many and each is gathered often, it pays to copy one head's together.
inline bool suits_packing(const AttentionProblem& problem, const Heads& first, const Heads& second, int64_t entries) {
  constexpr int64_t kFewBytes = 1 << 20, kLeastGathersOfEach = 8;
  const int64_t stride = first.row_stride + second.row_stride;
  return stride > first.width + second.width && entries >= kLeastGathersOfEach * first.rows &&
         first.rows * stride * element_size(problem.dtype) >= kFewBytes;
}

/// Makes arrays into room for one head, with their rows side by side. A further cache line staggers them over the sets.
template <class T>
Buffer pack(std::initializer_list<Heads*> arrays) {
  int64_t pitch = 64 / sizeof(T);
  for (const Heads* array : arrays) pitch += array->width;
  Buffer memory({(*arrays.begin())->rows, pitch}, dtype_of<T>(), Device::cpu());
  T* next = elements<T>(memory);
  for (Heads* array : arrays) {
    *array = {.data = next, .row_stride = pitch, .heads = array->heads, .rows = array->rows, .width = array->width};
    next += array->width;
  }
  return memory;
}

template <class T>
void copy_rows(const Heads& to, const Heads& from, const Head& head, int64_t begin, int64_t end) {
  constexpr int64_t kAhead = 8;
  for (int64_t row = begin; row < end; ++row) {
    for (const Heads* array : {&to, &from})
      prefetch_row(array->row<T>(head, std::min(row + kAhead, end - 1)), to.width);
    for_spans<T>(to.width, [in = from.row<T>(head, row), out = to.row<T>(head, row)](auto span)
                               HWY_ATTR { span.store(out, span.load(in)); });
  }
}

/// The addresses of the first two cache lines of some rows in each of four arrays at most. The processor follows on
/// from those.
template <class T, int kMostRows>
class RowsAhead {
 public:
  std::span<const void* const> list(std::span<const int32_t> rows, const Head& head,
                                    std::initializer_list<const Heads*> arrays) {
    constexpr int64_t kLine = 64 / sizeof(T);
    std::size_t count = 0;
    for (const Heads* array : arrays) {
      const T* first = array->row<T>(head);
      const int64_t stride = array->row_stride, width = array->width;
      for (const int32_t row : rows) {
        lines_[count++] = first + row * stride;
        if (width > kLine) lines_[count++] = first + row * stride + kLine;
      }
    }
    return {lines_.data(), count};
  }

 private:
  std::array<const void*, std::size_t{8} * kMostRows> lines_;
};

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
