#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna {

/// The elements are not initialised.
Tensor empty(const Shape& shape, TensorOptions options = {});
/// For a vector of sizes, which would otherwise find std::empty.
template <std::same_as<std::int64_t> Size>
Tensor empty(const std::vector<Size>& shape) {
  return empty(Shape(shape));
}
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
/// begin, begin + step, ..., stopping before end. The dtype must hold them exactly.
Tensor arange(std::int64_t begin, std::int64_t end, std::int64_t step = 1, TensorOptions options = DType::i64);

/// `count` evenly spaced floating-point numbers, with both ends among them.
Tensor linspace(double first, double last, std::int64_t count, TensorOptions options = {});

namespace detail {
Tensor from_host(const void* values, std::size_t count, const Shape& shape, TensorOptions options);
Tensor real_range(double begin, double end, double step, TensorOptions options);

template <class... Numbers>
concept SomeReal = (std::is_convertible_v<Numbers, double> && ...) && (std::is_floating_point_v<Numbers> || ...);
}  // namespace detail

/// Likewise for floating-point arguments, which give f32 by default. Fractions are rounded to the dtype.
template <class Begin, class End, class Step = int>
  requires detail::SomeReal<Begin, End, Step>
Tensor arange(Begin begin, End end, Step step = 1, TensorOptions options = {}) {
  return detail::real_range(static_cast<double>(begin), static_cast<double>(end), static_cast<double>(step), options);
}

template <detail::SomeReal End>
Tensor arange(End end, TensorOptions options = {}) {
  return arange(0, end, 1, options);
}

/// Copies the values, in row-major order. The dtype follows T.
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape, Device device = Device::cpu()) {
  if constexpr (std::is_same_v<T, detail::Stored<T>>) {
    return detail::from_host(values.data(), values.size(), shape, {detail::dtype_of<T>(), device});
  } else {
    if constexpr (std::is_unsigned_v<T> && sizeof(T) == 8) {
      for (const T value : values) {
        if (value > T{INT64_MAX}) throw Error("tensor: the number " + std::to_string(value) + " is not a value of i64");
      }
    }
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

namespace detail {

template <class T>
using Braces = std::initializer_list<T>;

template <class T, class Item>
void unnest(Braces<Item> items, std::size_t depth, Shape& shape, std::vector<T>& values) {
  if (depth == shape.size()) shape.push_back(std::ssize(items));
  if (shape[static_cast<int>(depth)] != std::ssize(items)) throw Error("tensor: the nested lists differ in length");
  for (const Item& item : items) {
    if constexpr (std::is_same_v<Item, T>) {
      values.push_back(item);
    } else {
      unnest(item, depth + 1, shape, values);
    }
  }
}

template <class T, class Item>
Tensor from_braces(Braces<Item> items, Device device) {
  Shape shape;
  std::vector<T> values;
  unnest(items, 0, shape, values);
  return tensor(values, shape, device);
}

}  // namespace detail

/// Nested braces, such as {{1.0, 2.0}, {3.0, 4.0}}, give up to four dimensions.
template <class T>
Tensor tensor(detail::Braces<detail::Braces<T>> values, Device device = Device::cpu()) {
  return detail::from_braces<T>(values, device);
}

template <class T>
Tensor tensor(detail::Braces<detail::Braces<detail::Braces<T>>> values, Device device = Device::cpu()) {
  return detail::from_braces<T>(values, device);
}

template <class T>
Tensor tensor(detail::Braces<detail::Braces<detail::Braces<detail::Braces<T>>>> values, Device device = Device::cpu()) {
  return detail::from_braces<T>(values, device);
}

/// A scalar: its shape is [].
template <class T>
  requires std::is_arithmetic_v<T>
Tensor tensor(T value, Device device = Device::cpu()) {
  return tensor(std::vector<T>{value}, Shape(), device);
}

}  // namespace lacuna
