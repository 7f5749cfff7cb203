#include "lacuna/ops/scatter.h"

#include <functional>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/extreme_kernels.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

/// An index whose sizes are those of its table, except along `dim`.
struct Places {
  Places(const Tensor& given, int along) : dim(along), index(given), line(given) {
    for (int other = 0; other < index.dim(); ++other) {
      if (other != dim && index.size(other) > 1 && index.strides()[other] == 0) line = narrowed(line, other, 0, 1);
    }
    if (index.numel() > 0 && line.numel() == index.size(dim)) list = reshaped(line, line.numel());
  }

  Tensor read(const Tensor& table) const {
    return list.defined() ? index_select(table, dim, list) : gather(table, dim, index);
  }

  Tensor add(const Tensor& table, const Tensor& source) const {
    return list.defined() ? index_add(table, dim, list, source) : scatter_add(table, dim, index, source);
  }

  /// How many elements each place receives. It broadcasts to the table.
  Tensor hits(int64_t size) const {
    Shape shape = line.shape();
    shape[dim] = size;
    const TensorOptions options(DType::i64, index.device());
    return scatter_add(zeros(shape, options), dim, line, ones(line.shape(), options));
  }

  /// Not recorded.
  Tensor best(const Tensor& table, const Tensor& source, bool largest) const {
    const Tensor out = cloned(table, {compute_dtype(source.dtype()), source.device()});
    const Tensor positions = checked_positions(list.defined() ? list : index, table.size(dim));
    if (source.numel() > 0) {
      const Tensor values = packed(source, out.dtype());
      kernels<ExtremeKernels>(out.device())
          .scatter({"scatter", out.data_ptr(), values.data_ptr(), elements<int64_t>(positions), list.defined(),
                    product(out.shape(), 0, dim), out.size(dim), source.size(dim),
                    product(out.shape(), dim + 1, out.dim()), out.dtype()},
                   largest);
    }
    return packed(out, source.dtype());
  }

  int dim;
  Tensor index;
  Tensor line;  ///< The index without the copies that expand() made.
  Tensor list;  ///< That in one dimension, if it is all that there is.
};

/// Checks the arguments, and applies `op` to the corner of x that the index reaches.
Tensor on_corner(const Tensor& x, int dim, const Tensor& index, const Tensor& source,
                 const std::function<Tensor(const Tensor&, const Places&)>& op) {
  require_index(index, "index");
  require_same_device(x, "x", index, "index");
  require_alike(x, "x", source, "source");
  dim = wrap_dim(dim, x.shape());
  require(source.shape() == index.shape() && index.dim() == x.dim(), "index has shape ", index.shape(), " and source ",
          source.shape(), ", but they must be the same, with the rank of x ", x.shape());
  for (int other = 0; other < x.dim(); ++other) {
    const int64_t left = x.size(other) - index.size(other);
    if (other == dim || left == 0) continue;
    require(left > 0, "index has shape ", index.shape(), ", which is larger than x along dim ", other);
    const std::vector<Tensor> parts = split_with_sizes(x, {index.size(other), left}, other);
    return cat({on_corner(parts[0], dim, index, source, op), parts[1]}, other);
  }
  return op(x, Places(index, dim));
}

/// `yields` is true where x's own element takes no part.
Tensor extremes(const Tensor& x, const Places& to_places, const Tensor& source, const Tensor& yields, bool largest) {
  // An infinity becomes the dtype's limit, but as a boolean either one is true.
  const double lowest = x.dtype() == DType::boolean ? 0 : -kInfinity<double>;
  const Tensor worst = cloned(full({}, largest ? lowest : kInfinity<double>, {DType::f64, x.device()}), x.options());
  const Tensor out = to_places.best(where(yields, worst, alias(x)), source, largest);
  const auto rule = [dim = to_places.dim](const RuleContext& c) {
    const Tensor &own = c.saved[0], &sent = c.saved[1], &best = c.saved[2];
    const Places places(c.saved[3], dim);
    const Tensor own_wins = (eq(own, best) | isnan(own)) & ~c.saved[4],
                 sent_wins = eq(sent, places.read(alias(best))) | isnan(sent);
    const DType wide = compute_dtype(own.dtype());
    const Tensor share = to(widened(c.grad) / places.add(to(own_wins, wide), to(sent_wins, wide)), own.dtype());
    return Gradients{c.needs(0) ? where(own_wins, share, 0) : Tensor(),
                     c.needs(1) ? where(sent_wins, places.read(share), 0) : Tensor()};
  };
  return record("scatter_reduce", out, {x, source}, {x, source, out, to_places.index, yields}, rule);
}

}  // namespace

Tensor scatter(const TensorArg& x, int dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter", x);
  return on_corner(x, dim, index, source, [&](const Tensor& table, const Places& places) {
    // Positions in the table and the source, laid end to end: the latest wins.
    const auto numbered = [&](const Tensor& like, int64_t first) {
      Shape line(std::vector<int64_t>(like.dim(), 1));
      line[dim] = like.size(dim);
      return broadcast(reshaped(arange(first, first + line[dim], 1, {DType::i64, x.device()}), line), like.shape());
    };
    return gather(cat({table, source}, dim), dim,
                  places.best(numbered(table, 0), numbered(source, table.size(dim)), true));
  });
}

Tensor scatter_reduce(const TensorArg& x, int dim, const Tensor& index, const Tensor& source, Aggregation how,
                      ScatterReduceOptions options) {
  const OpScope scope("scatter_reduce", x);
  if (how == Aggregation::mean) require_float(x, "x");
  return on_corner(x, dim, index, source, [&](const Tensor& table, const Places& places) {
    const bool needs_hits = how == Aggregation::mean || !options.include_self;
    const Tensor hits = needs_hits ? places.hits(table.size(dim)) : Tensor();
    const Tensor yields = options.include_self ? zeros({}, {DType::boolean, x.device()}) : hits > 0;
    if (how == Aggregation::max || how == Aggregation::min)
      return extremes(table, places, source, yields, how == Aggregation::max);
    const Tensor own = where(yields, 0, table);
    if (how == Aggregation::sum) return places.add(own, source);
    const Tensor total = places.add(widened(own), widened(source));
    return to(total / to(where(yields, hits, hits + 1), total.dtype()), x.dtype());
  });
}

}  // namespace lacuna
