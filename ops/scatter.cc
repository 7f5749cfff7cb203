#include <functional>

#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

/// Checks the arguments, and calls op(table, pairing) on the corner of x that the index reaches.
Tensor on_corner(const char* name, const Tensor& x, int dim, const Tensor& index, const Tensor& source,
                 const std::function<Tensor(const Tensor&, Pairing)>& op) {
  const Pairing pairing = Pairing::of_elements(name, x, dim, index);
  pairing.require_source(x, source);
  for (int other = 0; other < x.dim(); ++other) {
    const int64_t left = x.size(other) - pairing.table[other];
    if (left == 0) continue;
    const std::vector<Tensor> parts = split_with_sizes(x, {index.size(other), left}, other);
    return cat({on_corner(name, parts[0], dim, index, source, op), parts[1]}, other);
  }
  return op(x, pairing);
}

/// The index without the copies that expand() made.
Tensor unexpanded(Tensor index, int dim) {
  for (int other = 0; other < index.dim(); ++other) {
    if (other != dim && index.size(other) > 1 && index.strides()[other] == 0) index = narrowed(index, other, 0, 1);
  }
  return index;
}

/// If the index only repeats a list, this returns that list, and the pairing goes by slices.
Tensor simplify(Pairing& pairing, const Tensor& index) {
  const Tensor line = unexpanded(index, pairing.dim);
  pairing.by_slice = index.numel() > 0 && line.numel() == index.size(pairing.dim);
  return pairing.by_slice ? reshaped(line, line.numel()) : index;
}

/// How many elements each place receives. It broadcasts to the table.
Tensor count_hits(const Pairing& pairing, const Tensor& index) {
  const Tensor line = unexpanded(index, pairing.dim);
  Shape places = line.shape();
  places[pairing.dim] = pairing.table[pairing.dim];
  return Pairing{pairing.op, pairing.dim, false, places, line.shape()}.add(
      {}, line, ones(line.shape(), {DType::i64, index.device()}));
}

/// An undefined source stands for zeros.
Tensor replace(const Pairing& pairing, const Tensor& x, const Tensor& index, const Tensor& source) {
  const int64_t length = pairing.picked[pairing.dim];
  require(x.device().is_cpu() || length <= UINT32_MAX, "a GPU scatters lines of up to ", UINT32_MAX, " elements, not ",
          length);
  const Tensor positions = checked_positions(index, x.size(pairing.dim)), out = cloned(x);
  const Tensor stays =
      source.requires_grad() && is_grad_enabled() ? empty(pairing.picked, {DType::boolean, x.device()}) : Tensor();
  if (index.numel() > 0)
    kernels<IndexKernels>(x.device()).replace(pairing.lookup(out, packed(source), positions), elements<bool>(stays));
  return record("scatter", out, {x, source}, {index, stays}, [pairing](const RuleContext& c) {
    return Gradients{c.needs(0) ? replace(pairing, c.grad, c.saved[0], {}) : Tensor(),
                     c.needs(1) ? where(c.saved[1], pairing.read(c.grad, c.saved[0]), 0) : Tensor()};
  });
}

/// `yields` is true where x's own element takes no part, or undefined if it always does.
Tensor extremes(const Pairing& pairing, const Tensor& x, const Tensor& index, const Tensor& source,
                const Tensor& yields, bool largest) {
  // An infinity becomes the dtype's limit, but as a boolean either one is true.
  const double lowest = x.dtype() == DType::boolean ? 0 : -kInfinity<double>;
  const auto worst = [&] {
    return cloned(full({}, largest ? lowest : kInfinity<double>, {DType::f64, x.device()}), x.options());
  };
  const Tensor positions = checked_positions(index, x.size(pairing.dim));
  Tensor out = cloned(yields.defined() ? where(yields, worst(), alias(x)) : x, {compute_dtype(x.dtype()), x.device()});
  if (source.numel() > 0)
    kernels<IndexKernels>(x.device())
        .scatter_extremes(pairing.lookup(out, packed(source, out.dtype()), positions), largest);
  out = packed(out, x.dtype());
  const auto rule = [pairing](const RuleContext& c) {
    const Tensor &own = c.saved[0], &sent = c.saved[1], &best = c.saved[2], &places = c.saved[3];
    // 1 for a winner and 0 for the rest.
    const auto wins = [](const Tensor& entrant, const Tensor& winner, const Tensor& is_out) {
      return fuse_over(entrant, [&] {
        const Tensor ties = eq(entrant, winner) | isnan(entrant);
        return to(is_out.defined() ? ties & ~is_out : ties, compute_dtype(entrant.dtype()));
      });
    };
    const Tensor own_wins = wins(own, best, c.saved[4]), sent_wins = wins(sent, pairing.read(alias(best), places), {});
    const Tensor share = to(widened(c.grad) / pairing.add(own_wins, places, sent_wins), own.dtype());
    const auto for_winners = [](const Tensor& won, const Tensor& prize) {
      return fuse_over(won, [&] { return where(won > 0, prize, 0); });
    };
    return Gradients{c.needs(0) ? for_winners(own_wins, share) : Tensor(),
                     c.needs(1) ? for_winners(sent_wins, pairing.read(share, places)) : Tensor()};
  };
  return record("scatter_reduce", out, {x, source}, {x, source, out, index, yields}, rule);
}

}  // namespace

Tensor scatter_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter_add", x);
  return on_corner("scatter_add", x, dim, index, source,
                   [&](const Tensor& table, const Pairing& pairing) { return pairing.add(table, index, source); });
}

Tensor scatter(const TensorArg& x, int dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("scatter", x);
  return on_corner("scatter", x, dim, index, source, [&](const Tensor& table, Pairing pairing) {
    const Tensor places = simplify(pairing, index);
    return replace(pairing, table, places, source);
  });
}

Tensor scatter_reduce(const TensorArg& x, int dim, const Tensor& index, const Tensor& source, Aggregation how,
                      ScatterReduceOptions options) {
  const OpScope scope("scatter_reduce", x);
  if (how == Aggregation::mean) require_float(x, "x");
  return on_corner("scatter_reduce", x, dim, index, source, [&](const Tensor& table, Pairing pairing) {
    const bool needs_hits = how == Aggregation::mean || !options.include_self;
    const Tensor hits = needs_hits ? count_hits(pairing, index) : Tensor(), places = simplify(pairing, index);
    const Tensor yields = options.include_self ? Tensor() : hits > 0;
    if (how == Aggregation::max || how == Aggregation::min)
      return extremes(pairing, table, places, source, yields, how == Aggregation::max);
    const Tensor own = options.include_self ? table : where(yields, 0, table);
    if (how == Aggregation::sum) return pairing.add(own, places, source);
    const Tensor total = pairing.add(widened(own), places, widened(source));
    const auto terms = [&] { return to(options.include_self ? hits + 1 : where(yields, hits, 1), total.dtype()); };
    return to(total / fuse_over(hits, terms), x.dtype());
  });
}

}  // namespace lacuna
