#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A team takes one row, which is a single stretch in CSR and one in each tile otherwise.
template <class T, class Real = Compute<T>>
__global__ void softmax_kernel(T* out, const T* x, const T* grad, Entries entries, Lanes team, int64_t tasks) {
  team.for_tasks(tasks, [&](int64_t task) {
    const int side = entries.side;
    const int64_t inner_row = take_digit(task, side), row = take_digit(task, entries.rows),
                  begin = entries.offsets[row];
    const int64_t first = task * entries.stored() + (begin * side + inner_row) * side,
                  length = (entries.offsets[row + 1] - begin) * side;
    const auto for_values = [&](const auto& body) {
#pragma unroll 4
      for (int64_t i = team.lane(); i < length; i += team.size) {
        int64_t tile = i;
        const int64_t column = side == 1 ? 0 : take_digit(tile, side), at = first + tile * side * side + column;
        body(convert_element<Real>(x[at]), at);
      }
    };
    // Kahan's sum, or the later terms of a long row would be lost in rounding.
    Real total = 0, excess = 0;
    const auto add = [&](Real term) {
      const Real before = total, corrected = term - excess;
      total += corrected;
      excess = total - before - corrected;
    };
    if (grad != nullptr) {
      for_values([&](Real y, int64_t at) { add(y * convert_element<Real>(grad[at])); });
      total = team.combine(total, Plus());
      return for_values(
          [&](Real y, int64_t at) { out[at] = convert_element<T>(y * (convert_element<Real>(grad[at]) - total)); });
    }
    Real shift = -kInfinity<Real>;
    for_values([&](Real value, int64_t) { shift = fmax(shift, value); });
    shift = team.combine(shift, Larger());
    if (shift == -kInfinity<Real>) shift = 0;
    for_values([&](Real value, int64_t) { add(exp(value - shift)); });
    total = team.combine(total, Plus());
    const Real inverse = total == 0 ? 0 : 1 / total;
    for_values([&](Real value, int64_t at) { out[at] = convert_element<T>(exp(value - shift) * inverse); });
  });
}

void normalise_rows(const RawArray& out, const RawArray& x, const RawArray& grad, const Entries& entries) {
  const int64_t tasks = x.numel() / entries.stored() * entries.rows * entries.side;
  const Lanes team(std::max<int64_t>(x.numel() / tasks, 8));
  with_float_type(x.dtype(), [&]<class T>() {
    launch(softmax_kernel<T>, team.grid(tasks), elements<T>(out), elements<T>(x), elements<T>(grad), entries, team,
           tasks);
  });
}

}  // namespace

const SparseSoftmaxKernels SparseSoftmaxKernels::cuda{normalise_rows};

}  // namespace lacuna::detail
