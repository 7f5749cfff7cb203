#include "lacuna/ops/detail/positions.h"

#include <algorithm>
#include <span>
#include <vector>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/piles.h"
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

Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored) {
  Tensor positions = packed(index, DType::i64);
  if (index.device().is_cuda() || is_known_within(positions, 0, static_cast<double>(size - 1))) return positions;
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

Tensor added_to_zeros(const char* op, const Shape& shape, const Tensor& index, const Tensor& terms) {
  const Tensor positions = checked_positions(index, shape[-1]);
  Tensor out = zeros(shape, terms.options());
  if (terms.numel() == 0) return out;
  kernels<IndexKernels>(out.device())
      .scatter_add({op, out.data_ptr(), terms.data_ptr(), elements<std::int64_t>(positions), false,
                    leading(shape, 1).numel(), shape[-1], terms.size(-1), 1, out.dtype()});
  return out;
}

Tensor best_positions(const Tensor& x, std::int64_t k, int dim, bool largest) {
  require(x.device().is_cpu() || k == 0 || x.size(dim) <= INT32_MAX, "a GPU sorts rows of up to ", INT32_MAX,
          " elements, not ", x.size(dim));
  const Tensor rows = packed(transposed(x, dim, -1), compute_dtype(x.dtype()));
  const Tensor best = empty(concatenated(leading(rows.shape(), 1), k), {DType::i64, x.device()});
  if (best.numel() > 0) kernels<SortKernels>(x.device()).best_positions(best, rows, largest);
  return owning(packed(transposed(best, dim, -1)));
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
