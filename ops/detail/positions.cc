#include "lacuna/ops/detail/positions.h"

#include <algorithm>
#include <span>
#include <vector>

#include "lacuna/ops/detail/piles.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tracer.h"

namespace lacuna::detail {

Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored) {
  Tensor positions = packed(index, DType::i64);
  if (index.device().is_cuda()) return positions;
  for (const std::int64_t position : std::span(elements<std::int64_t>(positions), positions.numel())) {
    if ((position < 0 || position >= size) && position != ignored)
      fail("index ", int64_t{position}, " is out of range for size ", size);
  }
  return positions;
}

void require_positions(const Tensor& index, std::int64_t size) {
  const Override untraced(current_tracer(), nullptr);
  if (index.device().is_cpu()) checked_positions(index, size);
}

bool piles_up(const Tensor& index, std::int64_t count, DType dtype) {
  if (count <= kMostTerms || compute_dtype(dtype) != DType::f32 || index.device().is_cuda()) return false;
  // Places share counters, which keeps them in the cache and can only overestimate.
  constexpr std::uint64_t kCounters = 65521;
  std::vector<std::uint16_t> terms(kCounters);
  const Tensor positions = packed(index, DType::i64);
  std::vector<std::uint64_t> sample(positions.numel() / kStretch);
  const auto* places = elements<std::uint64_t>(positions);
  for (std::int64_t i = 0; i < std::ssize(sample); ++i) sample[i] = places[sampled_term(i)];
  return std::ranges::any_of(sample,
                             [&](std::uint64_t place) { return ++terms[place % kCounters] > kMostTerms / kStretch; });
}

}  // namespace lacuna::detail
