#pragma once

#include <numeric>
#include <span>

#include "lacuna/sparse/pattern/selected.h"
#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {

/// For each block of a selection on the CPU, the lists that take it, in order and each once.
class HostTakers {
 public:
  explicit HostTakers(const Selected& selected) : begins_(selected.matrices * selected.block_count + 1) {
    const auto for_indices = [&](const auto& visit) {
      const int64_t* index = selected.given;
      for (int64_t matrix = 0; matrix < selected.matrices; ++matrix) {
        for (int32_t list = 0; list < selected.lists; ++list) {
          for (const int64_t* end = index + selected.listed; index < end; ++index) {
            if (*index >= 0) visit(matrix * selected.block_count + *index, list);
          }
        }
      }
    };
    for_indices([&](int64_t block, int32_t /*list*/) { ++begins_[block + 1]; });
    std::partial_sum(begins_.begin(), begins_.end(), begins_.begin());
    lists_.resize(begins_.back());
    ends_ = begins_;
    for_indices([&](int64_t block, int32_t list) {
      if (ends_[block] == begins_[block] || lists_[ends_[block] - 1] != list) lists_[ends_[block]++] = list;
    });
  }

  /// Blocks count through all the matrices, and lists within one.
  std::span<const int32_t> of(int64_t block) const {
    return {lists_.data() + begins_[block], lists_.data() + ends_[block]};
  }

 private:
  HostVector<int64_t> begins_, ends_;
  HostVector<int32_t> lists_;
};

}  // namespace lacuna::detail
