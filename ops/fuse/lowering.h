#pragma once

#include <optional>
#include <vector>

#include "lacuna/ops/fuse/value.h"

namespace lacuna::detail::fusion {

/// The sizes of the loop that computes a value.
Shape loop_of(const Value& value);

/// Turns values that share a loop into the instructions of one kernel.
class Lowering {
 public:
  explicit Lowering(const Shape& loop) : loop_(loop) {}

  /// Whether the value has this loop, and accumulates over the same rows as the others, if over any.
  bool suits(const Value& value) const;
  /// Appends the instructions for a value. The last is its store or accumulate, which has no data yet. If the value
  /// needs another that this kernel cannot compute, it appends nothing and returns that one.
  ValuePtr add(const ValuePtr& value);
  /// The kernel, with as few dimensions as its arrays allow.
  Kernel finish() &&;

 private:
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
  struct Lowered {
    const Value* value;
    Place place;
    int instruction;
  };

  // Each returns the number of the instruction that holds the result.
  int lower(const ValuePtr& value, Place place);
  int lower(const Argument& argument, const Place& place);
  int translate(const ValuePtr& value, const Place& place);
  int emit(const Instruction& instruction);
  int number(double x, DType dtype);
  int converted(int input, DType dtype);
  int spread(int input);
  int apply(Formula formula, DType dtype, const std::vector<int>& inputs);
  int mask(const Place& place);

  Instruction load(const Value& value, const Place& place);
  Place place_of(const Argument& argument, const Place& place) const;
  Affine composed(const Affine& outer, const Index& index) const;
  Affine along(int dim) const;
  Place whole_loop() const;
  DimSet rows_of(const Value& reduction) const;

  const Shape loop_;
  std::vector<Instruction> body_;
  std::vector<Lowered> lowered_;
  std::optional<DimSet> accumulated_;
  const Value* first_ = nullptr;
};

}  // namespace lacuna::detail::fusion
