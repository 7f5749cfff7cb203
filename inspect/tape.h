#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {
namespace detail {
class Walk;
struct TapeListing;
}  // namespace detail

/// A tensor on a tape: a learnable leaf, an op's result, or a constant that KeepValues has kept.
struct TapeTensor {
  /// Yours, or else such as "leaf0", "const0", "#3" for the result of op 3, and "q#3" if attention takes that as q.
  std::string name = {};
  Shape shape = {};
  DType dtype = DType::f32;
  bool requires_grad = false;
  std::optional<std::size_t> producer = {};  ///< The number of its entry.
  /// A constant. Undefined unless it was named, saved for a gradient, or recorded under KeepValues.
  Tensor value = {};
};

struct TapeEntry {
  std::string name = {};
  std::vector<Shape> output_shapes = {};
  SourceLocation location = {};  ///< The line of the user's program that called the op.
  std::int64_t saved_bytes = 0;  ///< Of the tensors that the op keeps for its gradient; 0 once a walk has freed them.
  std::string kernel = {};       ///< Where there was a choice.
  std::vector<std::size_t> inputs = {}, outputs = {};  ///< Numbers in Tape::tensors().
};

/// One gradient rule's work. An undefined gradient stands for zeros.
struct TapeStep {
  std::size_t entry = 0;
  std::vector<Tensor> received = {};  ///< For each of the entry's outputs.
  std::vector<Tensor> passed = {};    ///< To each of its inputs.
};

/// The ops that were recorded on the way to a tensor, in the order in which they ran. It keeps them alive.
class Tape {
 public:
  /// `names` may be a module's parameters(). Those that are not on the tape are passed over.
  explicit Tape(const Tensor& out, const TensorMap& names = {});
  /// A copy steps by itself, from the start.
  Tape(const Tape& other);
  Tape& operator=(const Tape& other);
  ~Tape();

  std::size_t size() const;
  std::vector<TapeEntry>::const_iterator begin() const;
  std::vector<TapeEntry>::const_iterator end() const;
  const TapeEntry& operator[](std::size_t entry) const;
  const std::vector<TapeTensor>& tensors() const;

  /// Runs the next rule of a backward pass, from the last op to the first; empty once all have run.
  /// Stepping frees nothing and changes no grad().
  std::optional<TapeStep> step();
  /// Starts the pass again. The seed is the gradient of `out`, which is ones unless it is given.
  void rewind(const Tensor& seed = {});
  /// The gradient that the steps so far have brought to a tensor, or to the one with that number; undefined if none.
  Tensor grad(const Tensor& x) const;
  Tensor grad(std::size_t tensor) const;

  const detail::TapeListing& impl() const { return *listing_; }

 private:
  std::shared_ptr<const detail::TapeListing> listing_;
  std::unique_ptr<detail::Walk> walk_;
  std::size_t steps_ = 0;
};

/// Prints a table with one row for each op.
std::ostream& operator<<(std::ostream& stream, const Tape& tape);

}  // namespace lacuna
