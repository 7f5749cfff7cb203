// The indexer's loss is bound by its gathers. A warp takes a token, and reads the keys in its list where they lie.

#include <numbers>

#include "lacuna/sparse/attention/cuda/choice/row_products.cuh"
#include "lacuna/sparse/attention/kernels/indexer_loss.h"
#include "lacuna/sparse/attention/kernels/statistics.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// The heads are the rows of its products. Of each 64 slots of the list, a lane looks after two neighbours.
template <class T>
class Token {
  using Real = Compute<T>;
  using Products = RowProducts<T>;

 public:
  __device__ Token(const IndexerLossProblem& problem, int64_t token)
      : p_(problem),
        token_(token),
        batch_(token),
        query_(take_digit(batch_, problem.q.rows)),
        list_(problem.lists + token * problem.listed),
        targets_(static_cast<Real*>(problem.slopes) + token * problem.listed),
        scores_(static_cast<Real*>(problem.scores) + token * problem.listed) {}

  __device__ void run() const {
    for_own_slots([&](int64_t slot) { targets_[slot] = scores_[slot] = 0; }, true);
    const int64_t group = p_.q.heads / p_.k.heads;
    for (int64_t key_head = 0; key_head < p_.k.heads; ++key_head) {
      for (int64_t done = 0; done < group; done += Products::kRows)
        add_to_targets({0, batch_, key_head * group + done, key_head}, group - done);
    }
    for (int64_t done = 0; done < p_.index_q.heads; done += Products::kRows) add_to_scores(done);

    Real top = -kInfinity<Real>, total = 0, loss = 0;
    for_own_slots([&](int64_t slot) { top = fmax(top, scores_[slot]); });
    top = finite_top(across_lanes(top, Larger()));
    for_own_slots([&](int64_t slot) { total += exp(scores_[slot] - top); });
    const Real log_total = log(across_lanes(total, Plus()));
    for_own_slots([&](int64_t slot) {
      const Real target = targets_[slot], guess = scores_[slot] - top - log_total;
      if (target != 0) loss += target * (log(target) - guess);
      targets_[slot] = exp(guess) - target;
    });
    loss = across_lanes(loss, Plus());
    if (lane() == 0) static_cast<Real*>(p_.losses)[token_] = loss;
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ int key_in(int64_t slot) const { return slot < p_.listed ? static_cast<int>(list_[slot]) : -1; }

  template <class Body>
  __device__ void for_own_slots(const Body& body, bool with_padding = false) const {
    for (int64_t first = 2 * lane(); first < p_.listed; first += Products::kColumns) {
      for (int64_t slot = first; slot < min(first + 2, p_.listed); ++slot) {
        if (with_padding || list_[slot] >= 0) body(slot);
      }
    }
  }

  /// Calls body(products, first slot) for up to 16 of so many heads. Padding and absent heads give `absent`.
  template <class Body>
  __device__ void for_products(const Heads& q, const Heads& k, const Head& head, int64_t heads, Real absent,
                               const Body& body) const {
    const auto query_in = [&](int half) {
      return q.row<T>(head, query_) + min(int64_t{Products::row(half)}, heads - 1) * q.head_stride;
    };
    const T *queries[2] = {query_in(0), query_in(1)}, *keys = k.row<T>(head);
    for (int64_t first = 0; first < p_.listed; first += Products::kColumns) {
      const int own[2] = {key_in(first + lane()), key_in(first + kWarp + lane())},
                stride = static_cast<int>(k.row_stride);
      const unsigned exist[2] = {__ballot_sync(kWholeWarp, own[0] >= 0), __ballot_sync(kWholeWarp, own[1] >= 0)};
      if ((exist[0] | exist[1]) == 0) continue;
      Products products(queries, static_cast<int>(q.width), [&](int column) {
        return keys + int64_t{max(__shfl_sync(kWholeWarp, column < kWarp ? own[0] : own[1], column), 0)} * stride;
      });
      if ((exist[0] & exist[1]) != kWholeWarp || heads < Products::kRows) {
        products.for_each([&](Real& x, int half, int offset, int) {
          if ((exist[offset / kWarp] >> Products::first_column() >> offset % kWarp & 1) == 0 ||
              Products::row(half) >= heads)
            x = absent;
        });
      }
      body(products, first);
    }
  }

  /// Each exchange halves the columns that a lane holds, until only those of its own two slots are left.
  __device__ void add_columns(Real* to, int64_t first, const Products& products) const {
    Real sums[Products::kColumns / 4];
#pragma unroll
    for (int i = 0; i < Products::kColumns / 4; ++i)
      sums[i] = products.values[i / 2 * 4 + i % 2] + products.values[i / 2 * 4 + i % 2 + 2];
#pragma unroll
    for (int held = 8; held >= 2; held /= 2) {
      const bool is_upper = (lane() & 2 * held) != 0;
#pragma unroll
      for (int i = 0; i < held; ++i) {
        sums[i] = (is_upper ? sums[held + i] : sums[i]) +
                  __shfl_xor_sync(kWholeWarp, is_upper ? sums[i] : sums[held + i], 2 * held);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int64_t slot = first + 2 * lane() + i; slot < p_.listed) to[slot] += sums[i];
    }
  }

  __device__ void add_to_targets(const Head& head, int64_t heads) const {
    const auto scale = static_cast<Real>(kIsHalf<T> ? p_.scale * std::numbers::log2e : p_.scale);
    const auto exponential = [&](Real x) { return kIsHalf<T> ? fast_exp2(x * scale) : exp(x * scale); };
    Real tops[2] = {-kInfinity<Real>, -kInfinity<Real>}, totals[2] = {};
    for_products(p_.q, p_.k, head, heads, -kInfinity<Real>, [&](Products& products, int64_t /*first*/) {
      const Real before[2] = {tops[0], tops[1]};
      products.for_each([&](Real x, int half, int, int) { tops[half] = fmax(tops[half], x); });
      for (int half = 0; half < 2; ++half) {
        tops[half] = across_lanes(tops[half], Larger(), 4);
        totals[half] *= exponential(before[half] - finite_top(tops[half]));
      }
      products.for_each([&](Real x, int half, int, int) { totals[half] += exponential(x - finite_top(tops[half])); });
    });
    Real shares[2];
    for (int half = 0; half < 2; ++half) {
      const Real total = across_lanes(totals[half], Plus(), 4);
      shares[half] = total == 0 ? 0 : 1 / (total * static_cast<Real>(p_.q.heads));
    }
    for_products(p_.q, p_.k, head, heads, -kInfinity<Real>, [&](Products& products, int64_t first) {
      products.for_each(
          [&](Real& x, int half, int, int) { x = exponential(x - finite_top(tops[half])) * shares[half]; });
      add_columns(targets_, first, products);
    });
  }

  __device__ void add_to_scores(int64_t first_head) const {
    const int64_t heads = p_.index_q.heads - first_head;
    const Real* all = static_cast<const Real*>(p_.weights) + token_ * p_.index_q.heads + first_head;
    const Real weights[2] = {Products::row(0) < heads ? all[Products::row(0)] : 0,
                             Products::row(1) < heads ? all[Products::row(1)] : 0};
    for_products(p_.index_q, p_.index_k, {0, batch_, first_head, 0}, heads, 0, [&](Products& products, int64_t first) {
      products.for_each([&](Real& x, int half, int, int) { x = (x < 0 ? 0 : x) * weights[half]; });
      add_columns(scores_, first, products);
    });
  }

  const IndexerLossProblem& p_;
  int64_t token_, batch_, query_;
  const int64_t* list_;
  Real *targets_, *scores_;
};

template <class T>
__global__ void __launch_bounds__(Lanes::kBlock, 4)
    forward_kernel(const __grid_constant__ IndexerLossProblem p, Lanes warp) {
  warp.for_tasks(p.q.batch * p.q.rows, [&](int64_t token) { Token<T>(p, token).run(); });
}

/// The warp has a team for each of a few keys, whose lanes hold four channels each of four heads.
template <class T, int kTeam>
__global__ void __launch_bounds__(Lanes::kBlock)
    backward_kernel(const __grid_constant__ IndexerLossProblem p, Lanes warp) {
  using Real = Compute<T>;
  constexpr int kPack = 4, kHeads = 4, kKeysInFlight = 4;
  using Values = Pack<Real, kPack>;
  const Heads &q = p.index_q, &k = p.index_k;
  const int column = threadIdx.x % kTeam * kPack, teams = kWarp / kTeam, own = threadIdx.x % kWarp / kTeam;
  const bool has_column = column < q.width;
  warp.for_tasks(q.batch * q.rows, [&](int64_t token) {
    int64_t batch = token;
    const int64_t query = take_digit(batch, q.rows);
    const Real upstream = static_cast<const Real*>(p.upstream)[token];
    const T* keys = k.row<T>({0, batch, 0, 0}) + column;
    Real* key_grads = static_cast<Real*>(p.key_grads) + batch * k.rows * k.width + column;
    for (int64_t first_head = 0; first_head < q.heads; first_head += kHeads) {
      Values queries[kHeads] = {}, passed[kHeads] = {};
      Real weights[kHeads] = {};
#pragma unroll
      for (int j = 0; j < kHeads; ++j) {
        if (first_head + j >= q.heads || !has_column) continue;
        queries[j] = load_pack<kPack>(q.row<T>({0, batch, first_head + j, 0}, query) + column);
        weights[j] = static_cast<const Real*>(p.weights)[token * q.heads + first_head + j];
      }
      for (int64_t first = 0; first < p.listed; first += kKeysInFlight * teams) {
        int listed[kKeysInFlight];
        Real slopes[kKeysInFlight];
        Values rows[kKeysInFlight];
#pragma unroll
        for (int i = 0; i < kKeysInFlight; ++i) {
          const int64_t slot = first + i * teams + own, at = token * p.listed + min(slot, p.listed - 1);
          listed[i] = slot < p.listed && has_column ? static_cast<int>(p.lists[at]) : -1;
          slopes[i] = static_cast<const Real*>(p.slopes)[at] * upstream;
          rows[i] = listed[i] >= 0 ? load_pack<kPack>(keys + listed[i] * k.row_stride) : Values{};
        }
#pragma unroll
        for (int i = 0; i < kKeysInFlight; ++i) {
          Values gradient{};
#pragma unroll
          for (int j = 0; j < kHeads; ++j) {
            Real product = 0;
            for (int c = 0; c < kPack; ++c) product += queries[j][c] * rows[i][c];
            const Real slope = across_lanes(product, Plus(), kTeam) <= 0 ? 0 : slopes[i];
            for (int c = 0; c < kPack; ++c)
              passed[j][c] += slope * rows[i][c], gradient[c] += slope * weights[j] * queries[j][c];
          }
          if (listed[i] >= 0) add_pack(key_grads + listed[i] * k.width, gradient);
        }
      }
#pragma unroll
      for (int j = 0; j < kHeads; ++j) {
        for (int apart = kTeam; apart < kWarp; apart *= 2) {
          for (Real& x : passed[j].values) x += __shfl_xor_sync(kWholeWarp, x, apart);
        }
        if (own == 0 && has_column && first_head + j < q.heads)
          store_pack(static_cast<Real*>(p.passed_keys) + (token * q.heads + first_head + j) * q.width + column,
                     passed[j]);
      }
    }
  });
}

void find_losses(const IndexerLossProblem& p) {
  const Lanes warp(kWarp);
  with_float_type(p.dtype, [&]<class T>() { launch(forward_kernel<T>, warp.grid(p.q.batch * p.q.rows), p, warp); });
}

void differentiate_losses(const IndexerLossProblem& p) {
  const Lanes warp(kWarp);
  with_float_type(p.dtype, [&]<class T>() {
    const int64_t width = p.index_q.width;
    launch(width <= 32   ? backward_kernel<T, 8>
           : width <= 64 ? backward_kernel<T, 16>
                         : backward_kernel<T, kWarp>,
           warp.grid(p.index_q.batch * p.index_q.rows), p, warp);
  });
}

}  // namespace

const IndexerLossKernels IndexerLossKernels::cuda{find_losses, differentiate_losses};

}  // namespace lacuna::detail
