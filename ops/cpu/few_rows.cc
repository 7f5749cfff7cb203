// Products with few rows, as in decoding. They take the time of reading the weights, so those are read once, in place.

#include <algorithm>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/few_rows.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// The lines of b that are read side by side.
constexpr int kLines = 4;

/// Some columns of one matrix of the result, which holds the bias already.
template <class Weight>
struct Strip {
  /// For a column-major b. Columns past the end repeat the last.
  template <int kRows>
  HWY_INLINE void add_dots(int64_t row, int64_t column, int64_t first, int64_t count) const {
    Vec<float> sums[kRows][kLines];
    const Weight* lines[kLines];
    HWY_UNROLL(4)
    for (int j = 0; j < kLines; ++j) {
      lines[j] = b + std::min(column + j, columns - 1) * p.b.pitch + first;
      HWY_UNROLL(2)
      for (int i = 0; i < kRows; ++i) sums[i][j] = splat(0.0F);
    }
    const float* rows = a + row * p.k + first;
    const int64_t ahead = 2 * kLines * p.b.pitch;
    for_spans<float>(count, [&, k = p.k](auto span) HWY_ATTR {
      HWY_UNROLL(4)
      for (int j = 0; j < kLines; ++j) {
        __builtin_prefetch(lines[j] + span.begin + ahead);
        const Vec<float> weights = load_as(span, lines[j]);
        HWY_UNROLL(2)
        for (int i = 0; i < kRows; ++i) sums[i][j] = hn::MulAdd(span.load(rows + i * k), weights, sums[i][j]);
      }
    });
    HWY_UNROLL(8)
    for (int at = 0; at < kRows * kLines; ++at) {
      const int i = at / kLines, j = at % kLines;
      if (column + j < columns) out[(row + i) * p.n + column + j] += sum_lanes(sums[i][j]);
    }
  }

  /// For a row-major b.
  template <int kTerms>
  HWY_INLINE void add_scaled_lines(int64_t first) const {
    for (int64_t row = 0; row < p.m; ++row) {
      Vec<float> factors[kTerms];
      HWY_UNROLL(8)
      for (int i = 0; i < kTerms; ++i) factors[i] = splat(a[row * p.k + first + i]);
      for_spans<float>(columns,
                       [&, to = out + row * p.n, lines = b + first * p.b.pitch, pitch = p.b.pitch](auto span) HWY_ATTR {
                         Vec<float> sum = factors[0] * load_as(span, lines);
                         HWY_UNROLL(8)
                         for (int i = 1; i < kTerms; ++i)
                           sum = hn::MulAdd(factors[i], load_as(span, lines + i * pitch), sum);
                         span.store(to, span.load(to) + sum);
                       });
    }
  }

  void run() const {
    for (int64_t column = 0; p.b.column_major && column < columns; column += kLines) {
      constexpr int64_t kLongestSum = 1 << 14;
      for (int64_t first = 0; first < p.k; first += kLongestSum) {
        const int64_t count = std::min(kLongestSum, p.k - first);
        for (int64_t row = 0; row + 1 < p.m; row += 2) add_dots<2>(row, column, first, count);
        if (p.m % 2 == 1) add_dots<1>(p.m - 1, column, first, count);
      }
    }
    if (p.b.column_major) return;
    constexpr int kTerms = 2 * kLines;
    int64_t first = 0;
    for (; first + kTerms <= p.k; first += kTerms) add_scaled_lines<kTerms>(first);
    for (; first < p.k; ++first) add_scaled_lines<1>(first);
  }

  const Product& p;
  float* out;
  const float* a;
  const Weight* b;
  int64_t columns;
};

template <class Weight>
void multiply_strips(const Product& p) {
  constexpr int64_t kProductsPerOperation = 8, kWidestStrip = 1024;
  const int threads = cpu::threads_for(p.batch * p.n, p.m * p.k / kProductsPerOperation);
  const int64_t strips = round_up(ceil_div(p.n, kWidestStrip), ceil_div(threads, p.batch)),
                width = round_up(ceil_div(p.n, strips), 16);
  auto* result = static_cast<float*>(p.out.data_ptr());
  const auto* bias = p.bias.defined() ? static_cast<const float*>(p.bias.data_ptr()) : nullptr;
  cpu::parallel_tasks(p.batch * strips, threads, [&](int64_t task, int /*thread*/) {
    const int64_t member = task / strips, first = task % strips * width, columns = std::min(width, p.n - first);
    if (columns <= 0) return;
    float* out = result + member * p.m * p.n + first;
    for (int64_t row = 0; row < p.m; ++row)
      bias == nullptr ? std::fill_n(out + row * p.n, columns, 0.0F)
                      : std::copy_n(bias + first, columns, out + row * p.n);
    Strip<Weight>{
        p, out, static_cast<const float*>(p.a.data) + member * p.a.batch_stride,
        static_cast<const Weight*>(p.b.data) + member * p.b.batch_stride + first * (p.b.column_major ? p.b.pitch : 1),
        columns}
        .run();
  });
}

void multiply_in_place(const Product& p) {
  with_stored_type<float>(p.dtype, [&]<class Weight>() { multiply_strips<Weight>(p); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

void multiply_few_rows(const Product& product) { LACUNA_BEST(multiply_in_place)(product); }

}  // namespace lacuna::detail
#endif
