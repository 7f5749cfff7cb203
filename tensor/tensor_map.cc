#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace {

void require_room(const TensorMap& tensors, const std::string& name, const Tensor& x) {
  const auto found = tensors.find(name);
  detail::require(found == tensors.end() || found->second.is_same(x), "two different tensors are named ", name,
                  "; to keep both, give one map's names a prefix, as in all.merge(head.parameters(), \"head.\")");
}

}  // namespace

std::pair<TensorMap::iterator, bool> TensorMap::insert(const value_type& named) {
  require_room(*this, named.first, named.second);
  return map::insert(named);
}

void TensorMap::merge(const TensorMap& other, const std::string& prefix) {
  const std::vector<value_type> entries(other.begin(), other.end());  // The other map may be this one.
  for (const auto& [name, x] : entries) require_room(*this, prefix + name, x);
  for (const auto& [name, x] : entries) try_emplace(prefix + name, x);
}

}  // namespace lacuna
