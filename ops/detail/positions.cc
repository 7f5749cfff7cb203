#include "lacuna/ops/detail/positions.h"

#include <algorithm>
#include <span>
#include <vector>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tracer.h"

namespace lacuna::detail {

bool is_known_within(const Tensor& x, double low, double high) {
  if (x.numel() < 4096) return false;
  const Tensor line = reshaped(x, {1, x.numel(), 1});
  const auto extreme = [&](Combine how) {
    const Buffer found = ReduceKernels::cpu.reduce(how, line);
    return with_compute_type(x.dtype(), [&]<class T>() { return static_cast<double>(*elements<T>(found)); });
  };
  return extreme(Combine::min) >= low && extreme(Combine::max) <= high;
}

Tensor checked_positions(const Tensor& index, int64_t size, std::optional<int64_t> ignored) {
  Tensor positions = packed(index, DType::i64);
  if (index.device().is_cuda() || is_known_within(positions, 0, static_cast<double>(size - 1))) return positions;
  for (const int64_t position : std::span(elements<int64_t>(positions), positions.numel())) {
    if ((position < 0 || position >= size) && position != ignored)
      fail("index ", int64_t{position}, " is out of range for size ", size);
  }
  return positions;
}

void require_positions(const Tensor& index, int64_t size) {
  const Override untraced(current_tracer(), nullptr);
  if (index.device().is_cpu()) checked_positions(index, size);
}

bool piles_up(const Tensor& index, int64_t count, DType dtype) {
  if (count <= kMostTerms || compute_dtype(dtype) != DType::f32 || index.device().is_cuda()) return false;
  // Places share counters, which keeps them in the cache and can only overestimate.
  constexpr uint64_t kCounters = 65521;
  std::vector<std::uint16_t> terms(kCounters);
  const Tensor positions = packed(index, DType::i64);
  std::vector<uint64_t> sample(positions.numel() / kStretch);
  const auto* places = elements<uint64_t>(positions);
  for (int64_t i = 0; i < std::ssize(sample); ++i) sample[i] = places[sampled_term(i)];
  return std::ranges::any_of(sample,
                             [&](uint64_t place) { return ++terms[place % kCounters] > kMostTerms / kStretch; });
}

}  // namespace lacuna::detail
