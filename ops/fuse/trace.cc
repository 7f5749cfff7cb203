#include <algorithm>
#include <unordered_set>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/fuse/value.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail::fusion {
namespace {

using Kind = Value::Kind;

/// A longer function is computed in stretches, which bounds the depth of the graph and the time to compile.
constexpr std::size_t kMostValues = 256;

Shape without_ones(const Shape& shape) {
  Shape kept;
  for (const int64_t size : shape) {
    if (size != 1) kept.push_back(size);
  }
  return kept;
}

/// Where a dimension comes once those are gone.
int long_dims_before(const Shape& shape, int dim) {
  return dim - static_cast<int>(std::count(shape.begin(), shape.begin() + dim, 1));
}

/// x, broadcast, as an argument of a value of that shape.
Argument read(const Tensor& x, const Shape& shape, bool from_memory = false) {
  const TensorImpl& self = impl(x);
  Shape sizes, strides;
  for (int dim = -static_cast<int>(shape.size()); dim < 0; ++dim) {
    if (shape[dim] == 1) continue;
    sizes.push_back(dim >= -x.dim() ? self.shape[dim] : 1);
    strides.push_back(sizes[-1] == 1 ? 0 : self.strides[dim]);
  }
  if (const ValuePtr value = from_memory ? nullptr : Promise::pending_value(x)) {
    if (auto index = index_at({self.offset, strides}, sizes, value->shape)) return {value, std::move(*index)};
  }
  if (self.storage->is_pending()) self.storage->deferred->memory();
  const auto value = std::make_shared<Value>(Value{Kind::stored, self.options});
  value->become(x, {1});
  return {value, {{0, strides}}};
}

/// While it lives, it turns this thread's ops into values.
class Trace final : public OpTracer {
 public:
  /// The values that tensors stand for and that have not been computed.
  std::vector<ValuePtr> pending() const {
    std::vector<ValuePtr> found;
    for (const auto& weak : values_) {
      const ValuePtr value = weak.lock();
      if (value != nullptr && value->kind != Kind::stored && !value->home.expired()) found.push_back(value);
    }
    return found;
  }

  /// A checkpoint or a capture that begins inside the function must see its own kernels run.
  bool is_listening() const override {
    return thread_modes().checkpoint == checkpoint_ && is_capturing() == is_captured_;
  }

  void before_access(const Tensor& x) override {
    if (outer_ != nullptr) outer_->before_access(x);
    const std::scoped_lock lock(demand_mutex);
    std::vector<ValuePtr> wanted = pending();
    std::erase_if(wanted, [&](const ValuePtr& value) { return value->options.device != x.device(); });
    const auto is_x = [&](const ValuePtr& value) { return value->home.lock() == impl(x).storage; };
    if (std::ranges::any_of(values_behind(wanted), is_x)) compute(std::move(wanted));
  }

  Tensor add(const Tensor& a, const Tensor& b, DType dtype) override {
    return apply(Formula::add, {a, b}, dtype, a.shape(), {dtype, a.device()});
  }

  Tensor apply(Formula formula, std::initializer_list<Operand> operands, DType in, const Shape& shape,
               TensorOptions result) override {
    Value value{.kind = Kind::apply, .options = result, .formula = formula, .computed_in = held_as(in)};
    for (const Operand& operand : operands) {
      if (operand.tensor != nullptr) {
        value.arguments.push_back(read(*operand.tensor, shape));
      } else {
        Value number{.kind = Kind::number, .options = value.computed_in, .number = operand.number};
        value.arguments.push_back({std::make_shared<Value>(std::move(number)), {}});
      }
    }
    return note(std::move(value), shape);
  }

  Tensor convert(const Tensor& x, DType dtype) override {
    return note({.kind = Kind::convert, .options = {dtype, x.device()}, .arguments = {read(x, x.shape())}}, x.shape());
  }

  Tensor reduce(Combine how, const Tensor& x, DimSet dims, const Shape& shape) override {
    Value value{.kind = Kind::reduce,
                .options = {compute_dtype(x.dtype()), x.device()},
                .arguments = {read(x, x.shape())},
                .how = how,
                .domain = without_ones(x.shape())};
    for (int dim = 0; dim < x.dim(); ++dim) {
      if (dims[dim] && x.size(dim) > 1) value.reduced.set(long_dims_before(x.shape(), dim));
    }
    if (value.reduced.none()) value.kind = Kind::convert;
    return note(std::move(value), shape);
  }

  Tensor join(const std::vector<Tensor>& pieces, int dim, int64_t begin, const Shape& shape) override {
    Value value{.kind = Kind::join, .options = pieces[0].options(), .dim = long_dims_before(shape, dim)};
    for (const Tensor& piece : pieces) {
      if (piece.size(dim) == shape[dim]) return convert(piece, piece.dtype());
      if (piece.size(dim) == 0) continue;
      Argument& argument = value.arguments.emplace_back(read(piece, shape));
      for (Affine& coordinate : argument.index) coordinate.offset -= begin * coordinate.strides[value.dim];
      argument.begin = begin;
      begin += argument.size = piece.size(dim);
    }
    return note(std::move(value), shape);
  }

  Tensor look_up(const char* op, const Tensor& table, int dim, const Tensor& index) override {
    require_positions(index, table.size(dim));
    // Both get the shape of the result: the table's first slice, and the index.
    Shape shape = table.shape(), table_strides = table.strides(),
          index_strides(std::vector<int64_t>(table.dim() - 1, 0));
    shape.erase(dim), table_strides.erase(dim);
    for (int at = 0; at < index.dim(); ++at) {
      shape.insert(dim + at, index.size(at));
      table_strides.insert(dim + at, 0);
      index_strides.insert(dim + at, index.strides()[at]);
    }
    Value value{.kind = Kind::look_up, .options = table.options(), .step = table.strides()[dim], .op = op};
    value.arguments = {read(view(table, shape, table_strides), shape, true),
                       read(view(index, shape, index_strides), shape)};
    value.arguments[0].size = table.size(dim);
    return note(std::move(value), shape);
  }

 private:
  Tensor note(Value&& noted, const Shape& shape) {
    static constinit std::atomic<uint64_t> count = 0;
    if (values_.size() == kMostValues) {
      compute(pending());
      values_.clear();
    }
    const auto value = std::make_shared<Value>(std::move(noted));
    value->shape = without_ones(shape);
    value->order = ++count;
    for (const Argument& argument : value->arguments) {
      const Value& source = *argument.value;
      if (!source.row_reduction.expired() && source.shape.numel() == shape.numel())
        value->row_reduction = source.row_reduction;
    }
    if (value->reduces_rows()) value->row_reduction = value;
    Tensor out = deferred_tensor(shape, value->options, std::make_unique<Promise>(value));
    value->home = impl(out).storage;
    values_.push_back(value);
    return out;
  }

  Tracer* const outer_ = current_tracer();
  const Override<Tracer*> listens_{current_tracer(), this};
  const CheckpointRun* const checkpoint_ = thread_modes().checkpoint;
  const bool is_captured_ = is_capturing();
  std::vector<std::weak_ptr<Value>> values_;
};

}  // namespace

std::vector<ValuePtr> trace(const std::function<void()>& function) {
  Trace listener;
  try {
    function();
  } catch (...) {
    compute(listener.pending());
    throw;
  }
  return listener.pending();
}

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
