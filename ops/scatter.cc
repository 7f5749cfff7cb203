#include "lacuna/ops/scatter.h"

#include <functional>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/extreme_kernels.h"
#include "lacuna/ops/detail/fusing.h"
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

  Tensor positions(const Tensor& table) const {
    return checked_positions(list.defined() ? list : index, table.size(dim));
  }

  /// For contiguous tensors.
  Lookup lookup(const Tensor& table, const Tensor& source, const Tensor& checked) const {
    return {"scatter",
            table.data_ptr(),
            elements<void>(source),
            elements<int64_t>(checked),
            list.defined(),
            product(table.shape(), 0, dim),
            table.size(dim),
            index.size(dim),
            product(table.shape(), dim + 1, table.dim()),
            table.dtype()};
  }

  /// Not recorded.
  Tensor best(const Tensor& table, const Tensor& source, bool largest) const {
    const Tensor out = cloned(table, {compute_dtype(source.dtype()), source.device()}), checked = positions(table);
    if (source.numel() > 0)
      kernels<ExtremeKernels>(out.device()).scatter(lookup(out, packed(source, out.dtype()), checked), largest);
    return packed(out, source.dtype());
  }

  /// An undefined source stands for zeros.
  Tensor replace(const Tensor& table, const Tensor& source) const {
    require(table.device().is_cpu() || index.size(dim) <= UINT32_MAX, "a GPU scatters lines of up to ", UINT32_MAX,
            " elements, not ", index.size(dim));
    const Tensor checked = positions(table), out = cloned(table);
    const Tensor stays =
        source.requires_grad() && is_grad_enabled() ? empty(index.shape(), {DType::boolean, table.device()}) : Tensor();
    if (index.numel() > 0)
      kernels<IndexKernels>(out.device()).replace(lookup(out, packed(source), checked), elements<bool>(stays));
    return record("scatter", out, {table, source}, {index, stays}, [along = dim](const RuleContext& c) {
      const Places places(c.saved[0], along);
      return Gradients{c.needs(0) ? places.replace(c.grad, {}) : Tensor(),
                       c.needs(1) ? where(c.saved[1], places.read(c.grad), 0) : Tensor()};
    });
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

/// `yields` is true where x's own element takes no part, or undefined if it always does.
Tensor extremes(const Tensor& x, const Places& to_places, const Tensor& source, const Tensor& yields, bool largest) {
  // An infinity becomes the dtype's limit, but as a boolean either one is true.
  const double lowest = x.dtype() == DType::boolean ? 0 : -kInfinity<double>;
  const auto worst = [&] {
    return cloned(full({}, largest ? lowest : kInfinity<double>, {DType::f64, x.device()}), x.options());
  };
  const Tensor out = to_places.best(yields.defined() ? where(yields, worst(), alias(x)) : x, source, largest);
  const auto rule = [dim = to_places.dim](const RuleContext& c) {
    const Tensor &own = c.saved[0], &sent = c.saved[1], &best = c.saved[2], &own_yields = c.saved[4];
    const Places places(c.saved[3], dim);
    // 1 for a winner and 0 for the rest.
    const auto wins = [](const Tensor& entrant, const Tensor& winner, const Tensor& is_out) {
      return fuse_over(entrant, [&] {
        const Tensor ties = eq(entrant, winner) | isnan(entrant);
        return to(is_out.defined() ? ties & ~is_out : ties, compute_dtype(entrant.dtype()));
      });
    };
    const Tensor own_wins = wins(own, best, own_yields), sent_wins = wins(sent, places.read(alias(best)), {});
    const Tensor share = to(widened(c.grad) / places.add(own_wins, sent_wins), own.dtype());
    const auto for_winners = [](const Tensor& won, const Tensor& prize) {
      return fuse_over(won, [&] { return where(won > 0, prize, 0); });
    };
    return Gradients{c.needs(0) ? for_winners(own_wins, share) : Tensor(),
                     c.needs(1) ? for_winners(sent_wins, places.read(share)) : Tensor()};
  };
  return record("scatter_reduce", out, {x, source}, {x, source, out, to_places.index, yields}, rule);
}

}  // namespace

Tensor scatter(const TensorArg& x, int dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter", x);
  return on_corner(x, dim, index, source,
                   [&](const Tensor& table, const Places& places) { return places.replace(table, source); });
}

Tensor scatter_reduce(const TensorArg& x, int dim, const Tensor& index, const Tensor& source, Aggregation how,
                      ScatterReduceOptions options) {
  const OpScope scope("scatter_reduce", x);
  if (how == Aggregation::mean) require_float(x, "x");
  return on_corner(x, dim, index, source, [&](const Tensor& table, const Places& places) {
    const bool needs_hits = how == Aggregation::mean || !options.include_self;
    const Tensor hits = needs_hits ? places.hits(table.size(dim)) : Tensor();
    const Tensor yields = options.include_self ? Tensor() : hits > 0;
    if (how == Aggregation::max || how == Aggregation::min)
      return extremes(table, places, source, yields, how == Aggregation::max);
    const Tensor own = options.include_self ? table : where(yields, 0, table);
    if (how == Aggregation::sum) return places.add(own, source);
    const Tensor total = places.add(widened(own), widened(source));
    const auto terms = [&] { return to(options.include_self ? hits + 1 : where(yields, hits, 1), total.dtype()); };
    return to(total / fuse_over(hits, terms), x.dtype());
  });
}

}  // namespace lacuna
