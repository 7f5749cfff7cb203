#include "lacuna/ops/detail/positions.h"

#include <span>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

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

}  // namespace lacuna::detail
