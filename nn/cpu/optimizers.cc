#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "lacuna/nn/detail/optimizer_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/nn/cpu/optimizers.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

// The compiler vectorises these loops, for each instruction set.
HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// Runs in vectors until it meets an element that is not ordinary. It looks for those a little ahead of the update,
/// since a pass of its own would add a third to the time.
template <class T>
void run_adam(const Update<T> update, T* __restrict values, const T* __restrict grads, T* __restrict first,
              T* __restrict second, int64_t count) {
  constexpr int64_t kAhead = 128;
  typename Update<T>::Bits ordinary = 0;
  for (int64_t i = 0; i < std::min(kAhead, count); ++i) ordinary |= update.ordinariness(grads[i], second[i]);
  int64_t i = 0;
  while (ordinary >= 0 && i < count - kAhead) {
    for (const int64_t end = std::min(i + kAhead, count - kAhead); i < end; ++i) {
      ordinary |= update.ordinariness(grads[i + kAhead], second[i + kAhead]);
      values[i] = update.ordinary_adam(values[i], grads[i], first[i], second[i]);
    }
  }
  for (; ordinary >= 0 && i < count; ++i) values[i] = update.ordinary_adam(values[i], grads[i], first[i], second[i]);
  for (; i < count; ++i) values[i] = update.adam(values[i], grads[i], first[i], second[i]);
}

/// `values` and `grads` point to the chunk's first elements.
template <class T>
void update_reals(const Update<T> update, const Slot& slot, T* values, const T* grads, int64_t begin, int64_t count) {
  std::array<T, kSlotChunk> scaled;
  if (update.grad_factor != 1) {
    for (int64_t i = 0; i < count; ++i) scaled[i] = grads[i] * update.grad_factor;
    grads = scaled.data();
  }
  T *first = static_cast<T*>(slot.first_moment), *second = static_cast<T*>(slot.second_moment);
  if (second != nullptr) {
    run_adam(update, values, grads, first + begin, second + begin, count);
  } else if (first != nullptr) {
    for (int64_t i = 0; i < count; ++i) values[i] = update.with_momentum(values[i], grads[i], first[begin + i]);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = update.plain(values[i], grads[i]);
  }
}

template <class Half>
void update_halves(const Update<float> update, const Slot& slot, const void* grad, int64_t begin, int64_t count) {
  using Narrow = hn::Rebind<Half, Tag<float>>;
  using Bits = hn::RebindToUnsigned<Narrow>;
  const auto widened = [](auto span, const void* halves) HWY_ATTR {
    const auto bits = hn::LoadN(Bits(), static_cast<const std::uint16_t*>(halves) + span.begin, span.count);
    return hn::PromoteTo(Tag<float>(), hn::BitCast(Narrow(), bits));
  };
  float* master = slot.master + begin;
  auto* stored = static_cast<std::uint16_t*>(slot.parameter) + begin;
  std::array<float, kSlotChunk> grads{};
  for_spans<float>(count, [&](auto span) HWY_ATTR {
    const Vec<float> value = widened(span, stored), exact = span.load(master);
    span.store(master,
               hn::IfThenElse(hn::PromoteTo(Tag<float>(), hn::DemoteTo(Narrow(), exact)) == value, exact, value));
    span.store(grads.data(), widened(span, grad));
  });
  update_reals(update, slot, master, grads.data(), begin, count);
  for_spans<float>(count, [&](auto span) HWY_ATTR {
    hn::StoreN(hn::BitCast(Bits(), hn::DemoteTo(Narrow(), span.load(master))), Bits(), stored + span.begin, span.count);
  });
}

/// The chunk begins at element `begin` of the parameter, and at `grad`.
void update_chunk(const Slot& slot, DType dtype, const UpdateRule& rule, double learning_rate, const void* grad,
                  int64_t begin, int64_t count) {
  if (dtype == DType::f16) return update_halves<hwy::float16_t>({rule, slot, learning_rate}, slot, grad, begin, count);
  if (dtype == DType::bf16)
    return update_halves<hwy::bfloat16_t>({rule, slot, learning_rate}, slot, grad, begin, count);
  with_real_type(dtype, [&]<class T>() HWY_ATTR {
    update_reals<T>({rule, slot, learning_rate}, slot, static_cast<T*>(slot.parameter) + begin,
                    static_cast<const T*>(grad), begin, count);
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {
namespace {

/// Calls body.operator()<T>(slot, begin, count, chunk) for every chunk, in parallel.
template <class Body>
void for_chunks(std::span<const Slot> slots, DType dtype, const Body& body) {
  std::vector<std::pair<const Slot*, int64_t>> chunks;
  for (const Slot& slot : slots) {
    for (int64_t begin = 0; begin < slot.count; begin += kSlotChunk) chunks.emplace_back(&slot, begin);
  }
  cpu::parallel_for(std::ssize(chunks), kSlotChunk, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const Slot& slot = *chunks[chunk].first;
      const int64_t begin = chunks[chunk].second, count = std::min(kSlotChunk, slot.count - begin);
      with_real_type(dtype, [&]<class T>() { body.template operator()<T>(slot, begin, count, chunk); });
    }
  });
}

void advance_steps(std::span<const Slot> slots, const UpdateRule& rule) {
  for (const Slot& slot : slots) slot.progress->advance(rule);
}

void update_parameters(std::span<const Slot> slots, DType dtype, const UpdateRule& rule, const double* learning_rate) {
  for_chunks(slots, dtype, [&]<class T>(const Slot& slot, int64_t begin, int64_t count, int64_t /*chunk*/) {
    const void* grad = static_cast<const std::byte*>(slot.grad) + begin * element_size(dtype);
    LACUNA_BEST(update_chunk)(slot, dtype, rule, *learning_rate, grad, begin, count);
  });
}

/// Asks for the start of a row of the table, which is seldom in any cache.
void prefetch(const void* table, int64_t first, int64_t width, int64_t bytes) {
  constexpr int64_t kLine = 64, kMost = 512;
  for (int64_t at = 0; table != nullptr && at < std::min(width * bytes, kMost); at += kLine)
    __builtin_prefetch(static_cast<const std::byte*>(table) + first * bytes + at, 1);
}

/// `Bits` is as wide as the gradient's elements.
template <class Bits>
void update_nonzero_rows(const Slot& slot, const SlotRows& rows, DType dtype, const UpdateRule& rule, double rate) {
  constexpr int64_t kAhead = 4;
  const int64_t width = rows.width;
  cpu::parallel_for(rows.count, 4 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Bits* grad = static_cast<const Bits*>(slot.grad) + row * width;
      if (std::none_of(grad, grad + width, [](Bits bits) { return static_cast<Bits>(bits << 1U) != 0; })) continue;
      const int64_t first = rows.first_element(row), later = rows.first_element(std::min(row + kAhead, end - 1));
      prefetch(slot.parameter, later, width, sizeof(Bits));
      for (const void* state : {slot.first_moment, slot.second_moment, static_cast<void*>(slot.master)})
        prefetch(state, later, width, element_size(compute_dtype(dtype)));
      for (int64_t at = 0; at < width; at += kSlotChunk) {
        const int64_t count = std::min(kSlotChunk, width - at);
        LACUNA_BEST(update_chunk)(slot, dtype, rule, rate, grad + at, first + at, count);
      }
    }
  });
}

void update_table(const Slot& slot, const SlotRows& rows, DType dtype, const UpdateRule& rule, const double* rate) {
  const auto update = dtype == DType::f64   ? update_nonzero_rows<uint64_t>
                      : dtype == DType::f32 ? update_nonzero_rows<uint32_t>
                                            : update_nonzero_rows<std::uint16_t>;
  update(slot, rows, dtype, rule, *rate);
}

void sum_squared_gradients(std::span<const Slot> slots, DType dtype, double unit, double* sums) {
  for_chunks(slots, dtype, [&]<class T>(const Slot& slot, int64_t begin, int64_t count, int64_t chunk) {
    constexpr int64_t kWays = 8;  // Separate sums, which the compiler may keep in vectors.
    const T* grads = static_cast<const T*>(slot.grad) + begin;
    const auto square = [&](int64_t i) {
      const double grad = sizeof(T) == 8 ? grads[i] * unit : grads[i];
      return grad * grad;
    };
    std::array<double, kWays> partial{};
    int64_t i = 0;
    for (; i + kWays <= count; i += kWays) {
      for (int64_t way = 0; way < kWays; ++way) partial[way] += square(i + way);
    }
    for (; i < count; ++i) partial[0] += square(i);
    sums[chunk] = std::accumulate(partial.begin(), partial.end(), 0.0);
  });
}

void scale_gradients(std::span<const Slot> slots, DType dtype, const double* factor) {
  if (*factor == 1) return;
  for_chunks(slots, dtype, [&]<class T>(const Slot& slot, int64_t begin, int64_t count, int64_t /*chunk*/) {
    const auto scale = static_cast<T>(*factor);
    for (T& grad : std::span(static_cast<T*>(slot.grad) + begin, count)) grad *= scale;
  });
}

}  // namespace

constinit const OptimizerKernels OptimizerKernels::cpu{advance_steps, update_parameters, update_table,
                                                       sum_squared_gradients, scale_gradients};

}  // namespace lacuna::detail
#endif
