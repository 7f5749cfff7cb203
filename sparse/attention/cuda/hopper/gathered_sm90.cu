// Attention on Hopper where each query has blocks of its own.
//
// A block of threads keeps up to 64 keys of one selected block, and streams past them the queries that take it,
// gathered into full tiles. Each query thus gets a part of its result from each such piece of keys, and a second kernel
// merges those in a fixed order. Backward does the same for q's gradient, while those of the keys stay in registers.

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "lacuna/sparse/attention/cuda/entry_pair.cuh"
#include "lacuna/sparse/attention/cuda/hopper/wgmma.cuh"
#include "lacuna/sparse/attention/cuda/selections.cuh"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail::cuda {
namespace gathered {  // The linker needs the kernels' names.

constexpr int kTile = 64, kBlockThreads = 4 * kWarp;
constexpr float kLog2E = 1.44269504F;

/// One launch takes a stretch of the queries of some units. A unit is route.folds heads, which share keys and lists.
struct Gathering {
  __host__ __device__ int64_t rows() const { return units * queries * folds; }

  BlockLists lists;
  Takers takers;
  int64_t first_unit, units, first_query, queries;
  int folds, pieces_per_block, pieces_per_row;
  /// [units, queries, folds, pieces_per_row]. Each part's columns are in the order in which the registers hold them.
  uint4* parts;
  float2* sums;          ///< Of each part in forward: its top, and the total of its exponentials.
  QueryRecord* records;  ///< [B * H, M]
};

struct alignas(16) GatheredRow {
  int query, fold;
  int keys;  ///< It sees so many of the piece's, which may be none.
  int part;
};

template <class T, int kWidth, bool kIsBackward, bool kIsPlain>
class GatheredWorker {
  using Ops = Wgmma<T, kWidth>;
  using Matrix = typename Ops::Matrix;
  using Scores = Fragment<kTile>;
  static constexpr int kPacks = kWidth / 8, kDescribed = 3;

 public:
  struct Shared {
    Matrix own[2], streamed[2][kIsBackward ? 2 : 1];
    std::conditional_t<kIsBackward, typename Ops::Panel, uint4> score_grads;
    GatheredRow rows[kDescribed][kTile];
    QueryRecord records[kDescribed][kTile];
  };

  __device__ GatheredWorker(const AttentionProblem& problem, const Gathering& work)
      : p_(problem), work_(work), head_(problem.head((work.first_unit + blockIdx.y) * work.folds)) {
    const BlockLists& lists = work.lists;
    piece_ = blockIdx.x % work.pieces_per_block;
    const Takers::Task task = work.takers.task(problem.pattern_matrix(head_.flat), blockIdx.x / work.pieces_per_block);
    const int64_t left = task.block * lists.block_size + piece_ * kTile;
    places_ = work.takers.places + task.begin;
    left_ = static_cast<int>(left);
    keys_ = static_cast<int>(min(int64_t{min(kTile, lists.block_size - piece_ * kTile)}, lists.columns - left));
    count_ = keys_ <= 0 ? 0 : static_cast<int>(task.end - task.begin) * lists.queries * work.folds;
    if constexpr (!kIsPlain) bias_start_ = p_.rule.bias.start(head_), mask_start_ = p_.rule.mask.start(head_);
  }

  __device__ void forward() {
    for_tiles([&](Scores& scores, Scores& /*slopes*/, int /*stage*/) {
      const GatheredRow rows[2] = {rows_[own_row(0)], rows_[own_row(1)]};
      Ops::wait(scores);
      float tops[2] = {-kInfinity<float>, -kInfinity<float>}, totals[2] = {};
      scores.for_each([&](float& x, int half, int offset, int) {
        const int key = Scores::first_column() + offset;
        if (!sees(rows[half], key))
          x = -kInfinity<float>;
        else if (!kIsPlain)
          x = finished(rows[half], key, score_of(p_.rule, x, pair_of(rows[half], key)).value);
        tops[half] = fmaxf(tops[half], x);
      });
      for (float& top : tops) top = across_lanes(top, Larger(), 4);
      scores.for_each([&](float& x, int half, int offset, int) {
        totals[half] += x = fast_exp2((x - finite_top(tops[half])) * to_log2());
        if (!keeps(records_[own_row(half)], Scores::first_column() + offset)) x = 0;
      });
      Fragment<kWidth> out{};
      Ops::add_product(out, Rounded<T, kTile>(scores), shared().own[1]);
      float factors[2];
      for (int half = 0; half < 2; ++half) {
        const float total = across_lanes(totals[half], Plus(), 4);
        factors[half] = total == 0 ? 0 : __fdividef(1, total);
        if (threadIdx.x % 4 == 0 && rows[half].keys > 0) work_.sums[rows[half].part] = {tops[half], total};
      }
      Ops::wait(out);
      store_parts(out, 0, factors);
    });
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void backward() {
    Fragment<kWidth> k_grad{}, v_grad{};
    const float scale = p_.rule.scale.narrow;
    for_tiles([&](Scores& weights, Scores& slopes, int stage) {
      if constexpr (kIsPlain) {
        Ops::template wait<1>(weights);
        weights.for_each([&](float& x, int half, int offset, int) {
          const int at = Scores::first_column() + offset;
          const float weight = records_[at].weight(x, to_log2());
          x = sees(rows_[at], own_row(half)) ? weight : 0;
        });
      }
      Ops::wait(slopes, weights);
      slopes.for_each([&](float& x, int half, int offset, int i) {
        const int at = Scores::first_column() + offset;
        if constexpr (kIsPlain)
          x = score_gradient(weights[i], x, records_[at].delta);
        else
          differentiate(weights[i], x, rows_[at], records_[at], half);
      });
      const Rounded<T, kTile> rounded_weights(weights), score_grads(slopes);
      Ops::add_product(k_grad, score_grads, shared().streamed[stage][0]);
      Ops::add_product(v_grad, rounded_weights, shared().streamed[stage][1]);
#pragma unroll
      for (int column = 0; column < kTile; column += 16) {
        const uint32_t* from = score_grads.words + column / 4;
        cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3], shared().score_grads.for_lane(column));
      }
      cute::tma_store_fence();  // Shows them to the tensor cores.
      __syncthreads();
      Ops::wait(v_grad, k_grad);
      Fragment<64> q_grad[kWidth / 64];
#pragma unroll
      for (int i = 0; i < kWidth / 64; ++i)
        Ops::multiply_transposed(q_grad[i], &shared().score_grads, {&shared().own[0][i]});
#pragma unroll
      for (int i = 0; i < kWidth / 64; ++i) {
        Ops::wait(q_grad[i]);
        store_parts(q_grad[i], 64 * i, {scale, scale});
      }
    });
    if (count_ == 0) return;
    add_to_keys(p_.k_grad, k_grad, scale);
    add_to_keys(p_.v_grad, v_grad, static_cast<float>(p_.dropout.scale));
    if constexpr (!kIsPlain) hand_in_sums();
  }

 private:
  __device__ static Shared& shared() { return Ops::template shared_as<Shared>(); }
  __device__ static int own_row(int half) { return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ float to_log2() const { return kLog2E * p_.rule.unit.narrow; }

  /// For each tile, starts its first products and calls body(first product, second product, stage). Meanwhile the next
  /// tile is loading, the one after that is described, and the places of the third are on their way.
  template <class Body>
  __device__ void for_tiles(const Body& body) {
    if (count_ == 0) return;
    for (int which = 0; which < 2; ++which) {
      const Heads& from = which == 0 ? p_.k : p_.v;
      load_rows(shared().own[which], from,
                [&](int row) { return row < keys_ ? (int64_t{left_} + row) * from.row_stride : -1; });
    }
    const int64_t first = place_of(0), second = place_of(1);
    int64_t place = place_of(2);
    describe(0, first), describe(1, second);
    __syncthreads();
    load_tile(0);
    for (int tile = 0; tile * kTile < count_; ++tile) {
      cute::cp_async_fence();
      cute::cp_async_wait<0>();
      cute::tma_store_fence();  // Shows the copies to the tensor cores.
      __syncthreads();
      Scores scores, slopes;
      const Matrix* streamed = shared().streamed[tile % 2];
      if constexpr (kIsBackward) {
        Ops::multiply(scores, shared().own[0], streamed[0]);
        Ops::multiply(slopes, shared().own[1], streamed[1]);
      } else {
        Ops::multiply(scores, streamed[0], shared().own[0]);
      }
      if ((tile + 1) * kTile < count_) load_tile(tile + 1);
      describe(tile + 2, place);
      place = place_of(tile + 3);
      rows_ = shared().rows[tile % kDescribed], records_ = shared().records[tile % kDescribed];
      body(scores, slopes, tile % 2);
    }
  }

  /// The first 64 threads each look after one row of a tile.
  __device__ int64_t place_of(int tile) const {
    const unsigned row = tile * kTile + threadIdx.x;
    return threadIdx.x < kTile && row < count_ ? places_[row / (work_.lists.queries * work_.folds)] : 0;
  }

  __device__ void describe(int tile, int64_t place) const {
    if (threadIdx.x >= kTile || tile * kTile >= count_) return;
    const BlockLists& lists = work_.lists;
    const unsigned index = tile * kTile + threadIdx.x, within = index % (lists.queries * work_.folds);
    const auto [list, slot] = work_.takers.unpacked(place);
    const int64_t query = int64_t{list} * lists.queries + within / work_.folds;
    const int fold = within % work_.folds;
    const bool exists = index < count_ && query < lists.rows;
    const int64_t row = (blockIdx.y * work_.queries + query - work_.first_query) * work_.folds + fold;
    shared().rows[tile % kDescribed][threadIdx.x] = {
        static_cast<int>(query), fold, exists ? min(keys_, lists.range(0, query).end - left_) : 0,
        static_cast<int>(row * work_.pieces_per_row + slot * work_.pieces_per_block + piece_)};
    QueryRecord& record = shared().records[tile % kDescribed][threadIdx.x];
    const int64_t number = exists ? (head_.flat + fold) * lists.rows + query : 0;
    if constexpr (kIsBackward)
      Copy::copy(reinterpret_cast<const uint4&>(work_.records[number]), reinterpret_cast<uint4&>(record), exists);
    else if (drops())
      record.dropout_key = p_.dropout.row_key(number);
  }

  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;

  /// A row whose offset is negative arrives as zeros.
  template <class OffsetOf>
  __device__ void load_rows(Matrix& to, const Heads& from, const OffsetOf& offset_of) const {
    const int pack = threadIdx.x % kPacks;
    const bool has_pack = 8 * pack < from.width;
    const T* first = from.row<T>(head_) + (has_pack ? 8 * pack : 0);
#pragma unroll
    for (int turn = 0; turn < kPacks / 2; ++turn) {
      const int row = threadIdx.x / kPacks + turn * (kBlockThreads / kPacks);
      const int64_t offset = offset_of(row);
      Copy::copy(*reinterpret_cast<const uint4*>(first + max(offset, int64_t{0})),
                 reinterpret_cast<uint4&>(to[pack / 8].packs[row][pack % 8 ^ row % 8]), has_pack && offset >= 0);
    }
  }

  __device__ void load_tile(int tile) const {
#pragma unroll
    for (int which = 0; which < (kIsBackward ? 2 : 1); ++which) {
      const Heads& from = which == 0 ? p_.q : p_.out_grad;
      load_rows(shared().streamed[tile % 2][which], from, [&](int at) {
        const GatheredRow row = shared().rows[tile % kDescribed][at];
        return row.keys > 0 ? row.fold * from.head_stride + row.query * from.row_stride : -1;
      });
    }
  }

  template <int kColumns>
  __device__ void store_parts(Fragment<kColumns>& from, int column, const float (&factors)[2]) const {
    from.for_each([&](float& x, int half, int, int) { x *= factors[half]; });
    const Rounded<T, kColumns> rounded(from);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const GatheredRow row = rows_[own_row(half)];
      uint4* to = work_.parts + int64_t{row.part} * kPacks + column / 8 + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < kColumns / 32; ++i) {
        const uint32_t* words = rounded.words + 8 * i + half;
        if (row.keys > 0) __stcs(to + 4 * i, uint4{words[0], words[2], words[4], words[6]});
      }
    }
  }

  __device__ void add_to_keys(const Heads& gradient, Fragment<kWidth>& sums, float factor) const {
    Head head = head_;
    head.query = static_cast<unsigned>(head.query) / static_cast<unsigned>(work_.folds);
    watch(p_, sums.values);
    float* first = gradient.row<float>(head, int64_t{left_} + own_row(0)) + Scores::first_column();
    sums.for_each([&](float x, int half, int offset, int i) {
      if (i % 2 == 0 && own_row(half) < keys_ && offset < gradient.width) {
        atomicAdd(reinterpret_cast<float2*>(first + 8 * half * gradient.row_stride + offset),
                  float2{x * factor, sums[i | 1] * factor});
      }
    });
  }

  // The options. With any table, a unit is one head.

  __device__ bool drops() const { return !kIsPlain && may_use(kUsesDropout) && p_.dropout.drops_any(); }
  __device__ bool keeps(const QueryRecord& record, int key) const {
    return !drops() || p_.dropout.keeps(record.dropout_key, left_ + key);
  }
  __device__ bool sees(const GatheredRow& row, int key) const {
    return key < row.keys &&
           (kIsPlain || !p_.rule.mask.defined() || !p_.rule.hides(mask_start_, row.query, left_ + key));
  }

  __device__ EntryPair<T> pair_of(const GatheredRow& row, int key) const {
    const PairTable& bias = p_.rule.bias;
    return {head_, p_.rule.distance(row.query, left_ + key),
            bias.defined() ? load_float<float>(bias.data, bias.dtype, bias_start_ + bias.place(row.query, left_ + key))
                           : 0};
  }

  __device__ LinkedPair linked(const GatheredRow& row, int key) const {
    return linked_pair(head_, row.query, left_ + key, true, true);
  }
  __device__ float finished(const GatheredRow& row, int key, float score) const {
    return may_use(kUsesScore) ? own_score(p_, linked(row, key), score) : score;
  }

  /// Turns a product into its weight, and the weight's gradient into the product's.
  __device__ void differentiate(float& weight, float& slope, const GatheredRow& row, const QueryRecord& record,
                                int half) {
    const int key = own_row(half);
    if (!sees(row, key)) return void(weight = slope = 0);
    const ScoreRule& rule = p_.rule;
    const EntryPair<T> pair = pair_of(row, key);
    const Score<float> score = score_of(rule, weight, pair);
    const bool is_kept = keeps(record, key);
    weight = record.weight(finished(row, key, score.value), to_log2());
    slope = score_gradient(weight, is_kept ? slope * static_cast<float>(p_.dropout.scale) : 0, record.delta);
    if (!is_kept) weight = 0;
    if (may_use(kUsesScore))
      slope = function_sums_[half].add_score(p_, linked(row, key), kEveryDuty, slope, score.value);
    key_sums_[half] += slope;
    if (rule.bias.grad != nullptr && rule.bias.row_stride != 0)
      atomicAdd(bias_gradient() + rule.bias.place(row.query, left_ + key), slope);
    add_to_term_gradients(rule, slope, pair, term_sums_);
    slope = product_gradient(rule, slope, score.capped, pair);
  }

  __device__ float* bias_gradient() {
    if (bias_grad_ == nullptr) bias_grad_ = p_.rule.bias.grad_of<float>(head_);
    return bias_grad_;
  }

  __device__ void hand_in_sums() {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      function_sums_[half].finish(p_, linked_pair(head_, 0, left_ + own_row(half), own_row(half) < keys_, false),
                                  kEveryDuty, 3);
    term_sums_.hand_in(p_.rule, head_, [](float x) {
      x = across_lanes(x, Plus());
      return threadIdx.x % kWarp == 0 ? x : 0;
    });
    for (int half = 0; half < 2 && p_.queries_share_a_gradient(); ++half) {
      const float total = across_lanes(key_sums_[half], Plus(), 4);
      if (threadIdx.x % 4 == 0 && own_row(half) < keys_)
        add_to_key_biases(p_.rule, head_, left_ + own_row(half), total);
    }
  }

  const AttentionProblem& p_;
  const Gathering& work_;
  const Head head_;
  const int64_t* places_;
  int piece_, left_, keys_, count_;
  const GatheredRow* rows_;  // Of the tile in hand.
  const QueryRecord* records_;
  int64_t bias_start_ = 0, mask_start_ = 0;
  float* bias_grad_ = nullptr;
  TermSums<float> term_sums_;
  LinkedSums<kUsesScore> function_sums_[2];
  float key_sums_[2] = {};
};

template <class T, int kWidth, bool kIsBackward, bool kIsPlain>
__global__ void __launch_bounds__(kBlockThreads, kIsBackward ? 2 : 3)
    gathered_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ Gathering work) {
  GatheredWorker<T, kWidth, kIsBackward, kIsPlain> worker(problem, work);
  if constexpr (kIsBackward)
    worker.backward();
  else
    worker.forward();
}

/// A thread takes 16 bytes of each of one row's parts.
template <class T, int kWidth, bool kIsBackward>
__global__ void merge_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Gathering work) {
  constexpr int kPacks = kWidth / 8;
  const int64_t row = thread_index() / kPacks, first = row * work.pieces_per_row;
  if (row >= work.rows()) return;
  int64_t unit = row;
  const int64_t fold = take_digit(unit, work.folds), query = work.first_query + take_digit(unit, work.queries);
  const Head head = p.head((work.first_unit + unit) * work.folds + fold);
  const int pack = threadIdx.x % kPacks;
  const int count = work.lists.pieces_of(p.pattern_matrix(head.flat), static_cast<int>(query), kTile);
  float top = -kInfinity<float>, total = 0, factor = 1, sums[8] = {};
#pragma unroll 8
  for (int i = 0; !kIsBackward && i < count; ++i) top = fmaxf(top, work.sums[first + i].x);
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const uint4 packed = __ldcs(work.parts + (first + i) * kPacks + pack);
    const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
    float share = 1;
    if constexpr (!kIsBackward) {
      const float2 own = work.sums[first + i];
      total += share = own.y * fast_exp2((own.x - finite_top(top)) * (kLog2E * p.rule.unit.narrow));
    }
    for (int j = 0; j < 8; ++j) sums[j] += share * unpack_half<T>(words[j / 2], j % 2);
  }
  if constexpr (!kIsBackward) {
    Statistics<float> saved;
    factor = finish_row(p.rule, head, true, top, total, saved) * static_cast<float>(p.dropout.scale);
    if (pack == 0) p.statistics_of<float>(head)[query] = saved;
  }
  watch(p, sums);
  const Heads& out = kIsBackward ? p.q_grad : p.out;
  for (int j = 0; j < 8; j += 2) {
    const int column = pack / 4 * 32 + pack % 4 * 2 + 4 * j;
    if (column < out.width)
      *reinterpret_cast<uint32_t*>(out.row<T>(head, query) + column) =
          pack_pair<T>(sums[j] * factor, sums[j + 1] * factor);
  }
}

template <class T, int kWidth>
__global__ void records_kernel(const __grid_constant__ AttentionProblem p, QueryRecord* records) {
  const int64_t number = min(thread_index() / 4, p.head_count * p.q.rows - 1);
  int64_t head = number;
  const int64_t query = take_digit(head, p.q.rows);
  QueryRecord record = find_record<T, kWidth>(p, p.head(head), static_cast<int>(query));
  if (thread_index() != 4 * number) return;
  if (p.dropout.drops_any()) record.dropout_key = p.dropout.row_key(number);
  records[number] = record;
  if (p.deltas != nullptr) static_cast<float*>(p.deltas)[number] = record.delta;
}

template <class T, int kWidth, bool kIsBackward>
void run(const AttentionProblem& p, const BlockLists& lists) {
  // The parts take a few bytes for each pair, so a launch takes only as many queries as fit in this much memory.
  const int64_t bytes_of_parts =
      std::clamp<int64_t>(4 * p.head_count * p.q.rows * kWidth * sizeof(T), 256 << 20, 1 << 30);
  constexpr int64_t kTasksPerMultiprocessor = 32, kLeastTaskRows = 8 * kTile, kMostLayers = 65535;
  PlanMemory memory;
  Gathering work{lists};
  work.folds = p.route.folds;
  work.pieces_per_block = static_cast<int>(ceil_div(lists.block_size, kTile));
  work.pieces_per_row = static_cast<int>(lists.most_blocks() * work.pieces_per_block);
  const int64_t units = p.head_count / work.folds, rows_per_list = int64_t{lists.queries} * work.folds,
                room = bytes_of_parts / (rows_per_list * work.pieces_per_row * kWidth * sizeof(T)) + 1;
  const int64_t lists_at_once = ceil_div(lists.lists, ceil_div(lists.lists, room)),
                units_at_once = std::min({room / lists_at_once, units, kMostLayers, p.heads_at_once});
  const Shape parts(units_at_once, lists_at_once, rows_per_list, work.pieces_per_row);
  work.parts = memory.allocate<uint4>({parts.numel(), kWidth / 8});
  if constexpr (kIsBackward) {
    work.records = memory.allocate<QueryRecord>({p.head_count, p.q.rows});
    launch(records_kernel<T, kWidth>, Grid::of_threads(4 * p.head_count * p.q.rows), p, work.records);
  } else {
    work.sums = memory.allocate<float2>(parts);
  }

  for (int64_t list = 0; list < lists.lists; list += lists_at_once) {
    PlanMemory of_takers;
    work.takers = find_takers(lists, list, std::min(lists_at_once, lists.lists - list), of_takers);
    work.first_query = list * lists.queries;
    work.queries = std::min(lists_at_once * lists.queries, lists.rows - work.first_query);
    // The tasks of one block add to its gradients in any order.
    if (!kIsBackward || !is_deterministic()) {
      const int64_t rows = parts.numel() / (kTasksPerMultiprocessor * multiprocessor_count());
      work.takers.cut_into(ceil_div(std::max(rows, kLeastTaskRows), rows_per_list));
    }
    for (work.first_unit = 0; work.first_unit < units; work.first_unit += units_at_once) {
      work.units = std::min(units_at_once, units - work.first_unit);
      Grid grid(work.takers.tasks() * work.pieces_per_block, kBlockThreads,
                sizeof(typename GatheredWorker<T, kWidth, kIsBackward, true>::Shared));
      grid.layers = static_cast<unsigned>(work.units);
      launch_attention(p.route.plain_tiles ? gathered_kernel<T, kWidth, kIsBackward, true>
                                           : gathered_kernel<T, kWidth, kIsBackward, false>,
                       grid, {}, p, work);
      launch(merge_kernel<T, kWidth, kIsBackward>, Grid::of_threads(work.rows() * kWidth / 8), p, work);
    }
  }
}

}  // namespace gathered

void attend_gathered(const AttentionProblem& p, const BlockLists& lists, bool is_backward) {
  using gathered::run;
  with_half_type(p.dtype, [&]<class T>() {
    if (std::max(p.q.width, p.v.width) <= 64) return (is_backward ? run<T, 64, true> : run<T, 64, false>)(p, lists);
    (is_backward ? run<T, 128, true> : run<T, 128, false>)(p, lists);
  });
}

}  // namespace lacuna::detail::cuda
