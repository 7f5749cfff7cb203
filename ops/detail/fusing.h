#pragma once

#include "lacuna/ops/fuse.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

/// Whether the passes over x that fuse() saves a few elementwise ops take longer than its tracing, which no replay
/// repeats.
inline bool pays_to_fuse(const Tensor& x) {
  return x.numel() >= (x.device().is_cpu() ? 1 << 16 : 1 << 21) || is_capturing();
}

template <class Function>
auto fuse_if(bool condition, const Function& f) {
  return condition ? fuse(f, current_call().location) : f();
}

/// f(), whose ops pass over tensors as large as x, fused if that pays.
template <class Function>
auto fuse_over(const Tensor& x, const Function& f) {
  return fuse_if(pays_to_fuse(x), f);
}

}  // namespace lacuna::detail
