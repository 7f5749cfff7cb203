#include "lacuna/inspect/detail/gradient_causes.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/reduce.h"

namespace lacuna::detail {
namespace {

/// The ops that lead to x, nearest to the output first, for which the test holds on the norms of their gradients.
std::vector<const Node*> ops_before(const BackwardPass& pass, const Tensor& x,
                                    bool (*test)(double received, double passed)) {
  std::unordered_set<const GradSlot*> follows_x{impl(x).slot.get()};
  std::vector<const Node*> found;
  for (const auto& [node, passed] : pass.ops) {
    std::optional<double> norm;
    for (std::size_t i = 0; i < passed.size(); ++i) {
      if (follows_x.contains(node->inputs[i].get())) norm = norm.value_or(0) + norm_of(passed[i]);
    }
    if (!norm) continue;
    for (const GradSlot& output : node->outputs) follows_x.insert(&output);
    if (test(pass.received_by(*node), *norm)) found.push_back(node);
  }
  return {found.rbegin(), found.rend()};
}

bool stops(double received, double passed) { return received != 0 && passed == 0; }

/// An op, and what it passes on towards some tensor.
struct Passage {
  const Node* node;
  Tensor passed;
};

/// The one way from x to the output along which most of its gradient comes. The ops beside it do not count, or a deep
/// model's many harmless branches would outweigh one guilty op.
std::vector<Passage> main_way(const BackwardPass& pass, const Tensor& x) {
  std::unordered_map<const GradSlot*, std::vector<Passage>> readers;
  for (const auto& [node, passed] : pass.ops) {
    for (std::size_t i = 0; i < passed.size(); ++i) {
      if (passed[i].defined()) readers[node->inputs[i].get()].push_back({node, passed[i]});
    }
  }
  std::vector<Passage> way;
  for (const GradSlot* slot = impl(x).slot.get(); readers.contains(slot);) {
    way.push_back(std::ranges::max(readers[slot], {}, [](const Passage& each) { return norm_of(each.passed); }));
    slot = &*std::ranges::max_element(way.back().node->outputs, {},
                                      [&](const GradSlot& output) { return norm_of(pass.gradient(&output)); });
  }
  return way;
}

/// The calls of an op count together, since twenty mild factors do more than one strong one.
Blame where_it_changes(const BackwardPass& pass, const Tensor& x, bool grows) {
  struct Calls {
    double change = 0;  // The logarithm of the factor, or of its inverse if the question is where it shrinks.
    int count = 0;
    std::map<std::string, double> by_place;
  };
  std::map<std::string, Calls> by_op;
  for (const auto& [node, passed] : main_way(pass, x)) {
    const double change = (std::log(norm_of(passed)) - std::log(pass.received_by(*node))) * (grows ? 1 : -1);
    if (!std::isfinite(change)) continue;
    Calls& calls = by_op[node->name];
    calls.change += change;
    calls.by_place[place_of(*node)] += change;
    ++calls.count;
  }
  std::vector<Calls> ranked;
  ranked.reserve(by_op.size());
  for (const auto& [name, calls] : by_op) ranked.push_back(calls);
  std::ranges::stable_sort(ranked, std::greater(), &Calls::change);

  Blame blame;
  for (const Calls& calls : std::span(ranked).first(std::min<std::size_t>(ranked.size(), 2))) {
    if (calls.change < 0.6 * ranked[0].change) break;
    const std::string& place =
        std::ranges::max_element(calls.by_place, {}, [](const auto& each) { return each.second; })->first;
    blame.explanation += text(blame.place.empty() ? text("; it ", grows ? "grows" : "shrinks", " most") : ", and then",
                              " in ", place, calls.by_place.size() > 1 ? " and elsewhere" : "", ", by a factor of ",
                              spelled(std::exp(grows ? calls.change : -calls.change), 2),
                              calls.count > 1 ? text(" over ", calls.count, " calls") : "");
    if (blame.place.empty()) blame.place = place;
  }
  return blame;
}

/// Whether its result is still, in effect, the tensor that it was given, as for a cast or a transpose.
bool only_recasts(const Node& node) {
  return node.inputs.size() == 1 && node.outputs.size() == 1 &&
         node.inputs[0]->shape.numel() == node.outputs[0].shape.numel();
}

bool takes_a_part(const Node& node) { return node.name == "slice" || node.name == "split" || node.name == "unbind"; }

/// The share of their elements that are not zero.
double live_share(const std::vector<Tensor>& gradients) {
  double live = 0, all = 0;
  for (const Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    live += sum(ne(alias(gradient), 0)).item<double>();
    all += static_cast<double>(gradient.numel());
  }
  return all == 0 ? 0 : live / all;
}

std::vector<Tensor> gradients_of_outputs(const BackwardPass& pass, const Node& node) {
  std::vector<Tensor> gradients;
  gradients.reserve(node.outputs.size());
  for (const GradSlot& output : node.outputs) gradients.push_back(pass.gradient(&output));
  return gradients;
}

/// The op that leaves this share of x's slices along `dim` without a gradient, unless the batch does.
const Node* maker_of_idle_units(const BackwardPass& pass, const Tensor& x, int dim, double share) {
  const std::vector<Passage> way = main_way(pass, x);
  const auto reader = std::ranges::find_if(way, [](const Passage& each) { return !only_recasts(*each.node); });
  if (reader == way.end()) return nullptr;
  const std::vector<Tensor> received = gradients_of_outputs(pass, *reader->node);
  if (!std::ranges::all_of(received, &Tensor::defined)) return reader->node;

  // A layer's units are the last dimension of its result, or the channels of a convolution's or a BatchNorm's.
  const Tensor& units = received[0];
  const auto is_as_idle = [&](int along) {
    return along >= 0 && along < units.dim() && units.size(along) == x.size(dim) && idle_share(units, along) >= share;
  };
  if (!is_as_idle(units.dim() - 1) && (x.dim() == 2 || !is_as_idle(1))) return nullptr;
  const auto maker = std::find_if(reader + 1, way.end(), [&](const Passage& each) {
    return live_share({each.passed}) <= 1.001 * (1 - share) * live_share(gradients_of_outputs(pass, *each.node));
  });
  return maker == way.end() ? nullptr : maker->node;
}

}  // namespace

std::string why_zero(const BackwardPass& pass, const Tensor& x) {
  std::string causes;
  const auto add = [&](const std::string& cause) { causes += (causes.empty() || cause.empty() ? "" : "; ") + cause; };
  const std::vector<const Node*> dead = ops_before(pass, x, stops);
  for (std::size_t i = 0; i < std::min<std::size_t>(dead.size(), 3); ++i)
    add(place_of(*dead[i]) + " receives a gradient and passes on only zeros");
  add(cuts_before(pass.out, impl(x).slot->leaves));
  if (!causes.empty()) return causes;
  return pass.gradient(x).defined() ? "the gradients that arrive add up to zero"
                                    : "no recorded op leads from it to the output";
}

std::string why_not_finite(const BackwardPass& pass, const Tensor& x) {
  const std::vector<const Node*> ops = ops_before(
      pass, x, [](double received, double passed) { return std::isfinite(received) && !std::isfinite(passed); });
  return ops.empty() ? "the sum of the gradients that arrive overflows"
                     : "it stops being finite in " + place_of(*ops[0]);
}

Blame why_small(const BackwardPass& pass, const Tensor& x) { return where_it_changes(pass, x, false); }
Blame why_large(const BackwardPass& pass, const Tensor& x) { return where_it_changes(pass, x, true); }

Blame why_rows_are_idle(const BackwardPass& pass, const Tensor& x, double most_dead) {
  for (int dim = 0; dim < (x.dim() == 2 ? 2 : std::min(x.dim(), 1)); ++dim) {
    const double share = idle_share(pass.gradient(x), dim);
    const Node* maker = share == 0 ? nullptr : maker_of_idle_units(pass, x, dim, share);
    if (maker == nullptr) continue;
    const std::string place = place_of(*maker), cuts = cuts_before(pass.out, impl(x).slot->leaves, maker);
    const std::string count = text(std::llround(share * static_cast<double>(x.size(dim))), " of its ", x.size(dim),
                                   x.dim() == 1 ? " elements"
                                   : dim == 0   ? " rows"
                                                : " columns");
    if (takes_a_part(*maker)) {
      if (!cuts.empty()) return {place, text(count, ": after ", place, ", ", cuts)};
    } else if (share > most_dead) {
      return {place, text(count, ": ", place, " passes on only zeros for those units")};
    }
  }
  return {};
}

std::vector<std::vector<const GradSlot*>> leaves_where_it_stops(const BackwardPass& pass, const Tensor& x) {
  std::vector<std::vector<const GradSlot*>> lists;
  for (const Node* node : ops_before(pass, x, stops)) {
    std::vector<const GradSlot*>& leaves = lists.emplace_back();
    for (const auto& input : node->inputs) {
      const GradSlot* slot = input.get();
      while (slot != nullptr && slot->producer != nullptr && only_recasts(*slot->producer))
        slot = slot->producer->inputs[0].get();
      if (slot != nullptr && slot->producer == nullptr) leaves.push_back(slot);
    }
  }
  return lists;
}

double idle_share(const Tensor& gradient, int dim) {
  if (!gradient.defined()) return 1;
  if (gradient.numel() == 0) return 0;
  const int64_t count = gradient.dim() == 0 ? 1 : gradient.size(dim);
  const Tensor is_live = ne(alias(gradient), 0);
  const Tensor lines =
      reshaped(gradient.dim() == 0 ? is_live : transposed(is_live, 0, dim), {count, gradient.numel() / count});
  return sum(~any(lines, 1)).item<double>() / static_cast<double>(count);
}

}  // namespace lacuna::detail
