#pragma once

#include "lacuna/io/detail/files.h"
#include "lacuna/ops/compare.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

/// The entries that a text file lists, as double or int64_t.
template <class T>
class EntryList {
 public:
  void add(std::int64_t row, std::int64_t column, T value) {
    rows_.push_back(row);
    columns_.push_back(column);
    values_.push_back(value);
  }

  /// Adds up repeats. A value that the dtype cannot hold is an Error.
  CsrTensor matrix(const InputFile& file, const Shape& shape, TensorOptions options) const {
    const auto flat = []<class Number>(const HostVector<Number>& list) {
      return upload(list, dtype_of<Number>(), Device::cpu());
    };
    const CsrTensor exact =
        blaming(file.path(), [&] { return CsrTensor::from_coo(flat(rows_), flat(columns_), flat(values_), shape); });
    const Tensor values = packed(exact.values(), options.dtype);
    if (is_floating_point(options.dtype)) {
      file.require(equal(isfinite(values), isfinite(exact.values())), "a value is too large for ", options.dtype);
    } else if (options.dtype != DType::boolean) {
      file.require(equal(packed(values, exact.dtype()), exact.values()), "a value does not fit ", options.dtype);
    }
    return {to(exact.pattern(), options.device), packed(values, options)};
  }

 private:
  HostVector<std::int64_t> rows_, columns_;
  HostVector<T> values_;
};

}  // namespace lacuna::detail
