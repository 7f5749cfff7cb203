#pragma once

#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail::cuda {

/// Calls one of CUB's functions twice: for the size of its workspace, and with one.
template <class Call>
void with_workspace(const Call& call) {
  std::size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(Buffer({bytes}, DType::u8, device()).data_ptr(), bytes));
}

/// Returns i64 keys from 0 to `largest` in order, and writes the place that each had. Equal keys keep their order.
Buffer sort_keys(int64_t* places, const RawArray& keys, int64_t largest);

}  // namespace lacuna::detail::cuda
