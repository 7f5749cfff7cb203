#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/tensor/tensor.h"

// What the indexing ops share. Pairing and added_to_zeros are defined beside those ops, in index.cc.

namespace lacuna::detail {

/// Whether a quick look shows that each element of x, which is contiguous, in a compute dtype and on the CPU, is from
/// `low` to `high`. It does not look at short ones.
bool is_known_within(const Tensor& x, double low, double high);

/// An index tensor as contiguous i64. On the CPU, it is an Error unless each is below `size` or is `ignored`;
/// on a GPU the kernel that reads them checks.
Tensor checked_positions(const Tensor& index, int64_t size, std::optional<int64_t> ignored = {});
/// That check alone. It only reads, so inside fuse() it ends no kernel but the one that makes the index.
void require_positions(const Tensor& index, int64_t size);

/// index_add along dim 0, into so many slices of zeros.
Tensor added_to_zeros(int64_t length, const Tensor& index, const Tensor& terms);

/// Whether the index may send so many of `count` terms to one place that the CPU's kernels need float64 for them.
/// It is false for a GPU, whose index cannot be read without waiting, and whose kernels see to that themselves.
bool piles_up(const Tensor& index, int64_t count, DType dtype);

/// How an index pairs a table with what is picked from it. Reading and adding are each other's gradient.
struct Pairing {
  /// Checks an index as gather takes it. The table is x cut down to the index's sizes in the other dimensions.
  static Pairing of_elements(const char* op, const Tensor& x, int dim, const Tensor& index);
  /// Likewise as index_select takes it.
  static Pairing of_slices(const char* op, const Tensor& x, int dim, const Tensor& index);
  void require_source(const Tensor& x, const Tensor& source) const;

  /// For contiguous tensors.
  Lookup lookup(const Tensor& x, const Tensor& source, const Tensor& positions) const;
  /// read(), not recorded.
  Tensor elements_at(const Tensor& x, const Tensor& index) const;
  Tensor read(const Tensor& x, const Tensor& index) const;
  /// An undefined x stands for zeros.
  Tensor add(const Tensor& x, const Tensor& index, const Tensor& source, bool may_overwrite = false) const;

  const char* op;
  int dim;
  bool by_slice;
  Shape table, picked;
};

}  // namespace lacuna::detail
