#include "lacuna/sparse/attention/route/table.h"

#include <array>
#include <ostream>

#include "lacuna/sparse/attention/route/control.h"
#include "lacuna/sparse/attention/route/situation.h"
#include "lacuna/sparse/attention/run/function_tables.h"
#include "lacuna/sparse/attention/run/table_gradients.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/instruction_set.h"

namespace lacuna::detail {
namespace {

using S = const Situation&;
using R = const Route&;

struct Row {
  const char* name;
  int Route::* member;
  /// Whether the member can have the value that the route gives it. It may look at the members of the rows above.
  bool (*can_run)(S, R);
  /// The value that pays most. It is asked only of a row that can be used.
  int (*best)(S, R) = [](S, R) { return 1; };
  /// Leaving out a shortcut is always possible, and only slower. Of the other rows, `can_run` is asked either way.
  bool is_shortcut = true;

  int off() const { return Route().*member; }
};

bool can_stage(S s, R r) {
  return s.on_gpu && r.tile == 64 && !r.gathered && r.tile_variant() >= Variant::general && s.width <= kWidestTile &&
         !s.rule.computes_terms && !s.rule.has_function && !s.drops &&
         (s.rule.bias.defined() ? s.has_full_bias && s.rule.bias.dtype == s.p.dtype : s.rule.key_bias.defined());
}

bool can_split(S s, R r) {
  return s.on_gpu && r.tile > 0 && !r.mixed && !r.has_slots() && !r.gathered && !r.shared_bias;
}

/// Fewer blocks spend less on starting and ending, but share the work less evenly.
int best_folds(S s, R r) {
  if (r.gathered) return static_cast<int>(s.most_folds(r));
  constexpr double kStepsLostByBlock = 4;
  int best = 1;
  if (s.call.is_forward_only) return best;
  const TileLists& lists = r.one_pass ? s.plan(r).by_column_pairs : s.plan(r).by_column;
  // Very wide heads take two blocks for each band, and each fills a multiprocessor.
  const int64_t at_once = s.multiprocessors() * (s.width > kWidestTile ? 1 : r.one_pass ? 2 : 6) / 2;
  const auto steps_with = [&](int folds) {
    const auto waves = static_cast<double>(ceil_div(s.p.head_count / folds * lists.bands, at_once));
    return folds * std::max(static_cast<double>(lists.longest_band), waves * lists.mean_band) +
           waves * kStepsLostByBlock;
  };
  for (int folds = 2; folds <= s.group; ++folds) {
    if (s.group % folds == 0 && steps_with(folds) <= steps_with(best)) best = folds;
  }
  return best;
}

constexpr std::array kTable{
    // Tiles of 16, 32 or 64, or 0 for the row kernel.
    Row{"tiles", &Route::tile, [](S s, R r) { return obstacle(family_of(r), s.call, s.inputs) == nullptr; },
        [](S s, R) {
          return s.family != AttentionKernel::mixed ? tile_size(s.family)
                 : s.parts().tiled.nnz() > 0        ? s.parts().tile
                                                    : 0;
        },
        false},
    // The tiles take the well-filled part of the pattern, and the row kernel the rest.
    Row{"mixed", &Route::mixed,
        [](S s, R r) {
          return s.selection == nullptr && r.tile > 0 && r.tile == s.parts().tile && s.parts().tiled.nnz() > 0 &&
                 s.parts().scattered.nnz() > 0;
        }},
    // The tokens fall into small windows, and a GPU's block gathers whole ones into its shared memory.
    Row{"windows", &Route::windows,
        [](S s, R r) { return r.tile == 16 && !r.mixed && has_room_for_windows(s.call, s.inputs); },
        [](S s, R) -> int { return pays_to_gather_windows(s.call, s.inputs); }},
    // The tiles are boxes of the grid that the pattern lies on.
    Row{"reordered", &Route::reordered,
        [](S s, R r) { return r.tile > 0 && !r.mixed && !r.windows && has_boxes(s.call, s.inputs); },
        [](S s, R) -> int { return pays_to_reorder(s.call, s.inputs, s.family); }},
    // Hopper's copy engine loads those boxes from where they lie, so nothing is copied first.
    Row{"in_place", &Route::in_place,
        [](S s, R r) { return s.on_gpu && r.reordered && r.tile == 64 && has_corners(s.call.pattern().impl()); }},
    // For a selection that does not fill tiles, the queries that take a block of keys are gathered into tiles of 64, or
    // the keys that a query takes into tiles of 16.
    Row{"gathered", &Route::gathered,
        [](S s, R r) {
          return r.gathered ==
                 (s.selection != nullptr && r.tile > 0 && (!s.on_gpu || !s.selection->fills_tiles(r.tile)));
        },
        nullptr, false},
    // A GPU's rows, when they are too wide for one warp.
    Row{"sliced_rows", &Route::sliced_rows,
        [](S s, R r) { return r.sliced_rows == (r.has_rows() && is_too_wide_for_a_warp(s.inputs)); }, nullptr, false},

    // A GPU's tiles have four variants that take only some options. This one takes no bias, term or dropout.
    Row{"plain_tiles", &Route::plain_tiles,
        [](S s, R r) {
          return s.on_gpu && r.tile > 0 && s.rule.is_plain && !s.drops && !(r.gathered && s.rule.mask.defined());
        }},
    // This one takes no bias, and one term at most.
    Row{"computed_terms", &Route::computed_terms,
        [](S s, R r) {
          const bool has_exact_distances = std::abs(s.rule.query_offset) + s.p.q.rows + s.p.k.rows < 1 << 23;
          return s.on_gpu && r.tile == 64 && !r.gathered && !r.plain_tiles && !s.rule.has_biases() &&
                 !s.rule.has_function && s.rule.terms != Terms::any &&
                 (has_exact_distances || s.rule.terms != Terms::alibi) &&
                 (!s.drops || computes_with_dropout(s.rule.terms, s.width));
        }},
    // A full pattern and narrow heads, many of which share one bias.
    Row{"shared_bias", &Route::shared_bias,
        [](S s, R r) {
          return can_stage(s, r) && s.selection == nullptr && !r.mixed && !s.rule.mask.defined() && s.has_full_bias &&
                 s.call.pattern().nnz() / s.p.k.rows == s.call.pattern().impl().row_count() &&
                 s.rule.bias.matrix.repeat() > 1 && s.width <= kWidestSharing && s.has_few_bands;
        }},
    // The biases are first copied to the order in which the kernel reads them. That pays if it reads each twice.
    Row{"staged_biases", &Route::staged_biases, [](S s, R r) { return can_stage(s, r) && !r.shared_bias; },
        [](S s, R r) -> int {
          const int64_t staged = s.rule.bias.matrix.count() * ceil_div(s.p.q.rows, 64) * ceil_div(s.p.k.rows, 64);
          return !s.rule.bias.defined() ||
                 static_cast<double>(s.p.head_count) * s.tiles_per_matrix(r) >= 2 * static_cast<double>(staged);
        }},

    // A GPU's rows, for no bias, term, dropout or mask.
    Row{"plain_rows", &Route::plain_rows,
        [](S s, R r) {
          return s.on_gpu && r.has_rows() && !r.sliced_rows && s.rule.is_plain && !s.drops && !s.rule.mask.defined() &&
                 s.selection == nullptr;
        }},
    // Narrow heads share one pass over a row's entries.
    Row{"narrow_rows", &Route::narrow_rows,
        [](S s, R r) {
          if (r.tile > 0 || r.sliced_rows || s.p.dtype == DType::f64 || s.selection != nullptr) return false;
          // The CPU's kernel does not carry rounding errors along, so a longer line would drift.
          constexpr int64_t kLongestLine = 1 << 17;
          const PatternImpl& rows = s.scattered(r);
          return s.on_gpu || (rows.matrices == 1 && !s.rule.computes_terms && !s.rule.has_function &&
                              !s.rule.bias.defined() && !s.rule.key_bias.defined() && !s.rule.mask.defined() &&
                              (rows.width <= kLongestLine || row_lengths(rows).longest <= kLongestLine) &&
                              s.has_columns_within(rows, kLongestLine));
        },
        [](S s, R) -> int {
          return s.on_gpu ? s.width * element_size(s.p.dtype) <= 64 : s.p.head_count >= 4 && s.width <= 8;
        }},
    // In forward, the CPU's rows widen 16-bit keys and values as they meet them.
    Row{"stored_keys", &Route::stored_keys,
        [](S s, R r) { return !s.on_gpu && r.tile == 0 && !r.narrow_rows && element_size(s.inputs.k.dtype()) == 2; },
        [](S s, R) -> int { return reads_few_keys(s.inputs, s.call); }},
    // The CPU's tiles read bf16 as it is stored, and multiply in it. Their results are still float32.
    Row{"bf16_tiles", &Route::bf16_tiles,
        [](S s, R r) {
          return !s.on_gpu && r.tile > 0 && !r.mixed && !r.gathered && s.inputs.q.dtype() == DType::bf16 &&
                 multiplies_bf16();
        }},

    // Backward finds all the gradients in one pass: on Hopper's tiles, or on the CPU's rows.
    Row{"one_pass", &Route::one_pass,
        [](S s, R r) {
          if (!s.on_gpu) return r.has_rows() && !r.narrow_rows && !s.call.is_forward_only;
          if (s.call.is_forward_only || r.tile != 64 || r.gathered || (r.in_place && s.grids() > 1) ||
              r.tile_variant() > Variant::general || s.width <= 32 || s.width > kWidestTile || !s.has_few_bands ||
              is_deterministic() || score_learns_by_row(s.call))
            return false;
          return s.selection != nullptr ? s.selection->is_ranges || s.selection->options.block_size % 128 == 0
                                        : s.plan(r).by_column_pairs.groups == 2;
        },
        [](S s, R r) -> int {
          // Short bands cannot hide their start and end, or the clearing and rounding of q's gradient.
          if (s.on_gpu)
            return s.tiles_per_matrix(r) >= (s.width <= 64 ? 16 : 20) * static_cast<double>(ceil_div(s.p.k.rows, 128));
          // A thread takes whole heads, which must keep the threads busy for three quarters of the time. It adds to a
          // key's gradient term by term, which would drift down a very long column.
          const PatternImpl& rows = s.scattered(r);
          const int threads =
              cpu::threads_for(s.p.head_count * std::max(s.p.q.rows, rows.nnz / rows.matrices), s.p.q.width);
          const int64_t heads = std::min(s.p.head_count, heads_with_room(s.p, s.device));
          return 4 * heads >= 3 * round_up(heads, threads) && s.has_columns_within(rows, 16384);
        }},
    // So many of the query heads that share a key head add up their gradients of k and v inside the kernel. A block
    // takes their queries as one long list, so nothing may tell them apart.
    Row{"folds", &Route::folds,
        [](S s, R r) {
          if (s.group == 1 || r.tile == 0 || r.mixed || r.has_slots() || s.rule.has_biases() ||
              s.group > INT32_MAX / round_up(s.p.q.rows, r.tile))
            return false;
          if (!s.on_gpu && !r.lists_keys()) return r.gathered && (r.folds == 1 || r.folds == s.group);
          return s.most_folds(r) % r.folds == 0 && !s.tells_heads_apart &&
                 (s.selection != nullptr ? r.gathered && !s.rule.mask.defined() : s.p.masked_matrix.stretch() == 1);
        },
        best_folds},
    // Forward lists each query's keys, which leaves no parts to merge. Backward would need too many atomics for that.
    Row{"listed_forward", &Route::listed_forward,
        [](S s, R r) { return s.on_gpu && r.gathered && r.tile == 64 && r.plain_tiles && r.folds > 1; },
        [](S s, R r) -> int { return 4 * r.folds >= std::min(s.selection->options.block_size, 64) && s.width <= 64; }},
    // For a few queries, the query heads that share a key head become the rows of one, in forward.
    Row{"packed_heads", &Route::packed_heads,
        [](S s, R r) {
          return can_split(s, r) && s.selection == nullptr && s.group > 1 && s.call.pattern().shape().size() == 2 &&
                 s.p.q.rows <= INT32_MAX / s.group && !s.tells_heads_apart && !s.rule.sinks.defined() &&
                 !s.rule.has_biases() && s.rule.mask.row_stride == 0 && s.p.masked_matrix.stretch() == 1;
        },
        [](S s, R r) -> int { return s.p.q.rows * s.group <= 2 * int64_t{r.tile}; }},
    // So many blocks share the keys of each band of queries: as many as fill the GPU, while each has four steps.
    Row{"splits", &Route::splits, can_split,
        [](S s, R r) {
          const int64_t copies = r.packed_heads ? s.group : 1, bands = ceil_div(s.p.q.rows * copies, r.tile);
          const int64_t room = s.multiprocessors() * (128 / r.tile) / (s.p.head_count / copies * bands);
          const double steps = s.tiles_per_matrix(r) / static_cast<double>(ceil_div(s.p.q.rows, r.tile));
          return static_cast<int>(std::max(1.0, std::min(static_cast<double>(room), steps / 4)));
        }},
};

/// Each row in turn gets its best value, but for one that is left out.
Route best_route(S s, const Row* left_out = nullptr) {
  Route route;
  for (const Row& row : kTable) {
    // Asking whether it could be mixed would split the pattern.
    if (row.member == &Route::mixed && s.family != AttentionKernel::mixed) continue;
    if (&row == left_out || (row.is_shortcut && !row.can_run(s, route))) continue;
    route.*row.member = row.best != nullptr ? row.best(s, route) : static_cast<int>(!row.can_run(s, route));
  }
  return route;
}

/// Sets a row's member, and returns whether that can run.
bool can_take(S s, Route& route, const Row& row, int value) {
  route.*row.member = value;
  return (row.is_shortcut && value == row.off()) || row.can_run(s, route);
}

/// Every route with at most two shortcuts, and those with the most.
std::vector<Route> possible_routes(S s) {
  std::vector<std::pair<Route, int>> found{{}};
  for (const Row& row : kTable) {
    std::vector values{row.off(), row.off() + 1};
    if (row.member == &Route::tile) values = {0, 16, 32, 64};
    for (auto [route, shortcuts] : std::exchange(found, {})) {
      if (row.member == &Route::folds) values = {1, 2};
      if (row.member == &Route::folds && s.most_folds(route) > 2)
        values.push_back(static_cast<int>(s.most_folds(route)));
      for (const int value : values) {
        if (can_take(s, route, row, value))
          found.emplace_back(route, shortcuts + (row.is_shortcut && value != row.off()));
      }
    }
  }
  const int most = std::ranges::max(found, {}, &std::pair<Route, int>::second).second;
  std::vector<Route> routes;
  for (const auto& [route, shortcuts] : found) {
    if (shortcuts <= 2 || shortcuts == most) routes.push_back(route);
  }
  return routes;
}

}  // namespace

Route choose_route(const AttentionCall& call, const AttentionInputs& inputs, const AttentionProblem& problem) {
  const Situation s{call, inputs, problem};
  RouteControl* control = RouteControl::current();
  if (control == nullptr) return best_route(s);
  if (const std::optional<Route> forced = control->forced) {
    control->taken = {};
    for (const Row& row : kTable)
      require(can_take(s, control->taken, row, *forced.*row.member), "the route ", *forced, " cannot run here");
    return *forced;
  }
  control->taken = best_route(s), control->possible = possible_routes(s), control->next_best.clear();
  for (const Row& row : kTable) {
    if (row.is_shortcut && control->taken.*row.member != row.off())
      control->next_best.emplace(row.name, best_route(s, &row));
  }
  return control->taken;
}

AttentionKernel family_of(const Route& route) {
  using enum AttentionKernel;
  return route.mixed        ? mixed
         : route.tile == 64 ? tiles64
         : route.tile == 32 ? tiles32
         : route.tile == 16 ? tiles16
                            : rows;
}

std::ostream& operator<<(std::ostream& stream, const Route& route) {
  stream << family_of({route.tile});
  for (const Row& row : std::span(kTable).subspan(1)) {
    if (route.*row.member != row.off()) stream << '+' << row.name << (row.off() == 0 ? "" : text(route.*row.member));
  }
  return stream;
}

}  // namespace lacuna::detail
