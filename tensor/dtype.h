#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <type_traits>

namespace lacuna {

using std::int32_t, std::int64_t, std::uint32_t, std::uint64_t;

enum class DType { f64, f32, f16, bf16, i64, i32, u8, boolean };

std::ostream& operator<<(std::ostream& stream, DType dtype);

constexpr bool is_floating_point(DType dtype) {
  return dtype == DType::f64 || dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

/// The bytes that one element takes.
constexpr std::int64_t element_size(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  if (dtype == DType::f32 || dtype == DType::i32) return 4;
  return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 1;
}

namespace detail {

/// The narrowest dtype that holds every value of a C++ number type (but for the upper half of uint64_t).
template <class T>
  requires std::is_arithmetic_v<T>
constexpr DType dtype_of() {
  if (std::same_as<T, bool>) return DType::boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? DType::f32 : DType::f64;
  if (std::same_as<T, std::uint8_t>) return DType::u8;
  return sizeof(T) < 4 || std::same_as<T, std::int32_t> ? DType::i32 : DType::i64;
}

/// The type in which dtype_of<T>() is stored; booleans are bytes, since std::vector<bool> has no data().
template <class T, DType kDType = dtype_of<T>()>
using Stored =
    std::conditional_t<std::floating_point<T>, std::conditional_t<kDType == DType::f32, float, double>,
                       std::conditional_t<kDType == DType::i64, std::int64_t,
                                          std::conditional_t<kDType == DType::i32, std::int32_t, std::uint8_t>>>;

}  // namespace detail
}  // namespace lacuna
