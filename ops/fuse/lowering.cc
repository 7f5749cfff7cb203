#include <algorithm>
#include <bit>
#include <cstring>
#include <ostream>
#include <span>

#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/fuse/value.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail::fusion {
namespace {

using Kind = Instruction::Kind;

/// Counts instructions and strides. It keeps a GPU kernel's parameters within 4 KB.
constexpr std::size_t kLargestKernel = 400;

/// Thrown for a value that must be in memory before this kernel runs.
struct Needs {
  ValuePtr value;
};

bool varies(const Affine& position) { return position.strides[-1] != 0; }

/// A value with one element for each row of the loop has the same one in all its columns.
Affine position_by_row(const Shape& loop) { return {0, concatenated(contiguous_strides(leading(loop, 1)), 0)}; }

/// The sizes of the loop that computes a value.
Shape loop_of(const Value& value) {
  if (value.kind == Value::Kind::reduce) return value.domain;
  const ValuePtr source = value.row_reduction.lock();
  if (source != nullptr && source->reduces_rows() &&
      index_at(position_by_row(source->domain), source->domain, value.shape))
    return source->domain;
  return value.shape.empty() ? Shape(1) : value.shape;
}

/// Only the points of the loop with 0 <= position < size read a piece of a join.
struct Window {
  bool operator==(const Window&) const = default;
  Affine position;
  int64_t size;
};

struct Place {
  bool operator==(const Place&) const = default;
  Index index;
  std::vector<Window> windows = {};
};

/// Turns values that share a loop into the instructions of one kernel.
class Lowering {
 public:
  explicit Lowering(const Value& first) : first_(first), loop_(loop_of(first)) {}

  /// Whether the value has this device and loop, and accumulates over the same rows as the others, if over any.
  bool suits(const Value& value) const {
    if (value.options.device != first_.options.device || loop_of(value) != loop_) return false;
    return !value.accumulates() || !accumulated_ || accumulated_ == rows_of(value);
  }

  /// Appends the instructions for a value. If it needs another that this kernel cannot compute, it appends nothing and
  /// returns that one.
  ValuePtr add(const ValuePtr& value) {
    const auto before = static_cast<int>(body_.size());
    const DType dtype = value->options.dtype;
    try {
      if (value->accumulates()) {
        const int terms = spread(converted(lower(value->arguments[0], whole_loop()), dtype));
        body_.push_back(
            {.kind = Kind::accumulate, .dtype = dtype, .per_row = value->reduced[loop_.size() - 1], .how = value->how});
        body_.back().inputs[0] = terms;
        accumulated_ = rows_of(*value);
        return nullptr;
      }
      const bool per_row = value->shape != loop_;
      const Affine at = per_row ? position_by_row(loop_) : Affine{0, contiguous_strides(loop_)};
      int result = lower(value, {index_at(at, loop_, value->shape).value_or(Index())});
      if (body_[result].kind == Kind::convert && body_[result].dtype == dtype) result = body_[result].inputs[0];
      if (!per_row) result = spread(result);
      body_.push_back({.kind = Kind::store, .dtype = dtype, .per_row = per_row, .at = at});
      body_.back().inputs[0] = result;
      return nullptr;
    } catch (const Needs& needs) {
      body_.erase(body_.begin() + before, body_.end());
      std::erase_if(lowered_, [&](const auto& entry) { return std::get<int>(entry) >= before; });
      return needs.value;
    }
  }

  /// The kernel, with as few dimensions as its arrays allow.
  Kernel finish() && {
    Kernel kernel{.body = std::move(body_)};
    const bool keeps_columns = std::ranges::any_of(kernel.body, [](const Instruction& instruction) {
      return instruction.kind == Kind::reduce || (instruction.kind == Kind::accumulate && !instruction.per_row);
    });
    Dims kept;  // Those of the loop whose strides the kernel's dimensions have.
    // A dimension merges with the one before if every position runs on from that one.
    const auto append = [&](int dim, bool may_merge) {
      const auto runs_on = [&](const Affine& at) {
        return at.strides.empty() || at.strides[static_cast<int>(kept[-1])] == at.strides[dim] * loop_[dim];
      };
      if (!may_merge || !std::ranges::all_of(kernel.body, runs_on, &Instruction::at))
        kernel.sizes.push_back(1), kept.push_back(dim);
      kernel.sizes[-1] *= loop_[dim];
      kept[-1] = dim;
    };
    for (const bool is_inner : {false, true}) {
      int64_t& rows = is_inner ? kernel.inner : kernel.outer;
      for (int dim = 0; dim + 1 < std::ssize(loop_); ++dim) {
        if (is_inner != (!accumulated_ || (*accumulated_)[dim])) continue;
        append(dim, rows > 1);
        rows *= loop_[dim];
      }
    }
    append(-1, kernel.inner > 1 && !keeps_columns);
    for (Instruction& instruction : kernel.body) {
      if (!instruction.at.strides.empty()) instruction.at.strides = in_order(instruction.at.strides, kept);
    }
    kernel.columns = kernel.sizes[-1];
    kernel.inner = loop_.numel() / kernel.outer / kernel.columns;
    return kernel;
  }

 private:
  // Those that return a number give that of the instruction that holds the result.
  int lower(const Argument& argument, const Place& place) { return lower(argument.value, place_of(argument, place)); }

  int lower(const ValuePtr& value, Place place) {
    // What is the same along a row does not depend on which columns read it.
    if (std::ranges::none_of(place.index, varies))
      std::erase_if(place.windows, [](const Window& window) { return varies(window.position); });
    for (const auto& [known, known_place, instruction] : lowered_) {
      if (known == value.get() && known_place == place) return instruction;
    }
    const int result = translate(value, place);
    std::size_t size = body_.size();
    for (const Instruction& instruction : body_) size += instruction.at.strides.size();
    if (size > kLargestKernel && !value->arguments.empty() && value.get() != &first_) throw Needs{value};
    lowered_.emplace_back(value.get(), std::move(place), result);
    return result;
  }

  int translate(const ValuePtr& value, const Place& place) {
    const std::vector<Argument>& arguments = value->arguments;
    const DType dtype = value->options.dtype;
    const bool has_columns = std::ranges::any_of(place.index, varies);
    switch (value->kind) {
      case Value::Kind::number: return number(value->number, dtype);
      case Value::Kind::stored: return emit(load(*value, place));
      case Value::Kind::convert: return converted(lower(arguments[0], place), dtype);
      case Value::Kind::apply: {
        // A small table of cosines is not worth computing again for each row that it is broadcast to.
        if (needs_real_numbers(value->formula) && has_columns && value->shape.numel() <= loop_.numel() / 8)
          throw Needs{value};
        std::vector<int> inputs;
        inputs.reserve(arguments.size());
        for (const Argument& argument : arguments) inputs.push_back(lower(argument, place));
        const int result = apply(value->formula, value->computed_in, inputs);
        const bool is_0_or_1 = value->formula >= Formula::equal && value->formula <= Formula::either;
        return converted(result, is_0_or_1 && dtype == DType::boolean ? held_as(dtype) : dtype);
      }
      case Value::Kind::reduce: {
        if (!value->reduces_rows() || value->domain[-1] != loop_[-1] || has_columns) throw Needs{value};
        Place row = place;
        row.index.push_back(along(-1));
        const int terms = spread(converted(lower(arguments[0], row), dtype));
        return emit({.kind = Kind::reduce,
                     .dtype = dtype,
                     .per_row = true,
                     .inputs = {terms, kNone, kNone},
                     .how = value->how});
      }
      case Value::Kind::join: {
        int result = number(0, held_as(dtype));
        for (const Argument& piece : arguments) {
          Place within = place;
          within.windows.push_back({place.index[value->dim], piece.size});
          within.windows.back().position.offset -= piece.begin;
          result = apply(Formula::where, held_as(dtype), {mask(within), lower(piece, within), result});
        }
        return result;
      }
      case Value::Kind::look_up: {
        const int index = lower(arguments[1], place);
        Instruction read = load(*arguments[0].value, place_of(arguments[0], place));
        read.kind = Kind::look_up;
        read.per_row = read.per_row && body_[index].per_row;
        read.inputs[0] = read.per_row ? index : spread(index);
        read.size = arguments[0].size, read.step = value->step, read.op = value->op;
        return emit(read);
      }
    }
    return kNone;
  }

  Instruction load(const Value& value, const Place& place) {
    require(impl(value.stored).storage->version == value.version, "a tensor of shape ", value.stored.shape(),
            " that fuse() kept for the gradient has since been changed in place; change a clone(), or change it after "
            "the walk");
    const Affine at = composed({0, value.strides}, place.index);
    const int where = mask(place);
    return {.kind = Kind::load,
            .dtype = value.options.dtype,
            .per_row = !varies(at) && (where == kNone || body_[where].per_row),
            .mask = where,
            .data = value.stored.data_ptr(),
            .at = at};
  }

  int mask(const Place& place) {
    int result = kNone;
    for (const Window& window : place.windows) {
      result = emit({.kind = Kind::inside,
                     .dtype = DType::boolean,
                     .per_row = !varies(window.position) && (result == kNone || body_[result].per_row),
                     .mask = result,
                     .at = window.position,
                     .size = window.size});
    }
    return result;
  }

  /// Nothing is computed twice.
  int emit(const Instruction& instruction) {
    const auto position = static_cast<int>(std::ranges::find(body_, instruction) - body_.begin());
    if (position == std::ssize(body_)) body_.push_back(instruction);
    return position;
  }

  int number(double x, DType dtype) {
    Instruction instruction{.kind = Kind::number, .dtype = dtype, .per_row = true};
    with_compute_type(dtype, [&]<class T>() {
      const T held = convert<T>(x);
      std::memcpy(&instruction.bits, &held, sizeof(held));
    });
    return emit(instruction);
  }

  int converted(int input, DType dtype) {
    if (body_[input].dtype == dtype || held_as(body_[input].dtype) == dtype) return input;
    return emit(
        {.kind = Kind::convert, .dtype = dtype, .per_row = body_[input].per_row, .inputs = {input, kNone, kNone}});
  }

  int spread(int input) {
    if (!body_[input].per_row) return input;
    return emit({.kind = Kind::spread, .dtype = body_[input].dtype, .inputs = {input, kNone, kNone}});
  }

  int apply(Formula formula, DType dtype, const std::vector<int>& inputs) {
    Instruction instruction{.kind = Kind::apply, .dtype = dtype, .formula = formula};
    instruction.per_row = std::ranges::all_of(inputs, [&](int input) { return body_[input].per_row; });
    std::ranges::transform(inputs, instruction.inputs.begin(), [&](int input) {
      return instruction.per_row ? converted(input, dtype) : spread(converted(input, dtype));
    });
    return emit(instruction);
  }

  Place place_of(const Argument& argument, const Place& place) const {
    Place result{{}, place.windows};
    result.index.reserve(argument.index.size());
    for (const Affine& coordinate : argument.index) result.index.push_back(composed(coordinate, place.index));
    return result;
  }

  /// `outer`, which counts in a value's coordinates, in those of the loop.
  Affine composed(const Affine& outer, const Index& index) const {
    Affine result{outer.offset, loop_};
    for (int loop_dim = 0; loop_dim < std::ssize(loop_); ++loop_dim) result.strides[loop_dim] = 0;
    for (int dim = 0; dim < std::ssize(index); ++dim) {
      result.offset += outer.strides[dim] * index[dim].offset;
      for (int loop_dim = 0; loop_dim < std::ssize(loop_); ++loop_dim)
        result.strides[loop_dim] += outer.strides[dim] * index[dim].strides[loop_dim];
    }
    return result;
  }

  Affine along(int dim) const {
    Affine coordinate = composed({}, {});
    coordinate.strides[dim] = 1;
    return coordinate;
  }

  Place whole_loop() const {
    Place place;
    for (int dim = 0; dim < std::ssize(loop_); ++dim) place.index.push_back(along(dim));
    return place;
  }

  DimSet rows_of(const Value& reduction) const { return DimSet(reduction.reduced).reset(loop_.size() - 1); }

  const Value& first_;
  const Shape loop_;
  std::vector<Instruction> body_;
  std::vector<std::tuple<const Value*, Place, int>> lowered_;
  std::optional<DimSet> accumulated_;
};

/// The kernel has a store or an accumulate for each of the values, in their order, which is given its memory here.
void run(Kernel kernel, const std::vector<ValuePtr>& values) {
  const Device device = values[0]->options.device;
  const FusedKernels& back_end = kernels<FusedKernels>(device);
  const auto [parts, chunks] = back_end.split(kernel);
  std::vector<Tensor> results;
  for (Instruction& instruction : kernel.body) {
    mark_numbers({static_cast<double>(instruction.formula), std::bit_cast<double>(instruction.bits),
                  static_cast<double>(instruction.at.offset)});
    if (instruction.kind != Kind::store && instruction.kind != Kind::accumulate) continue;
    const Value& value = *values[results.size()];
    const Shape shape = instruction.kind == Kind::store ? Shape(1, 1, value.shape.numel())
                        : instruction.per_row           ? Shape(kernel.outer, parts * chunks, 1)
                                                        : Shape(kernel.outer, parts, kernel.columns);
    instruction.data = results.emplace_back(empty(shape, value.options)).data_ptr();
  }
  if (kernel_printer != nullptr) *kernel_printer << write_source(kernel).text;
  back_end.run(kernel);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto finish = [&] {
      results[i] = kernels<ReduceKernels>(device).reduce(values[i]->how, results[i]).tensor();
    };
    if (results[i].size(1) > 1) beside(finish);
    Promise::keep(*values[i], results[i]);
  }
}

}  // namespace

void compute(std::vector<ValuePtr> wanted) {
  const Override untraced(current_tracer(), nullptr);
  // A sum over many rows, such as a weight's gradient, is complete only when its kernel ends. Wanting those from the
  // start lets them share that kernel with the other results.
  for (const ValuePtr& value : values_behind(wanted)) {
    if (value->accumulates() && std::ranges::count(wanted, value) == 0) wanted.push_back(value);
  }
  while (!wanted.empty()) {
    // The earliest waits for none of the others.
    std::ranges::sort(wanted, {}, &Value::order);
    Lowering lowering(*wanted[0]);
    if (ValuePtr needed = lowering.add(wanted[0])) {
      wanted.push_back(std::move(needed));
      continue;
    }
    std::vector<ValuePtr> together{wanted[0]}, later;
    for (const ValuePtr& value : std::span(wanted).subspan(1))
      (lowering.suits(*value) && lowering.add(value) == nullptr ? together : later).push_back(value);
    wanted = std::move(later);
    run(std::move(lowering).finish(), together);
  }
}

}  // namespace lacuna::detail::fusion
