// Attention where each query has a few keys here and there, which several heads share.
//
// A block of threads takes one query. Its heads are the rows of the products, 16 for each warp, and its keys are
// gathered into tiles. No pair in a tile is hidden but padding, so nothing can leak. Backward adds each tile's
// gradients to those of its keys atomically, which is what bounds it.

#include <cute/arch/copy_sm80.hpp>

#include "lacuna/sparse/attention/cuda/selections.cuh"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"
#include "lacuna/sparse/products/cuda/lanes.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kMostHeads = 64;

/// A task is one query of up to kMostHeads of a fold's heads.
__host__ __device__ int64_t parts_of_a_fold(const AttentionProblem& p) { return ceil_div(p.route.folds, kMostHeads); }
__host__ __device__ int64_t task_count(const AttentionProblem& p) {
  return p.head_count / p.route.folds * parts_of_a_fold(p) * p.q.rows;
}

template <class T, int kWidth, bool kIsBackward>
class Lister {
  static constexpr int kKeys = kWidth <= 128 ? 32 : 16, kPacks = kWidth / 8, kOwnCount = kIsBackward ? 2 : 1;
  static constexpr int kTilePitch = kKeys / 8 + 1;  // In packs. An odd one spreads the rows over the banks.
  using Scores = Fragment<kKeys>;

 public:
  /// Two stages of k and v, then q and out_grad, then the tiles of the scores' gradients and of the weights.
  static int shared_bytes(int rows) {
    return sizeof(uint4) * ((4 * kKeys + kOwnCount * rows) * kPacks + (kIsBackward ? 2 * rows * kTilePitch : 0));
  }

  __device__ Lister(const AttentionProblem& problem, const BlockLists& lists, int64_t task)
      : p_(problem), lists_(lists) {
    query_ = static_cast<int>(take_digit(task, p_.q.rows));
    const int skipped = static_cast<int>(take_digit(task, parts_of_a_fold(p_))) * kMostHeads;
    head_ = p_.head(task * p_.route.folds + skipped);
    heads_ = min(p_.route.folds - skipped, kMostHeads);
    const int64_t matrix = p_.pattern_matrix(head_.flat);
    blocks_ = lists.blocks_of(matrix * lists.lists + query_ / lists.queries);
    count_ = lists.pieces_of(matrix, query_, 1);
  }

  __device__ void forward() {
    Fragment<kWidth> out{};
    float tops[2] = {-kInfinity<float>, -kInfinity<float>}, totals[2] = {};
    for_tiles([&](int stage, int keys) {
      Scores scores = products(0, stage);
      const float before[2] = {tops[0], tops[1]};
      scores.for_each([&](float& x, int half, int offset, int) {
        if (Scores::first_column() + offset >= keys) x = -kInfinity<float>;
        tops[half] = fmaxf(tops[half], x);
      });
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        tops[half] = across_lanes(tops[half], Larger(), 4);
        totals[half] *= kept[half] = fast_exp2((before[half] - finite_top(tops[half])) * to_log2());
      }
      scores.for_each([&](float& x, int half, int, int) {
        totals[half] += x = fast_exp2((x - finite_top(tops[half])) * to_log2());
      });
      out.for_each([&](float& x, int half, int, int) { x *= kept[half]; });
      add_product(out, Rounded<T, kKeys>(scores), streamed(stage, 1));
    });
    float factors[2];
    for (int half = 0; half < 2; ++half) {
      Statistics<float> saved;
      factors[half] =
          finish_row(p_.rule, head_of(half), true, tops[half], across_lanes(totals[half], Plus(), 4), saved);
      if (leads_row(half)) p_.statistics_of<float>(head_of(half))[query_] = saved;
    }
    store_rows<T>(across_heads(p_.out), head_, {own_row(0), heads_}, out, factors);
  }

  __device__ void backward() {
    QueryRecord records[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      records[half] = find_record<T, kWidth>(p_, head_of(half), query_);
      if (leads_row(half)) keep_delta(p_, head_of(half), query_, records[half].delta);
    }
    Fragment<kWidth> q_grad{};
    for_tiles([&](int stage, int keys) {
      Scores weights = products(0, stage), slopes = products(1, stage);
      weights.for_each([&](float& x, int half, int offset, int i) {
        const bool exists = Scores::first_column() + offset < keys && own_row(half) < heads_;
        x = exists ? records[half].weight(x, to_log2()) : 0;
        slopes[i] = exists ? x * (slopes[i] - records[half].delta) : 0;
      });
      const Rounded<T, kKeys> tiles[2] = {Rounded<T, kKeys>(slopes), Rounded<T, kKeys>(weights)};
#pragma unroll
      for (int word = 0; word < kKeys / 2; ++word) {
        const int which = word / (kKeys / 4), i = word % (kKeys / 4);
        reinterpret_cast<uint32_t*>(&tile(which, own_row(i % 2), i / 2))[threadIdx.x % 4] = tiles[which].words[i];
      }
      add_product(q_grad, tiles[0], streamed(stage, 0));
      __syncthreads();
      for (int job = own_warp(); job < 2 * (kKeys / 16) * (kWidth / 64); job += blockDim.x / kWarp)
        add_to_keys(job % 2, job / 2 % (kKeys / 16) * 16, job / 2 / (kKeys / 16) * 64);
    });
    store_rows<T>(across_heads(p_.q_grad), head_, {own_row(0), heads_}, q_grad,
                  {p_.rule.scale.narrow, p_.rule.scale.narrow});
  }

 private:
  /// Swizzled, so that the packs that eight lanes read lie in different banks.
  struct Matrix {
    __device__ uint4& operator()(int row, int pack) const { return packs[row * kPacks + (pack ^ row % 8)]; }

    uint4* packs;
  };

  __device__ static Matrix streamed(int stage, int which) {
    extern __shared__ __align__(128) uint4 shared[];
    return {shared + (2 * stage + which) * kKeys * kPacks};
  }
  __device__ static int rows() { return blockDim.x / 2; }
  __device__ static Matrix own(int which) { return {streamed(2, 0).packs + which * rows() * kPacks}; }
  __device__ static uint4& tile(int which, int row, int pack) {
    return own(kOwnCount).packs[(which * rows() + row) * kTilePitch + pack];
  }

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int own_row(int half) { return threadIdx.x / kWarp * 16 + lane() / 4 + 8 * half; }
  __device__ bool leads_row(int half) const { return threadIdx.x % 4 == 0 && own_row(half) < heads_; }
  __device__ float to_log2() const { return std::numbers::log2e_v<float> * p_.rule.unit.narrow; }

  __device__ Head head_of(int half) const {
    const int fold = min(own_row(half), heads_ - 1);
    return {head_.flat + fold, head_.batch, head_.query + fold, head_.key};
  }
  /// The array with the query's heads as its rows.
  __device__ Heads across_heads(Heads array) const {
    array.data = static_cast<T*>(array.data) + query_ * array.row_stride;
    array.row_stride = array.head_stride, array.rows = heads_;
    return array;
  }

  /// This lane's key in the tile that begins at that slot; -1 for none.
  __device__ int key_from(int64_t first) const {
    if (first + lane() >= count_) return -1;
    const int slot = static_cast<int>(first) + lane(), size = lists_.block_size;
    return size == 1 ? blocks_[slot] : blocks_[slot / size] * size + slot % size;
  }

  /// Rows whose number is negative arrive as zeros.
  template <class RowAt>
  __device__ void load(Matrix to, const Heads& from, int count, const RowAt& row_at) const {
    const int pack = threadIdx.x % kPacks;
    const bool has_pack = 8 * pack < from.width;
    const T* first = from.row<T>(head_) + (has_pack ? 8 * pack : 0);
#pragma unroll 4
    for (int at = threadIdx.x / kPacks; at < count; at += blockDim.x / kPacks) {
      const int row = row_at(at);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          *reinterpret_cast<const uint4*>(first + max(row, 0) * from.row_stride), to(at, pack), has_pack && row >= 0);
    }
  }

  /// Calls body(stage, the number of keys that are left), while the next tile loads.
  template <class Body>
  __device__ void for_tiles(const Body& body) {
    if (count_ == 0) return;
    const auto load_tile = [&](int stage, int key) {
      const auto key_at = [&](int row) { return __shfl_sync(kWholeWarp, key, row); };
      load(streamed(stage, 0), p_.k, kKeys, key_at), load(streamed(stage, 1), p_.v, kKeys, key_at);
    };
    key_ = key_from(0);
    int next = key_from(kKeys);
#pragma unroll
    for (int which = 0; which < kOwnCount; ++which)
      load(own(which), across_heads(which == 0 ? p_.q : p_.out_grad), rows(),
           [&](int row) { return row < heads_ ? row : -1; });
    load_tile(0, key_);
    for (int left = count_, stage = 0; left > 0; left -= kKeys, stage ^= 1) {
      cute::cp_async_fence();
      cute::cp_async_wait<0>();
      __syncthreads();
      if (left > kKeys) load_tile(stage ^ 1, next);
      const int after_next = key_from(int64_t{count_} - left + 2 * kKeys);
      body(stage, left);
      key_ = next, next = after_next;
    }
  }

  /// own[which] streamed[which]^T
  __device__ static Scores products(int which, int stage) {
    Scores out{};
#pragma unroll
    for (int depth = 0; depth < kPacks; depth += 2) {
      uint32_t a[4], b[4];
      load_square<false>(a, own(which)(threadIdx.x / kWarp * 16 + lane() % 16, depth + lane() / 16));
#pragma unroll
      for (int column = 0; column < kKeys; column += 16) {
        load_square<false>(b, streamed(stage, which)(column + lane() / 16 * 8 + lane() % 8, depth + lane() / 8 % 2));
        multiply_16<T>(out.values + column / 2, a, b);
      }
    }
    return out;
  }

  /// out += a times the 16 rows of b from `top` on, and its columns from `left` on.
  template <int kColumns>
  __device__ static void add_step(Fragment<kColumns>& out, const uint32_t* a, Matrix b, int top, int left) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t words[4];
      load_square<true>(words, b(top + lane() % 16, (left + column) / 8 + lane() / 16));
      multiply_16<T>(out.values + column / 2, a, words);
    }
  }

  __device__ static void add_product(Fragment<kWidth>& out, const Rounded<T, kKeys>& a, Matrix b) {
#pragma unroll
    for (int depth = 0; depth < kKeys; depth += 16) add_step(out, a.words + depth / 4, b, depth, 0);
  }

  /// For 16 keys and 64 columns of the gradient of k (0) or of v (1), from all the heads.
  __device__ void add_to_keys(int which, int first_key, int left) const {
    const Heads& gradient = which == 0 ? p_.k_grad : p_.v_grad;
    if (left >= gradient.width) return;
    Fragment<64> sums{};
    for (int depth = 0; depth < rows(); depth += 16) {
      uint32_t a[4];
      load_square<true>(a, tile(which, depth + lane() / 16 * 8 + lane() % 8, first_key / 8 + lane() / 8 % 2));
      add_step(sums, a, own(which), depth, left);
    }
    Head head = head_;
    head.query = static_cast<unsigned>(head.query) / static_cast<unsigned>(p_.route.folds);
    const float factor = which == 0 ? p_.rule.scale.narrow : 1;
    // Neighbouring lanes trade halves, so that each has four columns in a row.
    const bool is_odd = lane() % 2 == 1;
    const int first = left + lane() % 4 / 2 * 4 + (is_odd ? 8 : 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = __shfl_sync(kWholeWarp, key_, first_key + lane() / 4 + 8 * half);
      float* row = gradient.row<float>(head, key) + first;
#pragma unroll
      for (int column = 0; column < 64; column += 16) {
        Pack<float, 4> four;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float lower = sums[column / 2 + 2 * half + i] * factor,
                      upper = sums[column / 2 + 4 + 2 * half + i] * factor;
          const float traded = __shfl_xor_sync(kWholeWarp, is_odd ? lower : upper, 1);
          four[i] = is_odd ? traded : lower, four[2 + i] = is_odd ? upper : traded;
        }
        if (key >= 0 && first + column < gradient.width) add_pack(row + column, four);
      }
    }
  }

  const AttentionProblem& p_;
  const BlockLists& lists_;
  Head head_;
  const int32_t* blocks_;
  int query_, heads_, count_;
  int key_;  // This lane's in the tile in hand.
};

template <class T, int kWidth, bool kIsBackward>
__global__ void __launch_bounds__(2 * kMostHeads, kWidth <= 128 ? 3 : 2)
    listed_keys_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ BlockLists lists) {
  for (int64_t task = blockIdx.x; task < task_count(p); task += gridDim.x, __syncthreads()) {
    Lister<T, kWidth, kIsBackward> lister(p, lists, task);
    if constexpr (kIsBackward)
      lister.backward();
    else
      lister.forward();
  }
}

template <class T, int kWidth, bool kIsBackward>
void run(const AttentionProblem& p, const BlockLists& lists) {
  const auto rows = static_cast<int>(round_up(std::min(p.route.folds, kMostHeads), 16));
  launch(listed_keys_kernel<T, kWidth, kIsBackward>,
         Grid(task_count(p), 2 * rows, Lister<T, kWidth, kIsBackward>::shared_bytes(rows)), p, lists);
}

}  // namespace

void attend_to_listed_keys(const AttentionProblem& p, const BlockLists& lists, bool is_backward) {
  with_half_type(p.dtype, [&]<class T>() {
    const int64_t width = std::max(p.q.width, p.v.width);
    if (width <= 64) return (is_backward ? run<T, 64, true> : run<T, 64, false>)(p, lists);
    if (width <= 128) return (is_backward ? run<T, 128, true> : run<T, 128, false>)(p, lists);
    (is_backward ? run<T, 256, true> : run<T, 256, false>)(p, lists);
  });
}

}  // namespace lacuna::detail::cuda
