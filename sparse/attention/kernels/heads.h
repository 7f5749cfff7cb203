#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// One query head of one sample.
struct Head {
  int64_t flat;  ///< batch * H + query
  int64_t batch, query, key;
};

/// An array [B, heads, rows, width] whose rows are contiguous. On a GPU they are aligned to 8 elements.
struct Heads {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;
  int64_t batch = 0, heads = 0, rows = 0, width = 0;
  bool by_key_head = false;

  LACUNA_HOST_DEVICE int64_t own(const Head& head) const { return by_key_head ? head.key : head.query; }

  void lay_out_densely(void* memory) {
    data = memory;
    row_stride = width, head_stride = rows * width, batch_stride = heads * rows * width;
  }

  template <class T>
  LACUNA_HOST_DEVICE T* row(const Head& head, int64_t index = 0) const {
    return static_cast<T*>(data) + head.batch * batch_stride + own(head) * head_stride + index * row_stride;
  }
};

}  // namespace lacuna::detail
