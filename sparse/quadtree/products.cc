// quadtree_scores and quadtree_aggregate.

#include <array>

#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/sparse/quadtree.h"
#include "lacuna/sparse/quadtree/kernels.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// Weights, queries and table, in the order of ListedProduct::Result.
using Operands = std::array<Tensor, 3>;
using Shapes = std::array<Shape, 3>;

/// Finds the operand numbered `result` from the other two. Its gradient finds each of those in the same way.
Tensor multiply(int result, Operands operands, const Tensor& index, const Shapes& shapes) {
  constexpr std::array kNames{"quadtree_scores", "quadtree_aggregate", "quadtree_scatter"};
  const int first = (result + 1) % 3, second = (result + 2) % 3;
  const Tensor a = operands[first], b = operands[second];
  const TensorOptions wide(compute_dtype(a.dtype()), a.device());
  const Shape &weights = shapes[0], &table = shapes[2];
  require(table[1] > 0 || index.numel() == 0, "the index lists keys, but there are none");
  const Tensor positions = checked_positions(index, table[1]);
  const bool has_work = weights.numel() > 0 && table.numel() > 0;
  operands[result] = has_work && result != 2 ? empty(shapes[result], wide) : zeros(shapes[result], wide);
  for (Tensor& operand : operands) operand = packed(operand, wide);
  if (has_work) {
    kernels<QuadTreeKernels>(wide.device)
        .multiply({static_cast<ListedProduct::Result>(result), kNames[result], wide.dtype, operands[0].data_ptr(),
                   operands[1].data_ptr(), operands[2].data_ptr(), elements<int64_t>(positions), index.dim() == 4,
                   weights[0], weights[1] * weights[2], weights[2], weights[3], weights[4], table[3], table[1]});
  }
  return record(kNames[result], packed(operands[result], a.dtype()), {a, b},
                {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b), index}, [=](const RuleContext& c) {
                  Operands given;
                  given[result] = c.grad;
                  given[first] = c.saved[0];
                  given[second] = c.saved[1];
                  return Gradients{c.needs(0) ? multiply(first, given, c.saved[2], shapes) : Tensor(),
                                   c.needs(1) ? multiply(second, given, c.saved[2], shapes) : Tensor()};
                });
}

/// `x` is the weights or the queries.
Shapes checked_shapes(int given, const Tensor& x, const char* name, const Tensor& table, const char* table_name,
                      const Tensor& index) {
  require_float(x, name);
  require_alike(x, name, table, table_name);
  require_index(index, "index");
  require_same_device(x, name, index, "index");
  Shapes shapes;
  bool fits = x.dim() == 5 && table.dim() == 4 && index.dim() >= 4;
  if (fits) {
    const Shape groups = leading(x.shape(), 2), listed(index.size(-2), table.size(2));
    shapes = {concatenated(groups, listed), concatenated(groups, {table.size(2), table.size(3)}), table.shape()};
    fits = x.shape() == shapes[given] && table.size(0) == x.size(0) &&
           (index.shape() == shapes[0] || index.shape() == concatenated(leading(groups, 1), listed));
  }
  require(fits, name, ", ", table_name, " and index must be ", given == 0 ? "[B, N, F, C, H]" : "[B, N, F, H, D]",
          ", [B, M, H, D] and [B, N, C, H] or [B, N, F, C, H], but they are ", x.shape(), ", ", table.shape(), " and ",
          index.shape());
  return shapes;
}

}  // namespace

Tensor quadtree_scores(const TensorArg& q, const Tensor& k, const Tensor& index) {
  const OpScope scope("quadtree_scores", q);
  return multiply(0, {Tensor(), q, k}, index, checked_shapes(1, q, "q", k, "k", index));
}

Tensor quadtree_aggregate(const TensorArg& weights, const Tensor& v, const Tensor& index) {
  const OpScope scope("quadtree_aggregate", weights);
  return multiply(1, {weights, Tensor(), v}, index, checked_shapes(0, weights, "weights", v, "v", index));
}

}  // namespace lacuna
