#include "lacuna/sparse/attention/function/tracer.h"

#include <algorithm>
#include <unordered_set>

#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

[[noreturn]] void refuse(const char* name) {
  fail("the ", name, " function is traced, so its arguments have no values, and it cannot use this op on them. ",
       "It can use elementwise ops, casts, take(), and reductions of a whole query or key");
}

struct Symbol : Deferred {
  Symbol(const char* of_function, uint64_t of_tracer, int of_step)
      : name(of_function), tracer(of_tracer), step(of_step) {}

  bool is_pending() const override { return false; }
  Storage& memory() override { refuse(name); }

  const char* name;
  uint64_t tracer;
  int step;
};

const Symbol* symbol_in(const Tensor& x) { return dynamic_cast<const Symbol*>(impl(x).storage->deferred.get()); }

bool are_the_same(const TensorImpl& a, const TensorImpl& b) {
  return a.storage == b.storage && a.offset == b.offset && a.shape == b.shape && a.strides == b.strides &&
         a.slot == b.slot;
}

}  // namespace

PairTracer::PairTracer(const char* name, int64_t channels, Device device) : name_(name), device_(device) {
  static constinit std::atomic<uint64_t> count = 0;
  id_ = ++count;
  steps.program.channels = channels;
}

void PairTracer::run(const std::function<void()>& function) {
  // A checkpoint or an anomaly check would look at the symbols' values.
  const Override unwatched(thread_modes(), ThreadModes{thread_modes().recording, thread_modes().grad_mode_location});
  fuse(
      [&] {
        const Override others(outer_, tracer_for(1));
        const Override<Tracer*> traced(current_tracer(), this);
        function();
        return std::vector<Tensor>();
      },
      current_call().location);
}

Tensor PairTracer::symbol(int step, const Shape& shape, DType dtype, bool is_differentiable) {
  require_one_pair(shape);
  Tensor x = deferred_tensor(shape, {dtype, device_}, std::make_unique<Symbol>(name_, id_, step));
  if (is_differentiable) leaves_.insert(impl(x.requires_grad(true)).slot.get());
  return x;
}

void PairTracer::require_one_pair(const Shape& shape) const {
  const int64_t channels = steps.program.channels;
  if (shape.numel() == 1 || (shape.numel() == channels && std::ranges::count(shape, channels) == 1)) return;
  fail("the ", name_, " function is written for one pair, so each of its values is one number",
       channels > 1 ? text(" or a vector of ", channels) : "", ", but one has shape ", shape,
       "; read a table with take(), and give an index for each dimension");
}

bool PairTracer::is_symbol(const Tensor& x) const {
  const Symbol* found = symbol_in(x);
  if (found != nullptr && found->tracer != id_) refuse(found->name);
  return found != nullptr;
}

Tensor PairTracer::symbol_for(const Tensor& x) { return is_symbol(x) ? x : add_read(x, {}); }

int PairTracer::step_of(const Tensor& x) {
  const Tensor own = symbol_for(x);
  const int step = symbol_in(own)->step;
  require(!steps[step].has_channels || steps.program.channels == 1 ||
              (own.numel() == steps.program.channels && own.is_contiguous()),
          "the ", name_, " function can use only whole queries and keys, not slices of them");
  return step;
}

Tensor PairTracer::add(const Tensor& a, const Tensor& b, DType dtype) {
  return apply(Formula::add, {a, b}, dtype, a.shape(), {dtype, a.device()});
}

Tensor PairTracer::apply(Formula formula, std::initializer_list<Operand> operands, DType in, const Shape& shape,
                         TensorOptions result) {
  if (std::ranges::none_of(operands, [&](const Operand& x) { return x.tensor != nullptr && is_symbol(*x.tensor); }))
    return outer_->apply(formula, operands, in, shape, result);
  require_one_pair(shape);
  std::vector<int> inputs;
  for (const Operand& x : operands)
    inputs.push_back(x.tensor == nullptr ? steps.number(x.number, in) : step_of(*x.tensor));
  computes_with_query = computes_with_query || std::ranges::count(inputs, kQueryStep) > 0;
  const int step = steps.apply(formula, in, std::move(inputs));
  return symbol(steps.converted(step, compute_dtype(in), result.dtype), shape, result.dtype);
}

Tensor PairTracer::convert(const Tensor& x, DType dtype) {
  if (!is_symbol(x)) return outer_->convert(x, dtype);
  computes_with_query = computes_with_query || (is_floating_point(dtype) && step_of(x) == kQueryStep);
  return symbol(steps.converted(step_of(x), x.dtype(), dtype), x.shape(), dtype);
}

Tensor PairTracer::reduce(Combine how, const Tensor& x, DimSet dims, const Shape& shape) {
  if (!is_symbol(x)) return outer_->reduce(how, x, dims, shape);
  require_one_pair(x.shape());
  const DType dtype = compute_dtype(x.dtype());
  if (shape.numel() < x.numel()) return symbol(steps.reduce(how, step_of(x), dtype), shape, dtype);
  return symbol(steps.converted(step_of(x), x.dtype(), dtype), shape, dtype);
}

Tensor PairTracer::join(const std::vector<Tensor>& pieces, int dim, int64_t begin, const Shape& shape) {
  if (std::ranges::any_of(pieces, [&](const Tensor& x) { return is_symbol(x); })) refuse(name_);
  return outer_->join(pieces, dim, begin, shape);
}

Tensor PairTracer::look_up(const char* op, const Tensor& table, int dim, const Tensor& index) {
  if (is_symbol(table) || is_symbol(index)) refuse(name_);
  return outer_->look_up(op, table, dim, index);
}

Tensor PairTracer::take(const Tensor& x, const std::vector<Tensor>& indices) {
  if (is_symbol(x)) refuse(name_);
  if (std::ranges::none_of(indices, [&](const Tensor& index) { return is_symbol(index); })) return {};
  std::vector<int> found;
  for (const Tensor& index : indices) {
    found.push_back(step_of(index));
    require(index.numel() == 1 && !steps[found.back()].has_channels, "in the ", name_,
            " function, each index must be one number for the pair");
  }
  return add_read(x, found);
}

Tensor PairTracer::add_read(const Tensor& table, const std::vector<int>& indices) {
  for (const Read& read : reads) {
    if (read.table.defined() && read.indices == indices && are_the_same(impl(read.table), impl(table)))
      return read.symbol;
  }
  require(table.device() == device_, "the ", name_, " function reads a tensor on ", table.device(), ", but q is on ",
          device_);
  Shape shape = table.shape();
  for (std::size_t i = 0; i < indices.size(); ++i) shape.erase(0);
  require_one_pair(shape);
  PairRead read = addressed(table.shape(), indices);
  read.has_channels = shape.numel() > 1, read.size = table.numel();
  steps.program.reads.push_back(read);
  const int step = steps.read(static_cast<int>(reads.size()), table.dtype());
  const bool is_learned = table.requires_grad() && is_grad_enabled();
  return reads.emplace_back(Read{table, symbol(step, shape, table.dtype(), is_learned), indices}).symbol;
}

/// Coordinates that are sure to fit need no position. Kernels then read the table, and add up its gradient, by rows.
PairRead PairTracer::addressed(const Shape& shape, const std::vector<int>& indices) {
  const Shape strides = contiguous_strides(shape);
  std::array<int64_t, 4> by_axis{};
  bool is_direct = true;
  for (int dim = 0; dim < std::ssize(indices); ++dim) {
    const PairStep& index = steps[indices[dim]];
    require(shape[dim] > 0, "the ", name_, " function reads from an empty table of shape ", shape);
    is_direct = is_direct && index.kind == PairStep::Kind::coordinate && index.low >= 0 &&
                index.high < static_cast<double>(shape[dim]);
    if (is_direct) by_axis[index.which] += strides[dim];
  }
  const auto [batch, head, query, key] = by_axis;
  if (is_direct && (query == 0 || key == 0)) {
    return {.side = query > 0 ? Side::query
                    : key > 0 ? Side::key
                              : Side::head,
            .first = query * steps.program.query_offset,
            .batch_stride = batch,
            .head_stride = head,
            .stride = query + key};
  }
  int position = kNoStep;
  for (int dim = 0; dim < std::ssize(indices); ++dim) {
    int term = steps.check(indices[dim], shape[dim]);
    if (strides[dim] > 1)
      term = steps.apply(Formula::multiply, DType::i64,
                         {term, steps.number(static_cast<double>(strides[dim]), DType::i64)});
    position = dim == 0 ? term : steps.apply(Formula::add, DType::i64, {position, term});
  }
  return {.side = Side::pair, .position = position};
}

void PairTracer::cut_off(const Tensor& result, uint64_t first) {
  if (!result.requires_grad()) return;
  const auto read_where = [&](const auto& is_it) {
    return std::ranges::find_if(reads,
                                [&](const Read& read) { return read.indices.empty() && is_it(impl(read.table)); });
  };
  std::vector<Node*> waiting{impl(result).slot->producer};
  std::unordered_set<const Node*> seen{nullptr};
  while (!waiting.empty()) {
    Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    require(node->order >= first, "the ", name_, " function uses ", node->name, " in a way that it cannot follow");
    for (std::shared_ptr<GradSlot>& input : node->inputs) {
      if (input == nullptr) continue;
      const auto read = read_where([&](const TensorImpl& table) { return table.slot == input; });
      if (read != reads.end()) {
        input = impl(read->symbol).slot;
      } else {
        require(input->producer != nullptr || leaves_.contains(input.get()), "the ", name_, " function gives ",
                node->name, " a tensor whose gradient it cannot follow");
      }
      waiting.push_back(input->producer);
    }
    for (Saved& saved : node->saved) {
      const auto read = read_where([&](const TensorImpl& table) { return are_the_same(table, saved.tensor); });
      if (read != reads.end()) saved = {impl(read->symbol)};
    }
  }
}

}  // namespace lacuna::detail
