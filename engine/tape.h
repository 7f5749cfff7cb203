#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

struct TapeEntry {
  std::string name = {};
  std::vector<Shape> output_shapes = {};
  SourceLocation location = {};  ///< The line of the user's program that called the op.
  std::int64_t saved_bytes = 0;  ///< Of the tensors that the op keeps for its gradient; 0 once a walk has freed them.
};

/// A listing of the ops that were recorded on the way to a tensor, in the order in which they ran.
class Tape {
 public:
  explicit Tape(const Tensor& out);

  std::size_t size() const { return entries_.size(); }
  std::vector<TapeEntry>::const_iterator begin() const { return entries_.begin(); }
  std::vector<TapeEntry>::const_iterator end() const { return entries_.end(); }

 private:
  std::vector<TapeEntry> entries_;
};

/// Prints a table with one row for each op.
std::ostream& operator<<(std::ostream& stream, const Tape& tape);

}  // namespace lacuna
