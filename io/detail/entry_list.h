#pragma once

#include <algorithm>
#include <cmath>

#include "lacuna/ops/compare.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

/// The entries that a text file lists, as double or int64_t.
template <class T>
class EntryList {
 public:
  void add(int64_t row, int64_t column, T value) {
    rows_.push_back(row);
    columns_.push_back(column);
    values_.push_back(value);
  }

  /// Adds up repeats. A value is rounded to a floating-point dtype, but one beyond its range is an Error.
  CsrTensor matrix(const Shape& shape, TensorOptions options) const {
    const auto flat = []<class Number>(const HostVector<Number>& list) {
      return upload(list, dtype_of<Number>(), Device::cpu());
    };
    const CsrTensor exact = CsrTensor::from_coo(flat(rows_), flat(columns_), flat(values_), shape);
    const Tensor values = packed(exact.values(), options.dtype);
    if (is_floating_point(options.dtype)) {
      require(equal(isfinite(values), isfinite(exact.values())), "a value is too large for ", options.dtype);
    } else if (options.dtype != DType::boolean) {
      require(equal(packed(values, exact.dtype()), exact.values()), "a value does not fit ", options.dtype);
      if constexpr (std::is_floating_point_v<T>) {
        require(std::ranges::all_of(values_, [](T value) { return std::abs(value) < 0x1p53; }),
                "a value of 2^53 or more cannot be read exactly");
      }
    }
    return {to(exact.pattern(), options.device), packed(values, options)};
  }

 private:
  HostVector<int64_t> rows_, columns_;
  HostVector<T> values_;
};

}  // namespace lacuna::detail
