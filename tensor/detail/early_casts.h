#pragma once

#include <set>
#include <vector>

#include "lacuna/tensor/detail/raw_array.h"
#include "lacuna/tensor/detail/tensor_kernels.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

class Storage;

/// The weights, one after another along their first dimension, as a contiguous constant of that dtype. A CUDA graph
/// rounds all of its float32 weights with one kernel, before the others.
Tensor cast_weights(const std::vector<Tensor>& weights, DType dtype);

/// That kernel's work.
struct EarlyCasts {
  void upload(Device device);
  void run(Device device) const;

  std::vector<Cast> list;
  std::set<const Storage*> sources;  ///< Each has one turn, or a loop's copies would all take memory from the start.
  Buffer on_device;
};

}  // namespace lacuna::detail
