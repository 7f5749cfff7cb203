#pragma once

#include "lacuna/sparse/tensors.h"

// Where a pattern's entries lie in other storage. Moving values is then a differentiable gather or scatter.

namespace lacuna::detail {

/// Values [..., count] added at these positions of zeros [..., size].
Tensor spread(const Tensor& values, const Tensor& positions, int64_t size);

/// The elements [..., nnz] at the entries, of a tensor that broadcasts to [..., P..., M, N]. It is not expanded.
Tensor values_at(const Tensor& dense, const Pattern& pattern);

/// i64 [nnz]: each entry's position among the T * s * s slots of its tiles.
const Tensor& entry_slots(const BlockPattern& pattern, Device device);

/// Boolean [T, s, s]: the slots that are entries. It lives as long as the pattern, and is undefined if all of them are.
Tensor present_slots(const BlockPattern& pattern, Device device);

/// Values [..., T, s, s] with `fill` in the slots outside the pattern; themselves if there are none.
Tensor with_absent_slots(const BlockPattern& pattern, const Tensor& values, double fill);
inline Tensor present_values(const BlockSparseTensor& x) { return with_absent_slots(x.pattern(), x.values(), 0); }
inline Tensor present_values(const CsrTensor& x) { return x.values(); }

}  // namespace lacuna::detail
