#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/reduce_kernels.h"

// A user's score or product function as the kernels get it: the steps that find its value and its gradients for one
// pair. The CPU interprets them, and for a GPU they become source.

namespace lacuna::detail {

inline constexpr int kNoStep = -1;

enum Axis { kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis };

struct PairStep {
  enum class Kind {
    number,
    coordinate,  ///< Along the axis `which`.
    input,       ///< The score, or with `which` of 0 and 1 the query and the key.
    upstream,    ///< The gradient of the result.
    read,        ///< From the table `which`, at the position that is its input if it has one.
    check,       ///< Its input if that is from 0 to below `number`. Otherwise it is 0, and a fault if the pair exists.
    apply,       ///< The formula.
    convert,     ///< Its input, rounded to `dtype`.
    spread,      ///< One number, in each channel.
    reduce,      ///< Combines the channels.
  };

  bool operator==(const PairStep&) const = default;

  Kind kind;
  /// The type of its variable. Small whole numbers are held as f32, in which both devices are quicker.
  DType held;
  std::array<int, 3> inputs = {kNoStep, kNoStep, kNoStep};
  int which = 0;
  double number = 0;
  Formula formula = {};
  Combine how = {};
  DType dtype = {};
  bool has_channels = false;  ///< Whether it has a value for each element of the query.
  bool by_query = false, by_key = false;
  /// They are finite only for a whole number.
  double low = -kInfinity<double>, high = kInfinity<double>;
};

/// What a read depends on, beside the sample and the head.
enum class Side { head, query, key, pair };

/// A table is contiguous, and has the type in which it is held.
struct PairRead {
  bool is_learned() const { return gradient != kNoStep; }

  Side side = Side::head;
  DType held = {};
  bool has_channels = false;
  int64_t size = 0;
  /// `stride` is that of the query or the key. A read by pair has none of these, but a step for its position.
  int64_t first = 0, batch_stride = 0, head_stride = 0, stride = 0;
  int position = kNoStep, gradient = kNoStep;
};

struct PairProgram {
  static constexpr int kMostReads = 16, kMostNumbers = 48, kMostSteps = 1024;

  std::vector<PairStep> steps;  ///< Each comes after its inputs.
  std::vector<PairRead> reads;
  int value = kNoStep;
  std::array<int, 2> input_gradients = {kNoStep, kNoStep};  ///< Both are absent if nothing is being recorded.
  int64_t channels = 0;                                     ///< The width of a product's query; 0 for a score.
  int64_t query_offset = 0;
};

/// Which of the tables' gradients a pass adds to: those of the reads by query, those of the rest, or all.
enum Duty { kNoDuty, kQueriesDuty, kKeysDuty, kEveryDuty };

constexpr Duty duty_for(Side side) { return side == Side::query ? kQueriesDuty : kKeysDuty; }

/// A program with the memory of one pass.
struct BoundProgram {
  /// A learned one has either sums or bins.
  struct Table {
    const void* data;
    /// On a GPU, [copies, size]. On the CPU, [B * H, queries or keys, channels].
    void* sums = nullptr;
    int64_t copies = 1;
    int64_t* bins = nullptr;  ///< [kExactBins, size]
  };

  const PairProgram& program;
  std::vector<Table> tables = {};
  /// Where the CPU leaves an index that was out of range, and then its bound, which is never 0.
  mutable int64_t bad_index = 0, bad_size = 0;
};

}  // namespace lacuna::detail
