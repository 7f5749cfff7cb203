#include "lacuna/ops/detail/random_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/random.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/ops/cpu/dropout_lanes.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
void drop_in_row(T* out, const T* x, int64_t width, const DropoutMask& mask, uint32_t key) {
  const WordTag<T> words;
  for_spans<T>(width, [&](auto span) HWY_ATTR {
    const Vec<T> factors =
        dropout_factors<T>(mask, hn::Set(words, key), hn::Iota(words, static_cast<uint32_t>(span.begin)));
    span.store(out, hn::IfThenZeroElse(factors == splat<T>(0), span.load(x) * factors));
  });
}

void drop_elements(const RawArray& out, const RawArray& x, int64_t width, const DropoutMask& mask) {
  with_real_type(x.dtype(), [&]<class T>() {
    T* to = elements<T>(out);
    const T* from = elements<T>(x);
    cpu::parallel_for(x.numel() / width, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        drop_in_row(to + row * width, from + row * width, width, mask, mask.row_key(row));
    });
  });
}

HWY_FLATTEN void fill_shuffled(int64_t* out, const Shuffle shuffle, int64_t begin, int64_t end) {
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) out[i] = shuffle.enciphered(i);
  for (int64_t i = begin; i < end; ++i) out[i] = shuffle.within_range(out[i]);
}

void shuffle_numbers(const RawArray& out, const RandomStream& stream) {
  Shuffle shuffle(out.numel());
  shuffle.draw_keys(stream);
  cpu::parallel_for(out.numel(), 4,
                    [&](int64_t begin, int64_t end) { fill_shuffled(elements<int64_t>(out), shuffle, begin, end); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const RandomKernels RandomKernels::cpu{LACUNA_BEST_TARGET(drop_elements),
                                                 LACUNA_BEST_TARGET(shuffle_numbers)};

}  // namespace lacuna::detail
#endif
