#include <algorithm>
#include <array>

#include "lacuna/ops/detail/count_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

template <class T>
void scan_lines(T* out, const T* x, int64_t outer, int64_t length, int64_t inner, bool backwards) {
  constexpr int64_t kStrip = 2048;  // Threads on narrower strips would prefetch each other's lines.
  const int64_t strips = ceil_div(inner, kStrip), step = backwards ? -inner : inner;
  cpu::parallel_for(outer * strips, length * std::min(inner, kStrip), [=](int64_t begin, int64_t end) {
    std::array<RunningSum<T>, kStrip> sums;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % strips * kStrip, width = std::min(kStrip, inner - column);
      int64_t at = (task / strips * length + (backwards ? length - 1 : 0)) * inner + column;
      if (inner == 1) {
        RunningSum<T> sum = 0;
        for (int64_t i = 0; i < length; ++i, at += step) out[at] = static_cast<T>(sum += x[at]);
        continue;
      }
      std::fill_n(sums.begin(), width, 0);
      for (int64_t row = 0; row < length; ++row, at += step) {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) out[at + i] = static_cast<T>(sums[i] += x[at + i]);
      }
    }
  });
}

void scan_middle(const RawArray& out, const RawArray& x, bool backwards) {
  with_compute_type(x.dtype(), [&]<class T>() {
    scan_lines(elements<T>(out), elements<T>(x), x.size(0), x.size(1), x.size(2), backwards);
  });
}

void list_marked(const RawArray& out, const RawArray& mask) {
  constexpr int64_t kBlock = 1024;
  const int last = static_cast<int>(out.size(1)) - 1;
  const int64_t width = mask.size(last);
  auto* to = elements<int64_t>(out);
  std::array<int64_t, kMaxRank> index{};
  std::array<int64_t, kBlock> found{};
  for (const auto *row = elements<std::uint8_t>(mask), *end = row + mask.numel(); row < end; row += width) {
    for (int64_t first = 0; first < width; first += kBlock) {
      // A branch for each element would often be mispredicted.
      int64_t count = 0;
      for (int64_t at = first; at < std::min(width, first + kBlock); count += row[at++]) found[count] = at;
      for (int dim = 0; dim <= last; ++dim) {
        for (int64_t i = 0; i < count; ++i) to[i * (last + 1) + dim] = dim == last ? found[i] : index[dim];
      }
      to += count * (last + 1);
    }
    for (int dim = last - 1; dim >= 0 && ++index[dim] == mask.size(dim); --dim) index[dim] = 0;
  }
}

void tally_numbers(const RawArray& counts, const RawArray& index) {
  auto* totals = elements<int64_t>(counts);
  const auto* numbers = elements<int64_t>(index);
  for (int64_t i = 0, count = index.numel(); i < count; ++i) ++totals[numbers[i]];
}

void search_rows(const RawArray& out, const RawArray& sums, const RawArray& shares) {
  const int64_t count = out.size(-1), length = sums.size(-1);
  cpu::parallel_for(out.numel(), 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const double *row = elements<double>(sums) + i / count * length, *last = row + length - 1;
      elements<int64_t>(out)[i] = std::upper_bound(row, last, elements<double>(shares)[i] * *last) - row;
    }
  });
}

}  // namespace

constinit const CountKernels CountKernels::cpu{scan_middle, list_marked, tally_numbers, search_rows};

}  // namespace lacuna::detail
