#pragma once

#include "lacuna/sparse/attention/function/program.h"

namespace lacuna::detail {

/// Appends steps to a program, each only once. It follows the range of each whole number, to choose its type and to
/// spare the checks that cannot fail. The functions return the number of a step.
class ProgramBuilder {
 public:
  const PairStep& operator[](int step) const { return program.steps[step]; }

  int emit(PairStep step);
  int number(double x, DType dtype);
  int coordinate(Axis axis, int64_t first, int64_t count);
  int read(int which, DType dtype);
  int check(int index, int64_t size);
  /// As the op would compute it for operands of dtype `in`. The result is not yet rounded.
  int apply(Formula formula, DType in, std::vector<int> inputs);
  int converted(int input, DType from, DType to);
  int reduce(Combine how, int input, DType dtype);
  /// The step as a value of that type, with channels or without.
  int fitted(int input, DType held, bool has_channels);

  PairProgram program;

 private:
  int held_in(int input, DType held);
  int floor_divide(int a, int b);
};

}  // namespace lacuna::detail
