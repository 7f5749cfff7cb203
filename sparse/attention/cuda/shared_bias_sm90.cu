// Dense attention with narrow heads, many of which share one bias, as in the Evoformer. The general kernels spend
// their time there on starting short bands, and on adding the bias's gradient in the L2 cache.
//
// These need no lists and no masks. In the pass over the queries a block takes the same 64 rows of four heads, and adds
// up their gradients of the bias in registers. Scores have the same bits as in the general kernels, so passes can be
// mixed.

#include <cute/arch/cluster_sm90.hpp>
#include <numbers>

#include "lacuna/sparse/attention/cuda/query_records.cuh"
#include "lacuna/sparse/attention/cuda/score_functions.cuh"
#include "lacuna/sparse/attention/cuda/tile_softmax.cuh"
#include "lacuna/sparse/attention/cuda/wgmma.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail::cuda {
namespace {

constexpr int kTile = 64, kBlockThreads = 4 * kWarp, kStages = 4;

/// Heads are [outer, sharing, stretch], and a set is neighbours along the second. Blocks are [sets, stretch, bands].
struct Sets {
  unsigned first, sharing, per_outer, stretch, bands, copies;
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
    std::uint64_t loaded[kStages];
  };

  __device__ SharingWorker(const AttentionProblem& problem, const TileLaunch& launch, const Sources& sources,
                           const Sets& sets)
      : p_(problem), launch_(launch), sources_(sources), warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0)) {
    const unsigned set = sets.first + blockIdx.x / (sets.bands * sets.stretch), skipped = set % sets.per_outer * kHeads;
    top_ = blockIdx.x % sets.bands * kTile;
    tiles_ = static_cast<int>(ceil_div(launch.streamed[0].rows, kTile));
    head_count_ = min(sets.sharing - skipped, unsigned{kHeads});
    const int64_t first = (int64_t{set / sets.per_outer} * sets.sharing + skipped) * sets.stretch +
                          blockIdx.x / sets.bands % sets.stretch;
    const StagedBiases& staged = launch.staged;
    // Each warp starts one stage, before all else. A short set repeats its last head.
    if (cute::elect_one_sync()) {
      const Head head = shared().heads[warp_] =
          problem.head(first + min(warp_ % kHeads, head_count_ - 1) * sets.stretch);
      cute::initialize_barrier(shared().loaded[warp_]);
      cute::tma_store_fence();  // Shows the barrier to the copy engine.
      if (warp_ / kHeads < tiles_) load_matrices(warp_, head);
      shared().key_biases[warp_] = staged.keys + problem.rule.key_bias.matrix(head.flat) * staged.padded_keys;
      if (warp_ / kHeads < tiles_) load_extras(warp_, head);
    }
    __syncwarp();
    const int64_t strip =
        (problem.rule.bias.matrix(first) * staged.strips + top_ / 16 + warp_) * staged.squares * kWarp;
    pair_ = staged.pair + strip + threadIdx.x % kWarp;
    pair_grad_ = staged.pair_grad + 2 * (set % sets.copies * staged.word_count() + strip) + threadIdx.x % kWarp;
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
    store_rows<T>(p_.out, named, row(0), out[0],
                  {softmax.finish(p_, named, row(0), 0), softmax.finish(p_, named, row(1), 1)});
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
        store_rows<T>(p_.q_grad, Head(shared().heads[head]), row(0), q_grads[head], {scale(), scale()});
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
    store_rows<T>(p_.k_grad, named, row(0), grads[0], {scale(), scale()});
    store_rows<T>(p_.v_grad, named, row(0), grads[1], {1, 1});
  }

 private:
  __device__ static Shared& shared() { return Ops::template shared_as<Shared>(); }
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
    const auto find = [&](int own_row) { return find_record<T, kWidestSharing, 1>(p_, named, top_ + own_row); };
    QueryRecord records[2] = {find(lane), find(lane + kWarp)};
    for (int half = 0; half < 2; ++half) {
      if (warp_ < head_count_)
        write_record(p_, launch_, named, top_ + lane + half * kWarp, records[half]);
      else
        records[half].shift = kInfinity<float>;
      shared().own_records[warp_][lane + half * kWarp] = records[half];
    }
    __syncthreads();
  }

  /// A head's own matrices arrive with its first tile.
  __device__ void load_matrices(unsigned step, const Head& named) const {
    Shared& to = shared();
    const int stage = step % kStages, head = step % kHeads, tile = step / kHeads;

    std::uint64_t& barrier = to.loaded[stage];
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
    for (std::uint32_t& word : pair_words_) asm volatile("" : "+r"(word));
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
  alignas(16) std::uint32_t pair_words_[kTile / 4];
  float own_key_biases_[2];
};

template <class T, TilePass kPass, class Worker = SharingWorker<T, kPass>>
__global__ void __maxnreg__(Worker::kRegisters)
    sharing_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                   const __grid_constant__ typename Worker::Sources sources, const __grid_constant__ Sets sets) {
  Worker worker(problem, launch, sources, sets);
  if constexpr (kPass == TilePass::forward) worker.forward();
  if constexpr (kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (kPass == TilePass::keys) worker.differentiate_keys();
}

template <class T, TilePass kPass>
void run(const AttentionProblem& problem, TileLaunch work) {
  using Worker = SharingWorker<T, kPass>;
  const auto narrow = [](int64_t count) { return static_cast<unsigned>(count); };
  const int64_t sharing = problem.rule.bias.matrix.repeat();
  Sets sets{0,
            narrow(sharing),
            narrow(ceil_div(sharing, Worker::kHeads)),
            narrow(problem.rule.bias.matrix.stretch()),
            narrow(ceil_div(work.own[0].rows, kTile)),
            1};
  const int64_t count = problem.head_count / sets.stretch / sharing * sets.per_outer,
                blocks_each = sets.stretch * sets.bands;
  int64_t together = count;
  Buffer pair_grad;
  if (kPass == TilePass::queries && problem.rule.bias.grad != nullptr) {
    // To be repeatable, sets that run together add to copies of their own. A launch then fills the GPU once.
    constexpr int64_t kFloatsForCopies = 16 << 20;
    const int64_t floats = 8 * work.staged.word_count();
    if (is_deterministic())
      together = sets.copies = narrow(
          std::clamp<int64_t>(std::min(2 * multiprocessor_count() / blocks_each, kFloatsForCopies / floats), 1, count));
    work.staged.pair_grad = elements<float4>(pair_grad = Buffer::zeros({sets.copies, floats}, DType::f32, device()));
  }
  const typename Worker::Sources sources(work);
  for (; sets.first < count; sets.first += together) {
    const Grid grid(std::min(together, count - sets.first) * blocks_each, kBlockThreads,
                    sizeof(typename Worker::Shared));
    launch(sharing_kernel<T, kPass>, grid, problem, work, sources, sets);
  }
  if (pair_grad.defined()) unstage_gradient(problem, work.staged, sets.copies);
}

}  // namespace

void launch_shared_bias(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass,
            [&]<TilePass kPass>() { with_half_type(problem.dtype, [&]<class T>() { run<T, kPass>(problem, work); }); });
}

}  // namespace lacuna::detail::cuda
