#pragma once

#include "lacuna/tensor/tensor.h"

// What the tape asks of ops that write in place.

namespace lacuna::detail {

/// Whether writing something computed from `source` into `target` has to be recorded. Throws if it is not allowed.
bool check_write(const Tensor& target, const Tensor& source);

/// Gives `target` the elements and the history of `result`, which has its shape and options, and may be its alias.
void overwrite_recorded(const Tensor& target, const Tensor& result);

/// Refuses a tensor whose history no longer fits its elements, because they were changed through another alias.
void require_current_history(const Tensor& x);

}  // namespace lacuna::detail
