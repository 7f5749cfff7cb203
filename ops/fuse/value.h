#pragma once

#include <atomic>
#include <functional>
#include <iosfwd>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/tensor/detail/tensor_impl.h"

// What tracing makes: a graph of arrays, each with the rule for any one of its elements. Shapes here have no sizes
// of 1. trace() makes the graph, and compute() runs it.

namespace lacuna::detail::fusion {

struct Value;
using ValuePtr = std::shared_ptr<Value>;

/// Which element of a value is meant at each point of a loop: one coordinate for each of its dimensions. Broadcasts,
/// slices, transposes and reshapes that split a dimension all come to this, so they cost nothing.
using Index = std::vector<Affine>;

/// The index of the element at a row-major position in `shape`, in a loop of these sizes. There is none if a step of
/// the loop would carry from one coordinate into the next.
std::optional<Index> index_at(const Affine& position, const Shape& loop, const Shape& shape);

struct Argument {
  ValuePtr value;
  Index index;                  ///< For a loop over the value that it is an argument of.
  int64_t begin = 0, size = 0;  ///< Of a piece of a join, and of a table's dimension.
};

struct Value {
  enum class Kind { number, stored, apply, convert, reduce, join, look_up };

  /// Whether it combines just the columns of rows that a kernel can hold, so that the kernel can go on with the result.
  bool reduces_rows() const {
    return kind == Kind::reduce && reduced == DimSet().set(domain.size() - 1) && domain[-1] <= kLongestRow;
  }
  bool accumulates() const { return kind == Kind::reduce && !reduces_rows(); }
  /// From now on it is the elements of x, as they now are. A coordinate counts `steps` elements.
  void become(const Tensor& x, const Shape& steps);

  Kind kind;
  TensorOptions options = {};
  Shape shape = {};
  std::vector<Argument> arguments = {};
  double number = 0;
  Formula formula = {};
  DType computed_in = {};
  Combine how = {};
  Shape domain = {};  ///< What a reduction loops over, and which of those dimensions it combines.
  DimSet reduced = {};
  int dim = 0;       ///< Of a join.
  int64_t step = 0;  ///< Between the slices of a table.
  const char* op = nullptr;
  Tensor stored = {};
  Shape strides = {};
  uint64_t version = 0;

  uint64_t order = 0;                ///< Its arguments come earlier.
  std::weak_ptr<Storage> home = {};  ///< Of the tensors that stand for it, while there are any.
  /// A reduction of rows that it follows from, if it has one element for each of them.
  std::weak_ptr<Value> row_reduction = {};
};

/// Their arguments, the arguments of those, and so on, each once.
std::vector<ValuePtr> values_behind(const std::vector<ValuePtr>& values);

/// The memory of a tensor that stands for a value.
class Promise : public Deferred {
 public:
  explicit Promise(ValuePtr value) : value_(std::move(value)) {}

  /// What x stands for; null if it has its memory.
  static ValuePtr pending_value(const Tensor& x);
  /// Gives the value, and the tensors that stand for it, the memory of its result.
  static void keep(Value& value, const Tensor& result);

  bool is_pending() const override { return is_pending_; }
  Storage& memory() override;

 private:
  ValuePtr value_;
  std::shared_ptr<Storage> memory_;
  std::atomic<bool> is_pending_ = true;
};

/// Calls the function with this thread's ops turned into values, and returns those that tensors still stand for. If it
/// throws, the tensors that it has let out still get their values.
std::vector<ValuePtr> trace(const std::function<void()>& function);

/// Puts the values in memory, with one kernel for all that share a loop. What lies between them is never stored.
void compute(std::vector<ValuePtr> wanted);

/// Held while a value is computed because someone asks for its address, which several threads may do at once.
inline std::recursive_mutex demand_mutex;

/// Where this thread prints its kernels, or null.
inline constinit thread_local std::ostream* kernel_printer = nullptr;

}  // namespace lacuna::detail::fusion
