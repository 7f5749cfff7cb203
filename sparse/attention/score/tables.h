#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/sparse/attention/kernels/heads.h"
#include "lacuna/sparse/attention/score/exact_sum.h"
#include "lacuna/sparse/pattern/batch_indexer.h"

// How kernels see the tensors that go into a score.

namespace lacuna::detail {

/// A value for each pair, which broadcasts. An entry bias counts as one row, with a column for each entry.
struct PairTable {
  LACUNA_HOST_DEVICE bool defined() const { return data != nullptr; }
  LACUNA_HOST_DEVICE int64_t place(int64_t query, int64_t key) const {
    return query * row_stride + key * column_stride;
  }

  const void* data = nullptr;
  /// Laid out as the data, or null if not wanted. It is zeros of the compute dtype, but for the shared variant's bias.
  void* grad = nullptr;
  bool is_learned = false;
  DType dtype = DType::f32;
  BatchIndexer matrix;
  int64_t matrix_stride = 0, row_stride = 0, column_stride = 0;

  /// Heads that run together add to different copies of the gradient, a stretch to each: on the CPU, and on a GPU that
  /// must be repeatable.
  int64_t copies = 1, stretch = 1, copy_stride = 0;

  LACUNA_HOST_DEVICE int64_t start(const Head& head) const { return matrix(head.flat) * matrix_stride; }
  LACUNA_HOST_DEVICE int64_t copy_of(const Head& head) const { return copies == 1 ? 0 : head.flat / stretch % copies; }
  template <class Real>
  LACUNA_HOST_DEVICE Real* grad_of(const Head& head) const {
    return grad == nullptr ? nullptr : static_cast<Real*>(grad) + copy_of(head) * copy_stride + start(head);
  }
  LACUNA_HOST_DEVICE bool is_learned_by_key() const { return grad != nullptr && row_stride == 0; }
};

/// A row of values for each head, in the compute dtype.
struct HeadTable {
  LACUNA_HOST_DEVICE bool defined() const { return data != nullptr; }

  template <class Real>
  LACUNA_HOST_DEVICE Real at(const Head& head, int64_t index = 0) const {
    return static_cast<const Real*>(data)[head.query * length + index];
  }

  /// For a table by distance, where the middle is 0 and each end stands for all that lies beyond.
  LACUNA_HOST_DEVICE int64_t radius() const { return length / 2; }
  template <class Real>
  LACUNA_HOST_DEVICE Real at_distance(const Head& head, int64_t distance) const {
    return at<Real>(head, std::clamp(distance, -radius(), radius()) + radius());
  }

  /// Any threads may add at once.
  template <class Real>
  LACUNA_HOST_DEVICE void add_to_gradient(const Head& head, int64_t index, Real x) const {
    add_exactly(grad + head.query * length + index, count, x);
  }

  const void* data = nullptr;
  int64_t* grad = nullptr;  ///< The bins [kExactBins, count] of exact sums, or null.
  int64_t length = 0, count = 0;
};

}  // namespace lacuna::detail
