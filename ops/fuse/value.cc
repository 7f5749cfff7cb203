#include "lacuna/ops/fuse/value.h"

#include <unordered_set>

#include "lacuna/ops/fuse/stages.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail::fusion {

std::optional<Index> index_at(const Affine& position, const Shape& loop, const Shape& shape) {
  Index index;
  Shape farthest = coordinates(position.offset, shape);
  for (const int64_t first : farthest) index.push_back({first});
  for (int along = 0; along < std::ssize(loop); ++along) {
    const Shape step = coordinates(position.strides[along], shape);
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      index[dim].strides.push_back(step[dim]);
      farthest[dim] += step[dim] * (loop[along] - 1);
      if (farthest[dim] >= shape[dim]) return std::nullopt;
    }
  }
  return index;
}

void Value::become(const Tensor& x, const Shape& steps) {
  kind = Kind::stored;
  stored = alias(x);
  strides = steps;
  home = impl(x).storage;
  version = impl(x).storage->version;
  arguments.clear();
  row_reduction.reset();
}

std::vector<ValuePtr> values_behind(const std::vector<ValuePtr>& values) {
  std::vector<ValuePtr> found;
  std::unordered_set<const Value*> seen;
  for (std::size_t i = 0; i < values.size() + found.size(); ++i) {
    const Value& user = i < values.size() ? *values[i] : *found[i - values.size()];
    for (const Argument& argument : user.arguments) {
      if (seen.insert(argument.value.get()).second) found.push_back(argument.value);
    }
  }
  return found;
}

ValuePtr Promise::pending_value(const Tensor& x) {
  const Storage& storage = *impl(x).storage;
  return storage.is_pending() ? static_cast<const Promise&>(*storage.deferred).value_ : nullptr;
}

void Promise::keep(Value& value, const Tensor& result) {
  const Tensor x = alias(result);
  const std::shared_ptr<Storage> home = value.home.lock();
  if (home != nullptr) impl(x).storage = home;  // Writes are counted there.
  value.become(x, contiguous_strides(value.shape));
  if (home == nullptr) return;
  auto& promise = static_cast<Promise&>(*home->deferred);
  promise.memory_ = impl(result).storage;
  promise.value_ = nullptr;
  promise.is_pending_ = false;
}

Storage& Promise::memory() {
  if (is_pending_) {
    const std::scoped_lock lock(demand_mutex);
    if (is_pending_) compute({value_});
  }
  return *memory_;
}

}  // namespace lacuna::detail::fusion
