#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// An input of an elementwise kernel: a tensor, which must outlive it, or a number.
struct Operand {
  Operand(const Tensor& x) : tensor(&x) {}
  Operand(double x) : number(x) {}

  const Tensor* tensor = nullptr;
  double number = 0;
};

/// How an elementwise kernel walks its output and its broadcast inputs. Dimensions are listed innermost first, in
/// the output's memory order, and merged where every array allows it: contiguous arrays end up with one.
struct MapLayout {
  static constexpr int kMostInputs = 3;

  /// Clearing all of a layout would take a seventh of the time of an op on scalars, so only the first two dimensions
  /// and those below the rank are set.
  struct Array {
    void* data;  ///< Null for a number.
    double number;
    DType dtype;
    std::array<int64_t, kMaxRank> strides;
  };

  MapLayout(const Tensor& output, std::initializer_list<Operand> operands);

  int rank = 0;  ///< At least 1.
  int input_count = 0;
  int64_t numel = 0;
  std::array<int64_t, kMaxRank> sizes;
  std::array<Array, 1 + kMostInputs> arrays;  ///< The output, then the inputs.
};

}  // namespace lacuna::detail
