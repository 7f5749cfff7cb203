#include "lacuna/sparse/plan/takers.h"

#include <numeric>

namespace lacuna::detail {

using std::int64_t;

HostTakers::HostTakers(const Selected& selected) : begins_(selected.matrices * selected.block_count + 1) {
  const auto for_indices = [&](const auto& visit) {
    const int64_t* index = selected.given;
    for (int64_t matrix = 0; matrix < selected.matrices; ++matrix) {
      for (std::int32_t list = 0; list < selected.lists; ++list) {
        for (const int64_t* end = index + selected.listed; index < end; ++index) {
          if (*index >= 0) visit(matrix * selected.block_count + *index, list);
        }
      }
    }
  };
  for_indices([&](int64_t block, std::int32_t /*list*/) { ++begins_[block + 1]; });
  std::partial_sum(begins_.begin(), begins_.end(), begins_.begin());
  lists_.resize(begins_.back());
  ends_ = begins_;
  for_indices([&](int64_t block, std::int32_t list) {
    if (ends_[block] == begins_[block] || lists_[ends_[block] - 1] != list) lists_[ends_[block]++] = list;
  });
}

}  // namespace lacuna::detail
