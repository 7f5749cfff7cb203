#include "lacuna/sparse/products/winner_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/sparse/products/cpu/winners.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
void search_row(const WinnerSearch& search, int64_t member, int64_t row) {
  using Place = hwy::MakeSigned<T>;
  const Entries& entries = search.entries;
  const int64_t begin = entries.offsets[row], length = entries.offsets[row + 1] - begin, channels = search.channels;
  const int64_t first_column = 1 + entries.first_column(row), out = (member * entries.rows + row) * channels;
  const T* values = static_cast<const T*>(search.values) + member * (1 + entries.nnz) + 1 + begin;
  const T* x = static_cast<const T*>(search.x) + (member * (1 + search.columns) + first_column) * channels;
  const std::int32_t* columns = entries.columns + begin;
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

constinit const WinnerKernels WinnerKernels::cpu{LACUNA_BEST_TARGET(find_winners)};

}  // namespace lacuna::detail
#endif
