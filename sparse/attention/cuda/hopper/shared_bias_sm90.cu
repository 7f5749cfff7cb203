// Dense attention with narrow heads, many of which share one bias, as in the Evoformer. The general kernels spend
// their time there on starting short bands, and on adding the bias's gradient in the L2 cache.
//
// These need no lists and no masks. In the pass over the queries a block takes the same 64 rows of four heads, and adds
// up their gradients of the bias in registers. Scores have the same bits as in the general kernels, so passes can be
// mixed.

#include <cutlass/fast_math.h>

#include <cute/arch/cluster_sm90.hpp>
#include <numbers>

#include "lacuna/sparse/attention/cuda/hopper/wgmma.cuh"
#include "lacuna/sparse/attention/cuda/score_functions.cuh"
#include "lacuna/sparse/attention/cuda/tiles/online_softmax.cuh"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail::cuda {
namespace {

constexpr int kTile = 64, kBlockThreads = 4 * kWarp, kStages = 4;
/// Hopper reserves the first KiB. Told so, ptxas makes constants of the many addresses that would take registers.
constexpr unsigned kSharedAddress = 1024;

/// Heads are [outer, sharing, stretch], and a set is neighbours along the second. Blocks are [sets, stretch, bands].
/// A block is so short that dividing, to find its place, would take a tenth of its time.
struct Sets {
  Sets(const AttentionProblem& p, const TileLaunch& work, int heads_per_set)
      : sharing(static_cast<int>(p.rule.bias.matrix.repeat())),
        tiles(static_cast<int>(ceil_div(work.streamed[0].rows, kTile))),
        per_outer(static_cast<int>(ceil_div(sharing, heads_per_set))),
        stretch(static_cast<int>(p.rule.bias.matrix.stretch())),
        bands(static_cast<int>(ceil_div(work.own[0].rows, kTile))),
        heads(static_cast<int>(p.q.heads)),
        has_bias_by_outer(p.rule.bias.matrix.count() * sharing == p.head_count),
        has_key_bias_by_sample(p.rule.key_bias.matrix.count() == p.q.batch && p.rule.key_bias.matrix.stretch() == 1 &&
                               p.rule.key_bias.matrix.repeat() == p.q.heads) {}

  int first = 0, sharing, tiles;
  cutlass::FastDivmod per_outer, stretch, bands, heads;
  bool has_bias_by_outer, has_key_bias_by_sample;
};

template <class T, TilePass kPass>
class SharingWorker {
  using Ops = Wgmma<T, kWidestSharing>;
  using Matrix = typename Ops::Matrix;
  using Scores = Fragment<kTile>;
  using Result = Fragment<kWidestSharing>;
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  static constexpr int kOwnCount = kPass == TilePass::forward ? 1 : 2;

 public:
  using Sources = TileSources<kOwnCount, kWidestSharing>;
  static constexpr int kHeads = kPass == TilePass::queries ? kStages : 1;
  /// These let five, two and three blocks share a multiprocessor.
  static constexpr int kRegisters = kPass == TilePass::forward ? 96 : kPass == TilePass::queries ? 255 : 168;

  struct Shared {
    Matrix own[kHeads][kOwnCount], streamed[kStages][2];
    /// What goes with each streamed row.
    std::conditional_t<kOwnsKeys, RecordStrip[kTile / kStripRows], float[kTile]> extras[kStages];
    QueryRecord own_records[kHeads][kPass == TilePass::queries ? kTile : 1];
    /// Each stage always serves the same head.
    Head heads[kStages];
    const float* key_biases[kStages];
    uint64_t loaded[kStages];
  };

  __device__ SharingWorker(const AttentionProblem& problem, const TileLaunch& launch, const Sources& sources,
                           const Sets& sets)
      : p_(problem), launch_(launch), sources_(sources), warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0)) {
    int band, in_stretch, in_outer;
    const int set = sets.stretch.divmod(in_stretch, sets.bands.divmod(band, static_cast<int>(blockIdx.x)));
    const int outer = sets.per_outer.divmod(in_outer, sets.first + set), skipped = in_outer * kHeads;
    top_ = band * kTile;
    tiles_ = sets.tiles;
    head_count_ = min(sets.sharing - skipped, kHeads);
    const int first = (outer * sets.sharing + skipped) * sets.stretch + in_stretch;
    const StagedBiases& staged = launch.staged;
    // Each warp starts one stage, before all else. A short set repeats its last head.
    if (cute::elect_one_sync()) {
      const int flat = first + min(warp_ % kHeads, head_count_ - 1) * sets.stretch;
      const Head head = shared().heads[warp_] = problem.head(flat, sets.heads.div(flat));
      cute::initialize_barrier(shared().loaded[warp_]);
      cute::tma_store_fence();  // Shows the barrier to the copy engine.
      if (warp_ / kHeads < tiles_) load_matrices(warp_, head);
      const int64_t key_matrix = sets.has_key_bias_by_sample ? head.batch : problem.rule.key_bias.matrix(flat);
      shared().key_biases[warp_] = staged.keys + key_matrix * staged.padded_keys;
      if (warp_ / kHeads < tiles_) load_extras(warp_, head);
    }
    __syncwarp();
    const int64_t matrix = sets.has_bias_by_outer ? outer * sets.stretch + in_stretch : problem.rule.bias.matrix(first);
    const int64_t strip = (matrix * staged.strips + top_ / 16 + warp_) * staged.squares * kWarp;
    pair_ = staged.pair + strip + threadIdx.x % kWarp;
    pair_grad_ =
        staged.pair_grad + 2 * ((staged.copies > 1 ? set : 0) * staged.word_count() + strip) + threadIdx.x % kWarp;
    fetch_pair(0);
    __syncthreads();
  }

  __device__ void forward() {
    Result out[1] = {};
    OnlineSoftmax softmax;
    for_steps(out, [&](int /*head*/, int /*tile*/, Scores& scores, Scores& /*slopes*/) {
      softmax.exponentiate(scores, out[0]);
      add_product(out[0], scores, 1);
    });
    const Head named = shared().heads[0];
    const RowPair rows(row(0), p_.q.rows);
    store_rows<T>(p_.out, named, rows, out[0],
                  {softmax.finish(p_, named, rows[0], 0), softmax.finish(p_, named, rows[1], 1)});
  }

  __device__ void differentiate_queries() {
    make_records();
    Result q_grads[kHeads] = {};
    Scores pair_grad;
    for_steps(q_grads, [&](int head, int tile, Scores& scores, Scores& slopes) {
      const QueryRecord* own = shared().own_records[head] + (row(0) - top_);
      differentiate(scores, slopes, RowRecords{own[0], own[8]});
      add_product(q_grads[head], slopes, 0);
      slopes.for_each([&](float x, int, int, int i) { pair_grad[i] = head == 0 ? x : pair_grad[i] + x; });
      if (head == kHeads - 1 && launch_.staged.pair_grad != nullptr)
        add_fragment(pair_grad_ + tile * (kTile / 8 * kWarp), kWarp, pair_grad);
    });
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head < head_count_)
        store_rows<T>(p_.q_grad, Head(shared().heads[head]), {row(0), p_.q.rows}, q_grads[head], {scale(), scale()});
    }
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void differentiate_keys() {
    for (int half = 0; half < 2; ++half)
      own_key_biases_[half] = shared().key_biases[0][StagedBiases::place_of_key(row(half))];
    Result grads[2] = {};
    for_steps(grads, [&](int /*head*/, int /*tile*/, Scores& scores, Scores& slopes) {
      differentiate(scores, slopes, ColumnRecords<kTile>{shared().extras[stage_]});
      add_product(grads[0], slopes, 0);
      add_product(grads[1], scores, 1);
    });
    const Head named = shared().heads[0];
    store_rows<T>(p_.k_grad, named, {row(0), p_.k.rows}, grads[0], {scale(), scale()});
    store_rows<T>(p_.v_grad, named, {row(0), p_.k.rows}, grads[1], {1, 1});
  }

 private:
  __device__ static Shared& shared() { return *static_cast<Shared*>(__cvta_shared_to_generic(kSharedAddress)); }
  __device__ int64_t row(int half) const { return int64_t{top_} + warp_ * 16 + threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ float scale() const { return p_.rule.scale.narrow; }

  /// A step is one tile of one head. The body gets its biased scores, while backward's second product still runs. The
  /// products that it starts, into `results`, run on into the next step.
  template <int kCount, class Body>
  __device__ void for_steps(Result (&results)[kCount], const Body& body) {
    for (Result& result : results) Ops::wait(result);
    for (int tile = 0; tile < tiles_; ++tile) {
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const unsigned step = tile * kHeads + head;
        stage_ = kHeads == kStages ? head : step % kStages;
        cute::wait_barrier(shared().loaded[stage_], step / kStages % 2);
        Scores scores, slopes;
        Ops::multiply(scores, shared().own[head][0], shared().streamed[stage_][0]);
        if constexpr (kOwnCount == 2) Ops::multiply(slopes, shared().own[head][1], shared().streamed[stage_][1]);
        Ops::template wait<kOwnCount - 1>(scores);
        // The step before is over, so its stage is free. The warps take turns to refill.
        __syncthreads();
        if (const unsigned next = step - 1 + kStages;
            step > 0 && next / kHeads < tiles_ && warp_ == stage_ && cute::elect_one_sync()) {
          const Head named = shared().heads[next % kStages];
          load_matrices(next, named);
          load_extras(next, named);
        }
        __syncwarp();
        add_biases(scores);
        if (head == kHeads - 1) fetch_pair(min(tile + 1, tiles_ - 1));
        body(head, tile, scores, slopes);
      }
    }
    for (Result& result : results) Ops::wait(result);
  }

  /// Each warp takes one head. A repeated head's weights are made 0.
  __device__ void make_records() const {
    const Head named = shared().heads[warp_];
    const int lane = threadIdx.x % kWarp;
    const auto find = [&](int own_row) {
      return find_record<T, kWidestSharing, 1>(p_, named, p_.row_of(top_ + own_row));
    };
    QueryRecord records[2] = {find(lane), find(lane + kWarp)};
    for (int half = 0; half < 2; ++half) {
      if (const int query = top_ + lane + half * kWarp; warp_ < head_count_) {
        write_record(launch_, named, query, records[half]);
        keep_delta(p_, named, p_.row_of(query), records[half].delta);
      } else {
        records[half].shift = kInfinity<float>;
      }
      shared().own_records[warp_][lane + half * kWarp] = records[half];
    }
    __syncthreads();
  }

  /// A head's own matrices arrive with its first tile.
  __device__ void load_matrices(unsigned step, const Head& named) const {
    Shared& to = shared();
    const int stage = step % kStages, head = step % kHeads, tile = step / kHeads;

    uint64_t& barrier = to.loaded[stage];
    cute::set_barrier_transaction_bytes(
        barrier, sizeof(to.streamed[0]) + sizeof(to.extras[0]) + (tile == 0 ? sizeof(to.own[0]) : 0));
    for (int which = 0; which < kOwnCount && tile == 0; ++which)
      Ops::load(to.own[head][which], sources_.own[which], launch_.own[which], named, top_, barrier);
    for (int which = 0; which < 2; ++which)
      Ops::load(to.streamed[stage][which], sources_.streamed[which], launch_.streamed[which], named, tile * kTile,
                barrier);
  }

  __device__ void load_extras(unsigned step, const Head& named) const {
    const int stage = step % kStages, left = step / kHeads * kTile;
    const void* from = shared().key_biases[stage] + left;
    if (kOwnsKeys) from = records_at(launch_, named, left);
    cute::SM90_BULK_COPY_G2S::copy(from, &shared().loaded[stage], shared().extras[stage], sizeof(shared().extras[0]));
  }

  __device__ void fetch_pair(int tile) {
#pragma unroll
    for (int square = 0; square < kTile / 16; ++square)
      reinterpret_cast<uint4*>(pair_words_)[square] = __ldg(pair_ + (tile * (kTile / 16) + square) * kWarp);
  }

  /// Keys past the end have a bias of -inf, so there are no masks.
  __device__ void add_biases(Scores& scores) {
    Pack<float, 4> key_biases[kTile / 16];
    if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int square = 0; square < kTile / 16; ++square)
        key_biases[square] = load_raw<4>(shared().extras[stage_] + 16 * square + threadIdx.x % 4 * 4);
    }
    // Or the compiler would unpack the words once for all the heads, into registers that are not there.
    for (uint32_t& word : pair_words_) asm volatile("" : "+r"(word));
    scores.for_each([&](float& x, int half, int, int i) {
      const float key_bias = kOwnsKeys ? own_key_biases_[half] : key_biases[i / 8][i / 4 % 2 * 2 + i % 2];
      x = score_of(p_.rule, x, BiasedPair{unpack_half<T>(pair_words_[i / 2], i % 2) + key_bias}).value;
    });
  }

  /// Turns the scores into the weights, and the weights' gradient into the scores'.
  template <class RecordOf>
  __device__ void differentiate(Scores& weights, Scores& slopes, const RecordOf& record_of) const {
    turn_into_weights(weights, record_of, record_of.have_tops(), std::numbers::log2e_v<float>);
    Ops::wait(slopes, weights);
    slopes.for_each([&](float& x, int half, int offset, int i) {
      x = score_gradient(weights[i], x, record_of(half, offset).delta);
    });
  }

  __device__ void add_product(Result& out, const Scores& left, int which) const {
    Ops::add_product(out, Rounded<T, kTile>(left), shared().streamed[stage_][which]);
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Sources& sources_;
  const int warp_;
  int top_, tiles_, head_count_, stage_;
  const uint4* pair_;
  float4* pair_grad_;
  alignas(16) uint32_t pair_words_[kTile / 4];
  float own_key_biases_[2];
};

template <class T, TilePass kPass, class Worker = SharingWorker<T, kPass>>
__global__ void __maxnreg__(Worker::kRegisters)
    sharing_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                   const __grid_constant__ typename Worker::Sources sources, const __grid_constant__ Sets sets) {
  // The kernel that follows needs nothing from this pass.
  if constexpr (kPass == TilePass::keys) asm volatile("griddepcontrol.launch_dependents;");
  if (cute::cast_smem_ptr_to_uint(&Wgmma<T, kWidestSharing>::template shared_as<char>()) != kSharedAddress) __trap();
  Worker worker(problem, launch, sources, sets);
  if constexpr (kPass == TilePass::forward) worker.forward();
  if constexpr (kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (kPass == TilePass::keys) worker.differentiate_keys();
}

template <TilePass kPass>
void run(const AttentionProblem& p, TileLaunch work) {
  work.padded_queries = round_up(p.q.rows, kTile);
  with_half_type(p.dtype, [&]<class T>() {
    using Worker = SharingWorker<T, kPass>;
    Sets sets(p, work, Worker::kHeads);
    const int count = static_cast<int>(p.head_count) / sets.stretch / sets.sharing * sets.per_outer;
    const int together = is_deterministic() && work.staged.copies > 0 ? static_cast<int>(work.staged.copies) : count;
    const typename Worker::Sources sources(work);
    for (; sets.first < count; sets.first += together) {
      const Grid grid(std::min(together, count - sets.first) * sets.stretch * sets.bands, kBlockThreads,
                      sizeof(typename Worker::Shared));
      launch(sharing_kernel<T, kPass>, grid, p, work, sources, sets);
    }
  });
}

/// To be repeatable, sets that run together add to copies of the gradient. A launch then fills the GPU once.
int64_t copies_of_gradient(const AttentionProblem& p) {
  constexpr int64_t kFloatsForCopies = 16 << 20;
  if (!is_deterministic()) return 1;
  const BatchIndexer& matrix = p.rule.bias.matrix;
  const int64_t floats = matrix.count() * round_up(p.q.rows, 2 * kTile) * round_up(p.k.rows, kTile);
  const int64_t at_once = 2 * multiprocessor_count() / (matrix.stretch() * ceil_div(p.q.rows, kTile));
  return std::clamp<int64_t>(std::min(at_once, kFloatsForCopies / floats), 1,
                             ceil_div(p.head_count / matrix.stretch(), kStages));
}

}  // namespace

void attend_sharing(const AttentionProblem& p) {
  std::vector<Buffer> memory;
  const StagedBiases staged = room_for_biases(p, false, 0, memory);
  stage_biases(p, staged);
  run<TilePass::forward>(p, {.own = {p.q}, .streamed = {p.k, p.v}, .staged = staged});
}

void differentiate_sharing(const AttentionProblem& p, RecordStrip* records) {
  std::vector<Buffer> memory;
  const bool takes_keys = !p.rule.key_bias.is_learned;
  const StagedBiases by_query = room_for_biases(p, false, copies_of_gradient(p), memory);
  const StagedBiases by_key = takes_keys ? room_for_biases(p, true, 0, memory) : StagedBiases{};
  stage_biases(p, by_query, by_key);
  run<TilePass::queries>(p, {.own = {p.q, p.out_grad}, .streamed = {p.k, p.v}, .records = records, .staged = by_query});
  if (takes_keys)
    run<TilePass::keys>(p, {.own = {p.k, p.v}, .streamed = {p.q, p.out_grad}, .records = records, .staged = by_key});
  if (by_query.pair_grad != nullptr) unstage_gradient(p, by_query, takes_keys);
}

}  // namespace lacuna::detail::cuda
