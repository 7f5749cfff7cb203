#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna {

/// The elements are not initialised.
Tensor empty(const Shape& shape, TensorOptions options = {});
Tensor full(const Shape& shape, double value, TensorOptions options = {});
Tensor zeros(const Shape& shape, TensorOptions options = {});
Tensor ones(const Shape& shape, TensorOptions options = {});
Tensor eye(std::int64_t n, TensorOptions options = {});

/// These take x's shape, dtype and device, and are contiguous.
Tensor empty_like(const Tensor& x);
Tensor full_like(const Tensor& x, double value);
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);

/// 0, 1, ..., end - 1.
Tensor arange(std::int64_t end, TensorOptions options = DType::i64);
/// begin, begin + step, ..., stopping before end.
Tensor arange(std::int64_t begin, std::int64_t end, std::int64_t step = 1, TensorOptions options = DType::i64);

namespace detail {
Tensor from_host(const void* values, std::size_t count, const Shape& shape, TensorOptions options);
}

/// Copies the values, in row-major order. The dtype follows T.
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape, Device device = Device::cpu()) {
  if constexpr (std::is_same_v<T, detail::Stored<T>>) {
    return detail::from_host(values.data(), values.size(), shape, {detail::dtype_of<T>(), device});
  } else {
    const std::vector<detail::Stored<T>> stored(values.begin(), values.end());
    return detail::from_host(stored.data(), stored.size(), shape, {detail::dtype_of<T>(), device});
  }
}

template <class T>
Tensor tensor(const std::vector<T>& values, Device device = Device::cpu()) {
  return tensor(values, Shape(values.size()), device);
}

template <class T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape, Device device = Device::cpu()) {
  return tensor(std::vector<T>(values), shape, device);
}

template <class T>
Tensor tensor(std::initializer_list<T> values, Device device = Device::cpu()) {
  return tensor(std::vector<T>(values), device);
}

/// A scalar: its shape is [].
template <class T>
  requires std::is_arithmetic_v<T>
Tensor tensor(T value, Device device = Device::cpu()) {
  return tensor(std::vector<T>{value}, Shape(), device);
}

}  // namespace lacuna
