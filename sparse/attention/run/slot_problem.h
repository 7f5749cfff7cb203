#pragma once

#include <vector>

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/plan/geometry.h"

namespace lacuna::detail {

/// One pass of a problem whose rows are tokens, as one whose rows are slots. It copies the inputs, unless the route
/// works in place. Without orders, it is the same problem.
class SlotProblem {
 public:
  SlotProblem(const AttentionProblem& given, const SlotOrders& orders, Device device, bool is_backward);

  /// Moves the kernels' results to where the given problem wants them.
  void write_back() const;

  AttentionProblem problem;

 private:
  struct Result {
    Heads by_token, by_slot;
    const int32_t* slots;
    DType dtype;
  };

  /// Points the array at a copy, or at room for a result.
  void replace(Heads& array, const SlotOrder& order, DType dtype, bool is_result);

  Device device_;
  std::vector<Tensor> memory_;
  std::vector<Result> results_;
};

}  // namespace lacuna::detail
