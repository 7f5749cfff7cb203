#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "lacuna/tensor/dtype.h"

// Small helpers that CPU and GPU code share.

#ifdef __CUDACC__
#define LACUNA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define LACUNA_HOST_DEVICE inline
#endif

namespace lacuna::detail {

LACUNA_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LACUNA_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// The dtype in which kernels compute: float32 for the 16-bit types, and int64 for all whole numbers.
constexpr DType compute_dtype(DType dtype) {
  if (!is_floating_point(dtype)) return DType::i64;
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

/// A conversion that is defined for every value: floats saturate at an integer type's limits, and NaN gives 0.
template <class To, class From>
LACUNA_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value > static_cast<From>(Limits::min())) return static_cast<To>(value);
    return value < 0 ? Limits::min() : To{0};
  } else {
    return static_cast<To>(value);
  }
}

/// Calls `body.operator()<T>()` with T the compute type of a floating-point dtype.
template <class Body>
decltype(auto) with_real_type(DType dtype, Body&& body) {
  return dtype == DType::f64 ? body.template operator()<double>() : body.template operator()<float>();
}

/// Likewise for any dtype.
template <class Body>
decltype(auto) with_compute_type(DType dtype, Body&& body) {
  return is_floating_point(dtype) ? with_real_type(dtype, body) : body.template operator()<int64_t>();
}

}  // namespace lacuna::detail
