#pragma once

#include "lacuna/tensor/tensor.h"

// Shares memory with NumPy, PyTorch, JAX and others, without a copy. <dlpack/dlpack.h> defines these two; only code
// that looks inside them needs it. The tape sees every write that Lacuna makes to shared memory, but none that
// the other side makes.

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace lacuna {

/// The receiver must call the result's deleter once. For a GPU, this waits until the elements are ready, and
/// the deleter waits for the whole GPU, since the borrower's kernels may still be running. A CapturedStep puts that
/// wait off until its capture ends. It would break another library's capture, so keep lent tensors alive during one.
DLManagedTensorVersioned* to_dlpack(const Tensor& x);
/// For receivers from before DLPack 1.0.
DLManagedTensor* to_dlpack_unversioned(const Tensor& x);

/// A constant that calls the deleter once it and its views are gone. If the memory is Lacuna's own, it is a view of the
/// tensor that has it, and calls the deleter at once. After an Error the caller still owns `managed`.
/// The sender's kernels must have finished, or be ordered before cuda_stream(). Read-only memory is copied.
Tensor from_dlpack(DLManagedTensorVersioned* managed);
Tensor from_dlpack(DLManagedTensor* managed);

}  // namespace lacuna
