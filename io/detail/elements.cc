#include "lacuna/io/detail/elements.h"

#include <cstring>

namespace lacuna::detail {

bool widen_in_place(const Tensor& x, const StoredType& stored) {
  const std::int64_t size = stored.size, wide = element_size(stored.dtype);
  if (size == wide && stored.kind != 'b' && (stored.kind != 'u' || size != 8)) return true;
  auto* data = static_cast<std::uint8_t*>(x.data_ptr());
  // From the last, to overwrite none unread.
  for (std::int64_t i = x.numel() - 1; i >= 0; --i) {
    std::int64_t value = 0;
    std::memcpy(&value, data + i * size, size);
    if (value < 0) return false;
    if (stored.kind == 'i' && value >> (8 * size - 1) != 0) value -= std::int64_t{1} << (8 * size);
    if (stored.kind == 'b' && value != 0) value = 1;
    std::memcpy(data + i * wide, &value, wide);
  }
  return true;
}

}  // namespace lacuna::detail
