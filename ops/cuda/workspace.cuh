#pragma once

#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {

/// Calls one of CUB's functions twice: for the size of its workspace, and with one.
template <class Call>
void with_workspace(const Call& call) {
  std::size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(Buffer({bytes}, DType::u8, device()).data_ptr(), bytes));
}

}  // namespace lacuna::detail::cuda
