#include "lacuna/sparse/products/kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/products/cpu/row_reductions.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// One row's values: a single stretch in CSR, and one in each tile otherwise.
template <class T>
struct StoredRow {
  StoredRow(const Entries& entries, int64_t member, int64_t row) {
    const int64_t side = entries.side, begin = entries.offsets[row / side],
                  count = entries.offsets[row / side + 1] - begin;
    first = member * entries.stored() + (begin * side + row % side) * side;
    length = side == 1 ? count : side;
    stride = length * side;
    end = first + count * side * side;
  }

  template <class Body>
  HWY_INLINE void for_vectors(const Body& body) const {
    for (int64_t at = first; at < end; at += stride) for_spans<T>(length, [&](auto span) HWY_ATTR { body(span, at); });
  }

  /// The total of what add(span, at, sum) adds to `sum`. It goes in pieces, or later terms would be lost in rounding.
  template <class Add>
  HWY_INLINE T total(const Add& add) const {
    constexpr int64_t kVectorsInAPiece = 128;
    double earlier = 0;
    Vec<T> piece = splat<T>(0);
    int64_t count = 0;
    for_vectors([&](auto span, int64_t at) HWY_ATTR {
      add(span, at, piece);
      if (++count % kVectorsInAPiece != 0) return;
      earlier += sum_lanes(piece);
      piece = splat<T>(0);
    });
    return static_cast<T>(earlier) + sum_lanes(piece);
  }

  void softmax(T* out, const T* x) const {
    Vec<T> top = splat(-kInfinity<T>);
    for_vectors([&](auto span, int64_t at) HWY_ATTR { top = larger(top, span.load(x + at, -kInfinity<T>)); });
    const T largest = hn::ReduceMax(Tag<T>(), top);
    const Vec<T> shift = splat(largest == -kInfinity<T> ? 0 : largest);
    const T sum = total([&](auto span, int64_t at, Vec<T>& piece) HWY_ATTR {
      const Vec<T> weight = exp_nonpositive(span.load(x + at, -kInfinity<T>) - shift);
      span.store(out + at, weight);
      piece += weight;
    });
    const Vec<T> inverse = splat<T>(sum == 0 ? 0 : 1 / sum);
    for_vectors([&](auto span, int64_t at) HWY_ATTR { span.store(out + at, span.load(out + at) * inverse); });
  }

  void gradient(T* out, const T* y, const T* grad) const {
    const Vec<T> dot = splat(total([&](auto span, int64_t at, Vec<T>& piece) HWY_ATTR {
      piece = hn::MulAdd(span.load(y + at), span.load(grad + at), piece);
    }));
    for_vectors([&](auto span, int64_t at)
                    HWY_ATTR { span.store(out + at, span.load(y + at) * (span.load(grad + at) - dot)); });
  }

  int64_t first, length, stride, end;
};

void normalise_rows(const RawArray& out, const RawArray& x, const RawArray& grad, const Entries& entries) {
  const int64_t rows = entries.rows * entries.side, count = x.numel() / entries.stored() * rows;
  with_real_type(x.dtype(), [&]<class T>() {
    T* outputs = elements<T>(out);
    const T *inputs = elements<T>(x), *grads = elements<T>(grad);
    cpu::parallel_for(count, 16 + 4 * x.numel() / count, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        const StoredRow<T> row(entries, at / rows, at % rows);
        if (grads == nullptr)
          row.softmax(outputs, inputs);
        else
          row.gradient(outputs, inputs, grads);
      }
    });
  });
}

template <class T>
void search_row(const WinnerSearch& search, int64_t member, int64_t row) {
  using Place = hwy::MakeSigned<T>;
  const Entries& entries = search.entries;
  const int64_t begin = entries.offsets[row], length = entries.offsets[row + 1] - begin, channels = search.channels;
  const int64_t first_column = 1 + entries.first_column(row), out = (member * entries.rows + row) * channels;
  const T* values = static_cast<const T*>(search.values) + member * (1 + entries.nnz) + 1 + begin;
  const T* x = static_cast<const T*>(search.x) + (member * (1 + search.columns) + first_column) * channels;
  const int32_t* columns = entries.columns + begin;
  for_spans<T>(channels, [&](auto span) HWY_ATTR {
    Vec<T> best = splat(-kInfinity<T>);
    Vec<Place> place = splat<Place>(0);
    for (int64_t i = 0; i < length; ++i) {
      const Vec<T> product = splat(static_cast<T>(search.sign) * values[i]) * span.load(x + columns[i] * channels);
      const auto stays = hn::Or(product <= best, hn::IsNaN(best));
      best = hn::IfThenElse(stays, best, product);
      place = hn::IfThenElse(hn::RebindMask(Tag<Place>(), stays), place, splat(static_cast<Place>(i)));
    }
    Place places[kLanes<T>];
    hn::StoreU(place, Tag<Place>(), places);
    for (int64_t lane = 0, at = out + span.begin; lane < span.count; ++lane, ++at) {
      search.best_entries[at] = length == 0 ? 0 : 1 + begin + places[lane];
      search.best_columns[at] = length == 0 ? 0 : first_column + columns[places[lane]];
    }
  });
}

void find_winners(const WinnerSearch& search) {
  const int64_t rows = search.entries.rows;
  with_real_type(search.dtype, [&]<class T>() {
    cpu::parallel_for(search.batch * rows, (1 + search.entries.nnz / rows) * search.channels,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t at = begin; at < end; ++at) search_row<T>(search, at / rows, at % rows);
                      });
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const RowReductionKernels RowReductionKernels::cpu{LACUNA_BEST_TARGET(normalise_rows),
                                                             LACUNA_BEST_TARGET(find_winners)};

}  // namespace lacuna::detail
#endif
