#pragma once

#include <span>

#include "lacuna/sparse/pattern/selected.h"
#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {

/// For each block of a selection on the CPU, the lists that take it, in order and each once.
class HostTakers {
 public:
  explicit HostTakers(const Selected& selected);

  /// Blocks count through all the matrices, and lists within one.
  std::span<const std::int32_t> of(std::int64_t block) const {
    return {lists_.data() + begins_[block], lists_.data() + ends_[block]};
  }

 private:
  HostVector<std::int64_t> begins_, ends_;
  HostVector<std::int32_t> lists_;
};

}  // namespace lacuna::detail
