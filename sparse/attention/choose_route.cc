#include "lacuna/sparse/attention/choose_route.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ostream>

#include "lacuna/sparse/attention/choose_kernel.h"
#include "lacuna/sparse/attention/one_pass_proof.h"
#include "lacuna/sparse/attention/route_control.h"
#include "lacuna/sparse/attention/table_gradients.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/plan/row_plan.h"
#include "lacuna/sparse/plan/tile_plan.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

struct LongestColumn {
  int64_t length = 0;
};

bool has_columns_within(const PatternImpl& pattern, int64_t length) {
  const auto measure = [&] {
    const RowLists& columns = row_lists(pattern, Along::columns, false, Device::cpu());
    LongestColumn longest;
    for (int64_t line = 0; line < pattern.matrices * pattern.width; ++line)
      longest.length = std::max(longest.length, columns.length(line));
    return longest;
  };
  return pattern.height <= length || pattern.plan<LongestColumn>(Device::cpu(), 0, measure).length <= length;
}

/// For each part of a route there is a test of whether it can run, and one of whether it pays.
class Router {
 public:
  Router(const AttentionProblem& problem, const AttentionCall& call, Device device)
      : p_(problem),
        rule_(problem.rule),
        call_(call),
        selection_(call.selection()),
        device_(device),
        width_(std::max(p_.q.width, p_.v.width)) {}

  Route best(AttentionKernel kernel, bool is_forward_only) const {
    Route route = basic(kernel);
    route.is_forward_only = is_forward_only;
    if (route.tile > 0) {
      route.variant = route.key_variant = best_variant(route);
      // The shared kernels do not find the gradient of a bias by key.
      if (route.variant == Variant::shared && rule_.key_bias.is_learned) route.key_variant = Variant::staged;
      if (device_.is_cpu() && !pays_to_stage(route, copies_on_cpu())) route.key_variant = Variant::general;
    }
    if (uses_rows(route) && can_run_rows(Variant::plain)) route.row_variant = Variant::plain;
    route.is_narrow = can_be_narrow(route) && pays_to_be_narrow();
    route.keeps_entries = can_keep_entries(route) && pays_to_keep_entries(route);
    route.one_pass = !is_forward_only && can_take_one_pass(route) && pays_to_take_one_pass(route);
    if ((!is_forward_only || route.is_gathered) && can_fold(route)) route.folds = best_folds(route);
    route.packs_heads = can_pack_heads(route) && p_.q.rows * group() <= 2 * int64_t{route.tile};
    if (can_split(route)) route.splits = best_splits(route);
    return route;
  }

  bool can_run(const Route& route) const {
    const AttentionKernel family = route.is_mixed     ? AttentionKernel::mixed
                                   : route.tile == 64 ? AttentionKernel::tiles64
                                   : route.tile == 32 ? AttentionKernel::tiles32
                                   : route.tile == 16 ? AttentionKernel::tiles16
                                                      : AttentionKernel::rows;
    if (!can_run(family) || basic(family).tile != route.tile || basic(family).is_mixed != route.is_mixed ||
        basic(family).is_gathered != route.is_gathered)
      return false;
    const bool keys_follow =
        route.key_variant == route.variant ? route.variant != Variant::shared || !rule_.key_bias.is_learned
        : device_.is_cpu()                 ? route.key_variant == Variant::general
                                           : route.variant == Variant::shared && route.key_variant == Variant::staged;
    return keys_follow && (route.tile > 0 ? can_run_tiles(route, route.variant) : route.variant == Variant::general) &&
           (uses_rows(route) ? can_run_rows(route.row_variant) : route.row_variant == Variant::general) &&
           (!route.one_pass || can_take_one_pass(route)) && (!route.packs_heads || can_pack_heads(route)) &&
           (!route.is_narrow || can_be_narrow(route)) && (!route.keeps_entries || can_keep_entries(route)) &&
           (route.folds == 1 || (route.folds > 1 && can_fold(route) && most_folds() % route.folds == 0 &&
                                 (device_.is_cuda() || route.folds == group()))) &&
           (route.splits == 1 || (route.splits > 1 && can_split(route)));
  }

  /// Every variant of every family, and each further choice once with each of those.
  std::vector<Route> possible() const {
    using enum Variant;
    std::vector<Route> routes;
    const auto offer = [&](const Route& route) {
      if (can_run(route) && std::ranges::count(routes, route) == 0) routes.push_back(route);
    };
    for (const auto family : {AttentionKernel::rows, AttentionKernel::tiles16, AttentionKernel::tiles32,
                              AttentionKernel::tiles64, AttentionKernel::mixed}) {
      if (!can_run(family)) continue;
      for (const auto& [variant, key_variant] : std::array<std::array<Variant, 2>, 6>{{{plain, plain},
                                                                                       {computed, computed},
                                                                                       {general, general},
                                                                                       {staged, staged},
                                                                                       {shared, shared},
                                                                                       {shared, staged}}}) {
        Route route = basic(family);
        if (route.tile > 0) route.variant = variant, route.key_variant = key_variant;
        if (uses_rows(route) && variant == plain) route.row_variant = plain;
        offer(route);
        const auto offer_with = [&](auto Route::* member, auto value) {
          Route other = route;
          other.*member = value;
          offer(other);
        };
        offer_with(&Route::one_pass, true);
        offer_with(&Route::splits, 3);
        offer_with(&Route::packs_heads, true);
        offer_with(&Route::is_narrow, true);
        offer_with(&Route::keeps_entries, true);
        for (const int64_t folds : {int64_t{2}, most_folds()}) {
          route.folds = static_cast<int>(folds);
          offer_with(&Route::one_pass, false);
          offer_with(&Route::one_pass, true);
        }
      }
    }
    return routes;
  }

 private:
  bool can_run(AttentionKernel family) const {
    return obstacle(family, operands_of(p_, device_, selection_)) == nullptr;
  }

  /// The route of a family that needs nothing further. A mixed pattern may turn out to have only one part.
  Route basic(AttentionKernel family) const {
    Route route{.tile = tile_size(family)};
    if (family == AttentionKernel::mixed) {
      route.tile = parts().tiled.nnz() > 0 ? tile_size(parts().kernel) : 0;
      route.is_mixed = route.tile > 0 && parts().scattered.nnz() > 0;
    }
    route.is_gathered =
        selection_ != nullptr && route.tile > 0 && (device_.is_cpu() || !selection_->fills_tiles(route.tile));
    if (uses_rows(route) && can_run_rows(Variant::sliced)) route.row_variant = Variant::sliced;
    route.rounds_to_tf32 = route.tile > 0 && device_.is_cuda() && p_.dtype == DType::f32 && allow_tf32();
    return route;
  }

  const PatternParts& parts() const { return pattern_parts(call_.pattern(), operands_of(p_, device_)); }
  static bool uses_rows(const Route& route) { return route.tile == 0 || route.is_mixed; }
  int64_t group() const { return p_.q.heads / p_.k.heads; }
  bool is_plain() const { return device_.is_cuda() && rule_.is_plain && !p_.dropout.drops_any(); }
  bool has_full_bias() const { return rule_.bias.row_stride != 0 && rule_.bias.column_stride != 0; }

  const PatternImpl& tiled(const Route& route) const {
    return (route.is_mixed ? parts().tiled : call_.pattern()).impl();
  }
  const PatternImpl& scattered(const Route& route) const {
    return (route.is_mixed ? parts().scattered : call_.pattern()).impl();
  }
  const TilePlan& plan(const Route& route) const { return tile_plan(tiled(route), route.tile, device_); }

  /// Only the GPU knows a selection's, so that is a guess.
  double tiles_per_matrix(const Route& route) const {
    if (selection_ != nullptr) {
      const int64_t listed = std::min(p_.k.rows, selection_->given.size(-1) * selection_->options.block_size);
      const int64_t keys = selection_->is_ranges ? p_.k.rows - std::min(p_.q.rows, p_.k.rows) / 2 : listed;
      return static_cast<double>(ceil_div(p_.q.rows, route.tile) * ceil_div(keys, route.tile));
    }
    return static_cast<double>(tile_layout(tiled(route), route.tile).nnz()) /
           static_cast<double>(tiled(route).matrices);
  }

  // Variants.

  bool can_run_rows(Variant variant) const {
    constexpr int64_t kBytesOfWarp = 512;
    if (device_.is_cuda() && width_ * element_size(p_.dtype) > kBytesOfWarp) return variant == Variant::sliced;
    return variant == Variant::general ||
           (variant == Variant::plain && is_plain() && !rule_.mask.defined() && selection_ == nullptr);
  }

  bool can_run_tiles(const Route& route, Variant variant) const {
    if (variant == Variant::plain) return is_plain() && !(route.is_gathered && rule_.mask.defined());
    if (route.is_gathered) return variant == Variant::general;
    if (variant == Variant::computed) {
      const bool has_exact_distances = std::abs(rule_.query_offset) + p_.q.rows + p_.k.rows < 1 << 23;
      return device_.is_cuda() && route.tile == 64 && (has_exact_distances || rule_.terms != Terms::alibi) &&
             !rule_.has_biases() && rule_.terms != Terms::any &&
             (!p_.dropout.drops_any() || computes_with_dropout(rule_.terms, width_));
    }
    if (variant != Variant::staged && variant != Variant::shared) return variant == Variant::general;
    if (device_.is_cpu()) return variant == Variant::staged && has_full_bias();
    const bool can_stage =
        route.tile == 64 && width_ <= kWidestTile && !rule_.computes_terms && !p_.dropout.drops_any() &&
        (rule_.bias.defined() ? has_full_bias() && rule_.bias.dtype == p_.dtype : rule_.key_bias.defined());
    if (variant == Variant::staged || !can_stage) return can_stage;
    return selection_ == nullptr && !route.is_mixed &&
           call_.pattern().nnz() / p_.k.rows == call_.pattern().impl().row_count() && !rule_.mask.defined() &&
           has_full_bias() && rule_.bias.matrix.repeat() > 1 && width_ <= kWidestSharing &&
           p_.head_count * ceil_div(std::max(p_.q.rows, p_.k.rows), 64) <= INT32_MAX;
  }

  /// Whether the kernel reads each staged value often enough.
  bool pays_to_stage(const Route& route, int64_t copies) const {
    constexpr double kLeastGpuReads = 2, kLeastCpuReads = 8;
    if (!rule_.bias.defined()) return true;
    const double reads = static_cast<double>(p_.head_count) * tiles_per_matrix(route);
    const int64_t staged =
        copies * rule_.bias.matrix.count() * ceil_div(p_.q.rows, route.tile) * ceil_div(p_.k.rows, route.tile);
    return reads >= (device_.is_cpu() ? kLeastCpuReads : kLeastGpuReads) * static_cast<double>(staged);
  }

  int64_t heads_on_cpu() const { return std::min(p_.head_count, heads_with_room(p_, device_)); }
  int64_t copies_on_cpu() const {
    return rule_.bias.is_learned && rule_.bias.matrix.repeats() ? std::min<int64_t>(heads_on_cpu(), num_threads()) : 1;
  }

  Variant best_variant(const Route& route) const {
    for (const Variant variant : {Variant::plain, Variant::computed, Variant::shared}) {
      if (can_run_tiles(route, variant)) return variant;
    }
    return can_run_tiles(route, Variant::staged) && pays_to_stage(route, 1) ? Variant::staged : Variant::general;
  }

  // Narrow heads.

  bool can_be_narrow(const Route& route) const {
    if (route.tile > 0 || p_.dtype == DType::f64 || selection_ != nullptr) return false;
    if (device_.is_cuda()) return route.row_variant != Variant::sliced;
    // The CPU's kernel does not carry rounding errors along, so a longer line would drift.
    constexpr int64_t kLongestLine = 1 << 17;
    const PatternImpl& rows = call_.pattern().impl();
    return rows.matrices == 1 && !rule_.computes_terms && !rule_.bias.defined() && !rule_.key_bias.defined() &&
           !rule_.mask.defined() && (rows.width <= kLongestLine || row_lengths(rows).longest <= kLongestLine) &&
           has_columns_within(rows, kLongestLine);
  }

  bool pays_to_be_narrow() const {
    if (device_.is_cuda()) return width_ * element_size(p_.dtype) <= 64;
    return p_.head_count >= 4 && width_ <= 8;
  }

  // A gradient for each entry.

  bool can_keep_entries(const Route& route) const {
    if (device_.is_cpu() || selection_ != nullptr || !uses_rows(route) || route.is_narrow ||
        route.row_variant == Variant::sliced || rule_.mask.defined())
      return false;
    const PatternImpl& rows = scattered(route);
    return !rows.is_structured() && rows.matrices == 1 && rows.nnz <= INT32_MAX;
  }

  /// Memory must still follow the length, so they take no more than twice q would in the compute dtype.
  bool pays_to_keep_entries(const Route& route) const { return scattered(route).nnz <= 2 * p_.q.rows * p_.q.width; }

  // Grouped heads.

  /// The heads that share their keys, and on a GPU also their lists of a selection.
  int64_t most_folds() const {
    const bool has_lists = device_.is_cuda() && selection_ != nullptr && !selection_->matrices().empty();
    return has_lists ? std::gcd(group(), p_.q.heads / selection_->matrices()[-1]) : group();
  }

  bool can_fold(const Route& route) const {
    if (group() == 1 || route.tile == 0 || route.is_mixed || rule_.has_biases()) return false;
    if (device_.is_cpu()) return group() <= INT32_MAX;
    if (selection_ != nullptr)
      return route.is_gathered && !rule_.mask.defined() && !rule_.alibi_slopes.defined() &&
             !rule_.relative_bias.defined();
    // A block takes the heads' queries as one long list, so nothing may tell the heads apart.
    return p_.masked_matrix.stretch() == 1 && !rule_.alibi_slopes.defined() && !rule_.relative_bias.defined() &&
           group() <= INT32_MAX / round_up(p_.q.rows, route.tile);
  }

  /// Fewer blocks spend less on starting and ending, but share the work less evenly.
  int best_folds(const Route& route) const {
    if (device_.is_cpu() || route.is_gathered) return static_cast<int>(most_folds());
    constexpr double kStepsLostByBlock = 4;
    const TileLists& lists = route.one_pass ? plan(route).by_column_pairs : plan(route).by_column;
    // Very wide heads take two blocks for each band, and each fills a multiprocessor.
    const int64_t at_once = gpu::multiprocessors(device_.index()) *
                            (width_ > kWidestTile ? 1
                             : route.one_pass     ? 2
                                                  : 6) /
                            2;
    const auto steps_with = [&](int folds) {
      const auto waves = static_cast<double>(ceil_div(p_.head_count / folds * lists.bands, at_once));
      return folds * std::max(static_cast<double>(lists.longest_band), waves * lists.mean_band) +
             waves * kStepsLostByBlock;
    };
    int best = 1;
    for (int folds = 2; folds <= group(); ++folds) {
      if (group() % folds == 0 && steps_with(folds) <= steps_with(best)) best = folds;
    }
    return best;
  }

  // One backward pass or two.

  bool can_take_one_pass(const Route& route) const {
    if (device_.is_cpu()) return uses_rows(route) && !route.is_narrow;
    if (route.tile != 64 || route.variant > Variant::general || width_ <= 32 || width_ > kWidestTile ||
        is_deterministic())
      return false;
    if (selection_ != nullptr) {
      return !route.is_gathered && (selection_->is_ranges || selection_->options.block_size % 128 == 0) &&
             p_.head_count * ceil_div(std::max(p_.q.rows, p_.k.rows), 64) <= INT32_MAX;
    }
    const TilePlan& lists = plan(route);
    return lists.by_column_pairs.groups == 2 &&
           p_.head_count * std::max(lists.by_column_pairs.bands, lists.by_row.bands) <= INT32_MAX;
  }

  bool pays_to_take_one_pass(const Route& route) const {
    if (device_.is_cuda()) {
      // Short bands cannot hide their start and end, or the clearing and rounding of q's gradient.
      const double least_mean_steps = width_ <= 64 ? 8 : 10;
      return tiles_per_matrix(route) >= least_mean_steps * 2 * static_cast<double>(ceil_div(p_.k.rows, 128)) &&
             (TileAttentionKernels::cuda.is_compiler_tried || is_one_pass_proven(device_));
    }
    // A thread takes whole heads, which must keep the threads busy for three quarters of the time.
    const PatternImpl& rows = scattered(route);
    const int threads = cpu::threads_for(p_.head_count * std::max(p_.q.rows, rows.nnz / rows.matrices), p_.q.width);
    // It adds to a key's gradient term by term, which would drift down a very long column.
    constexpr int64_t kLongestColumn = 16384;
    return 4 * heads_on_cpu() >= 3 * round_up(heads_on_cpu(), threads) && has_columns_within(rows, kLongestColumn);
  }

  // Decoding.

  bool can_split(const Route& route) const {
    return device_.is_cuda() && route.tile > 0 && !route.is_mixed && !route.is_gathered &&
           route.variant != Variant::shared;
  }

  bool can_pack_heads(const Route& route) const {
    const bool heads_share_a_row = rule_.mask.row_stride == 0 && p_.masked_matrix.stretch() == 1;
    return selection_ == nullptr && can_split(route) && group() > 1 && call_.pattern().shape().size() == 2 &&
           p_.q.rows <= INT32_MAX / group() &&
           std::ranges::none_of(ScoreRule::kByHead, [&](auto table) { return (rule_.*table).defined(); }) &&
           !rule_.has_biases() && heads_share_a_row;
  }

  /// As many as give each multiprocessor the blocks that it can hold, while each has a few steps.
  int best_splits(const Route& route) const {
    constexpr double kLeastSteps = 4;
    const int64_t copies = route.packs_heads ? group() : 1, bands = ceil_div(p_.q.rows * copies, route.tile);
    const int64_t room =
        int64_t{gpu::multiprocessors(device_.index())} * (128 / route.tile) / (p_.head_count / copies * bands);
    const double steps = tiles_per_matrix(route) / static_cast<double>(ceil_div(p_.q.rows, route.tile));
    return static_cast<int>(std::max(1.0, std::min(static_cast<double>(room), steps / kLeastSteps)));
  }

  const AttentionProblem& p_;
  const ScoreRule& rule_;
  const AttentionCall& call_;
  const SelectionImpl* selection_;
  Device device_;
  int64_t width_;
};

struct RepeatedRows {
  Pattern pattern;
};

}  // namespace

Route choose_route(const AttentionProblem& problem, const AttentionCall& call, Device device) {
  const Router router(problem, call, device);
  RouteControl* control = RouteControl::current();
  if (control == nullptr) return router.best(call.kernel, call.is_forward_only);
  if (const std::optional<Route> forced = control->forced) {
    require(router.can_run(*forced), "the route ", *forced, " cannot run here");
    return control->taken = *forced;
  }
  control->possible = router.possible();
  return control->taken = router.best(call.kernel, call.is_forward_only);
}

Route route_for_backward(Route route, Device device) {
  if (device.is_cuda() && is_deterministic()) route.one_pass = false;
  route.packs_heads = false;
  return route;
}

const Pattern& repeated_rows(const Pattern& pattern, int64_t copies) {
  const PatternImpl& self = pattern.impl();
  const auto build = [&] {
    const RunRows& own = self.runs();
    return RepeatedRows{pattern_by_rows({copies * self.height, self.width},
                                        [&](RunRows& runs, int64_t row) { runs.add(own[row % self.height]); })};
  };
  return self.plan<RepeatedRows>(Device::cpu(), static_cast<int>(copies), build).pattern;
}

std::ostream& operator<<(std::ostream& stream, const Route& route) {
  constexpr std::array kNames{"plain", "computed", "general", "staged", "shared", "sliced"};
  const auto name = [&](Variant variant) { return kNames.at(static_cast<int>(variant)); };
  if (route.tile > 0) stream << "tiles" << route.tile << '_' << name(route.variant) << (route.is_mixed ? "+" : "");
  if (route.tile == 0 || route.is_mixed) stream << "rows_" << name(route.row_variant);
  if (route.key_variant != route.variant) stream << "+keys_" << name(route.key_variant);
  if (route.is_gathered) stream << "+gathered";
  if (route.is_narrow) stream << "+narrow";
  if (route.keeps_entries) stream << "+kept";
  if (route.folds > 1) stream << "+folds" << route.folds;
  if (route.rounds_to_tf32) stream << "+tf32";
  if (route.splits > 1) stream << "+splits" << route.splits;
  return stream << (route.one_pass ? "+one_pass" : "") << (route.packs_heads ? "+packed" : "");
}

}  // namespace lacuna::detail
