// Works out again each row of a result that a tile kernel left not finite, from the pairs that are not hidden.

#include "lacuna/sparse/attention/cuda/entry_pair.cuh"
#include "lacuna/sparse/attention/kernels/repair.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace repair {  // The linker needs the kernels' names.

using namespace cuda;

constexpr int kPack = 8;
static_assert(kWidestOnHopper <= kPack * kWarp);
using Values = Pack<float, kPack>;

/// A warp mends the results of one query or of one key. Each lane scores a pair of its own, and then holds a pack of
/// the sums.
template <class T>
class Line {
 public:
  __device__ Line(const AttentionProblem& problem, const RepairedPairs& pairs, int64_t own, bool is_key,
                  bool is_backward)
      : p_(problem), pairs_(pairs), own_(own), is_key_(is_key), is_backward_(is_backward) {}

  /// A key's gradients are sums over a fold of heads.
  __device__ void mend(int64_t first_head) {
    const int folds = is_key_ ? p_.route.folds : 1;
    Head stored = p_.head(first_head);
    stored.query /= folds;
    const Heads* results[2] = {!is_backward_ ? nullptr
                               : is_key_     ? &p_.k_grad
                                             : &p_.q_grad,
                               !is_backward_ ? &p_.out
                               : is_key_     ? &p_.v_grad
                                             : nullptr};
    const auto for_results = [&](const auto& body) {
      for (int which = 0; which < 2; ++which) {
        if (results[which] == nullptr || column() >= results[which]->width) continue;
        if (is_key_ && p_.route.gathered)
          body(results[which]->row<float>(stored, own_) + column(), sums_[which]);
        else
          body(results[which]->row<T>(stored, own_) + column(), sums_[which]);
      }
    };
    bool is_finite = true;
    for_results([&](const auto* row, const Values&) {
      for (const float x : load_pack<kPack>(row).values) is_finite = is_finite && isfinite(x);
    });
    if (__all_sync(kWholeWarp, is_finite)) return;

    for (int fold = 0; fold < folds; ++fold) {
      const Head head = p_.head(first_head + fold);
      for_pairs(p_.pattern_matrix(head.flat), [&](int64_t other, bool exists) {
        add_pairs(head, other, exists);
        // A model that has diverged would otherwise pay for every pair.
        bool is_lost = true;
        for_results([&](const auto*, const Values& sums) {
          for (const float x : sums.values) is_lost = is_lost && isnan(x);
        });
        return !__all_sync(kWholeWarp, is_lost);
      });
    }
    for_results([](auto* row, const Values& sums) { store_pack(row, sums); });
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int column() { return lane() * kPack; }

  /// Calls visit(the other end of this lane's pair, whether it exists) for as long as that returns true.
  template <class Visit>
  __device__ void for_pairs(int64_t matrix, const Visit& visit) const {
    const int64_t others = is_key_ ? p_.q.rows : p_.k.rows;
    if (const Selected& selected = pairs_.selected; selected.given != nullptr) {
      for (int64_t other = lane(); other - lane() < others; other += kWarp) {
        if (!visit(other, other < others && selected.has(matrix, is_key_ ? other : own_, is_key_ ? own_ : other)))
          return;
      }
      return;
    }
    for (int grid = 0; grid < pairs_.grid_count && for_listed(pairs_.grids[grid], matrix, visit);) ++grid;
  }

  template <class Visit>
  __device__ bool for_listed(const RepairedPairs::Grid& grid, int64_t matrix, const Visit& visit) const {
    const TileLists& lists = is_key_ ? grid.by_column : grid.by_row;
    const SlotOrder &own_order = is_key_ ? grid.orders.keys : grid.orders.queries,
                    &other_order = is_key_ ? grid.orders.queries : grid.orders.keys;
    const int tile = p_.route.tile;
    const int64_t slot = own_order.slots == nullptr ? own_ : own_order.slots[own_];
    const int64_t band = matrix * lists.bands + slot / tile / lists.groups;
    for (int64_t at = lists.offsets[band]; at < lists.ends[band]; ++at) {
      const int32_t* step = lists.steps + at * (lists.groups + 1);
      const int64_t number = step[1 + slot / tile % lists.groups];
      if (number == kAbsentTile) continue;
      const uint64_t word = number == kFullTile ? ~uint64_t{0} : lists.masks[number * tile + slot % tile];
      for (int bit = lane(); bit - lane() < tile; bit += kWarp) {
        int64_t other = int64_t{step[0]} * tile + bit;
        const bool is_listed = bit < tile && (word >> bit & 1) != 0;
        if (is_listed) other = other_order.token(other);
        if (!visit(other, is_listed && other < (is_key_ ? p_.q.rows : p_.k.rows))) return false;
      }
    }
    return true;
  }

  __device__ static float dot(const T* a, const T* b, int64_t width) {
    float total = 0;
    for (int at = 0; at < width; at += kPack) {
      const Values x = load_pack<kPack>(a + at), y = load_pack<kPack>(b + at);
      for (int i = 0; i < kPack; ++i) total = fmaf(x[i], y[i], total);
    }
    return total;
  }

  __device__ void add_pairs(const Head& head, int64_t other, bool exists) {
    const ScoreRule& rule = p_.rule;
    const int64_t query = is_key_ ? other : own_, key = is_key_ ? own_ : other;
    exists = exists && !(rule.mask.defined() && rule.hides(rule.mask.start(head), query, key));
    float factors[2] = {};  // The product's gradient, and the weight.
    if (exists) {
      const auto bias = [&](const PairTable& table) {
        return table.defined() ? load_float<float>(table.data, table.dtype, table.start(head) + table.place(query, key))
                               : 0;
      };
      const EntryPair<T> pair{head, rule.distance(query, key), bias(rule.bias) + bias(rule.key_bias)};
      const auto score = score_of(rule, dot(p_.q.row<T>(head, query), p_.k.row<T>(head, key), p_.q.width), pair);
      const int64_t number = head.flat * p_.q.rows + query;
      const Statistics<float> saved = p_.statistics_of<float>(head)[query];
      const LinkedPair at = linked_pair(head, query, key, true, false);
      const float finished = may_use(kUsesScore) ? own_score(p_, at, score.value) : score.value;
      const float probability = expf((finished - saved.top) * rule.unit.narrow) * saved.inverse;
      const bool is_kept = !p_.dropout.drops_any() || p_.dropout.keeps(p_.dropout.row_key(number), key);
      const float kept = is_kept ? static_cast<float>(p_.dropout.scale) : 0;
      factors[1] = probability * kept;
      if (is_backward_) {
        const T* out_grad = p_.out_grad.row<T>(head, query);
        const float delta = p_.delta_of(number, dot(out_grad, p_.out.row<T>(head, query), p_.v.width)),
                    slope = kept * dot(out_grad, p_.v.row<T>(head, key), p_.v.width);
        float gradient = score_gradient(probability, slope, delta);
        if (may_use(kUsesScore)) gradient = LinkedSums<kUsesScore>().add_score(p_, at, kNoDuty, gradient, score.value);
        factors[0] = product_gradient(rule, gradient, score.capped, pair) * rule.scale.narrow;
      }
    }
    for (unsigned rest = __ballot_sync(kWholeWarp, exists); rest != 0; rest &= rest - 1) {
      const int from = __ffs(rest) - 1;
      const int64_t index = __shfl_sync(kWholeWarp, other, from);
      const auto add = [&](int which, const Heads& rows) {
        const float factor = __shfl_sync(kWholeWarp, factors[which], from);
        if (column() >= rows.width) return;
        const Values row = load_pack<kPack>(rows.row<T>(head, index) + column());
        for (int i = 0; i < kPack; ++i) sums_[which][i] = fmaf(factor, row[i], sums_[which][i]);
      };
      if (is_backward_) add(0, is_key_ ? p_.q : p_.k);
      if (is_key_ || !is_backward_) add(1, is_key_ ? p_.out_grad : p_.v);
    }
  }

  const AttentionProblem& p_;
  const RepairedPairs& pairs_;
  const int64_t own_;
  const bool is_key_, is_backward_;
  Values sums_[2] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    repair_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ RepairedPairs pairs,
                  bool is_backward) {
  wait_for_earlier_kernels();
  // Each block adds one to a raised alarm, so that the last leaves it off for whoever gets this memory next.
  const bool is_raised = threadIdx.x == 0 && *p.alarm - kAlarm < gridDim.x;
  if (!__syncthreads_or(is_raised)) return;
  if (is_raised) atomicAdd(reinterpret_cast<unsigned long long*>(p.alarm), 1);
  const int64_t queries = p.head_count * p.q.rows, keys = is_backward ? p.head_count / p.route.folds * p.k.rows : 0;
  for (int64_t task = thread_index() / kWarp; task < queries + keys; task += thread_count() / kWarp) {
    const bool is_key = task >= queries;
    int64_t head = is_key ? task - queries : task;
    const int64_t own = take_digit(head, is_key ? p.k.rows : p.q.rows);
    Line<T>(p, pairs, own, is_key, is_backward).mend(is_key ? head * p.route.folds : head);
  }
}

void launch_repair(const AttentionProblem& p, const RepairedPairs& pairs, bool is_backward) {
  with_float_type(p.dtype, [&]<class T>() {
    if constexpr (sizeof(T) < 8) {
      const Grid grid(multiprocessor_count());
      p.rule.has_function ? launch_attention(repair_kernel<T>, grid, {}, p, pairs, is_backward)
                          : launch_early(repair_kernel<T>, grid, p, pairs, is_backward);
    }
  });
}

}  // namespace repair

const RepairKernels RepairKernels::cuda{repair::launch_repair};

}  // namespace lacuna::detail
