#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/reduce_kernels.h"

// What the two back ends are given: a loop over rows and columns, and the list of instructions that is its body.

namespace lacuna::detail::fusion {

/// offset + strides[0] i + strides[1] j + ..., at the point (i, j, ...) of a loop.
struct Affine {
  bool operator==(const Affine&) const = default;

  int64_t offset = 0;
  Shape strides = {};
};

/// The type of the variable that holds a value of this dtype. Booleans mostly come from floats and choose among them.
constexpr DType held_as(DType dtype) { return dtype == DType::boolean ? DType::f32 : compute_dtype(dtype); }

/// A longer row would not fit a GPU's registers or a CPU's cache, so it is reduced by a kernel of its own.
inline constexpr int64_t kLongestRow = 16384;

inline constexpr int kNone = -1;

struct Instruction {
  enum class Kind {
    number,
    inside,   ///< Whether 0 <= at < size, and the mask holds.
    load,     ///< data[at] where the mask holds, else 0.
    look_up,  ///< Likewise data[at + input * step], for an input below `size`.
    apply,    ///< The formula.
    convert,  ///< The input, rounded to the dtype.
    spread,   ///< A row's one value, in each of its columns.
    reduce,   ///< Combines the columns of each row.
    store,    ///< Converts the input into data[at].
    /// Combines the rows of each part into data [outer, parts, columns]. If it is per_row, it combines the columns of
    /// each chunk too, into data [outer, parts, chunks].
    accumulate,
  };

  bool operator==(const Instruction&) const = default;

  Kind kind;
  DType dtype;
  bool per_row = false;  ///< It has one value for each row, not one for each column.
  std::array<int, 3> inputs = {kNone, kNone, kNone};
  int mask = kNone;  ///< An `inside`.
  Formula formula = {};
  Combine how = {};
  uint64_t bits = 0;  ///< Of a number, in its dtype.
  void* data = nullptr;
  Affine at = {};  ///< Without strides if the instruction has no position.
  int64_t size = 0, step = 0;
  const char* op = nullptr;
};

struct Kernel {
  bool has(Instruction::Kind kind) const { return std::ranges::count(body, kind, &Instruction::kind) > 0; }

  std::vector<Instruction> body;
  /// The last size counts the columns. The others count outer x inner rows, and `accumulate` runs over the inner ones.
  Shape sizes = {};
  int64_t outer = 1, inner = 1, columns = 1;
};

/// How a back end shares out a kernel: the inner rows in parts, and the columns in chunks. It follows from the sizes
/// alone, so sums are always taken in the same order.
struct Split {
  int64_t parts, chunks;
};

struct FusedKernels {
  Split (*split)(const Kernel& kernel);
  void (*run)(const Kernel& kernel);

  static const FusedKernels cpu, cuda;
};

// A fused kernel as CUDA source. A team of threads takes a chunk of one row at a time, and each of its threads holds a
// few neighbouring columns in registers. Sizes, strides and numbers are parameters, so few calls need a new source.

struct Teams {
  explicit Teams(const Kernel& kernel);

  int lanes;  ///< Columns for each thread.
  int size;   ///< Threads: a power of two up to a warp, or whole warps.
  int block;  ///< Threads too. A team of several warps has its block to itself.
  Split split;
  int64_t count;
};

struct Source {
  std::string text;                 ///< It defines the kernel `fused`.
  std::vector<uint64_t> arguments;  ///< Each begins at the start of its word.
};

/// `report` is where the kernel leaves a bad index, its bound and the op's name.
Source write_source(const Kernel& kernel, void* report = nullptr);

/// The text of "prelude.cuh", which every source includes.
const char* prelude();
/// As the prelude spells them. A formula's function has "_of" after that.
const char* name_of(Formula formula);
const char* name_of(Combine how);

/// Code as a line of text, with its macros expanded.
#define LACUNA_TEXT(...) LACUNA_QUOTE(__VA_ARGS__) "\n"
#define LACUNA_QUOTE(...) #__VA_ARGS__

}  // namespace lacuna::detail::fusion
