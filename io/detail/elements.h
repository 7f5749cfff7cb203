#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// How a file stores one number, and the dtype that it loads as.
struct StoredType {
  char kind() const { return numpy_code.empty() ? 'f' : numpy_code[0]; }

  /// Of an array of these; -1 if that overflows.
  int64_t bytes_of(const Shape& shape) const {
    int64_t bytes = size;
    for (const int64_t length : shape) {
      if (length != 0 && __builtin_mul_overflow(bytes, length, &bytes)) return -1;
    }
    return shape.numel() * size;
  }

  std::string_view safetensors_name, numpy_code;
  int64_t size;
  DType dtype;
};

/// The first eight are in DType's order.
inline constexpr std::array<StoredType, 13> kStoredTypes{{{"F64", "f8", 8, DType::f64},
                                                          {"F32", "f4", 4, DType::f32},
                                                          {"F16", "f2", 2, DType::f16},
                                                          {"BF16", "", 2, DType::bf16},
                                                          {"I64", "i8", 8, DType::i64},
                                                          {"I32", "i4", 4, DType::i32},
                                                          {"U8", "u1", 1, DType::u8},
                                                          {"BOOL", "b1", 1, DType::boolean},
                                                          {"I8", "i1", 1, DType::i32},
                                                          {"I16", "i2", 2, DType::i32},
                                                          {"U16", "u2", 2, DType::i32},
                                                          {"U32", "u4", 4, DType::i64},
                                                          {"U64", "u8", 8, DType::i64}}};

inline const StoredType& stored_type(DType dtype) { return kStoredTypes.at(static_cast<int>(dtype)); }

/// The contiguous tensor's memory begins with little-endian elements of that type, and is made to hold its own.
/// Returns false for a uint64 that i64 lacks.
[[nodiscard]] inline bool widen_in_place(const Tensor& x, const StoredType& stored) {
  const int64_t size = stored.size, wide = element_size(stored.dtype);
  const char kind = stored.kind();
  if (size == wide && kind != 'b' && (kind != 'u' || size != 8)) return true;
  auto* data = static_cast<std::uint8_t*>(x.data_ptr());
  // From the last, to overwrite none unread.
  for (int64_t i = x.numel() - 1; i >= 0; --i) {
    int64_t value = 0;
    std::memcpy(&value, data + i * size, size);
    if (value < 0) return false;
    if (kind == 'i' && value >> (8 * size - 1) != 0) value -= int64_t{1} << (8 * size);
    if (kind == 'b' && value != 0) value = 1;
    std::memcpy(data + i * wide, &value, wide);
  }
  return true;
}

}  // namespace lacuna::detail
