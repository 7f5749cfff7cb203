#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>
#include "lacuna/sparse/attention/cuda/hopper/wgmma.cuh"
#include "lacuna/sparse/attention/cuda/one_pass/prepare_and_round.cuh"

// The one-pass kernel's shared memory, and the warp that fills it.

namespace lacuna::detail::cuda {

/// The barriers of slots in shared memory, which one thread fills in turn and so many threads then release.
template <int kSlots, int kReaders>
struct Ring {
  __device__ void initialize() {
    for (int slot = 0; slot < kSlots; ++slot)
      cute::initialize_barrier(filled[slot]), cute::initialize_barrier(freed[slot], kReaders);
  }
  __device__ void wait_until_free(unsigned turn) { cute::wait_barrier(freed[turn % kSlots], (turn / kSlots + 1) % 2); }
  __device__ void wait_until_filled(unsigned turn) { cute::wait_barrier(filled[turn % kSlots], turn / kSlots % 2); }
  /// One lane could arrive for its warp, but racecheck then reports the other lanes' reads.
  __device__ void release(unsigned turn) { cute::arrive_barrier(freed[turn % kSlots]); }

  uint64_t filled[kSlots], freed[kSlots];
};

inline constexpr int kKeyGroups = 2, kKeyWarps = 4 * kKeyGroups, kBlockThreads = (kKeyWarps + 4) * kWarp;

/// What the loader tells the warps with the keys to do next.
struct Job {
  enum class Kind { band, prepare, finish };

  Band<64> band;
  Kind kind;
  unsigned head;  ///< As the chores count them.
  bool has_tops;
};

/// One tile of queries, as the lists give it.
struct alignas(16) Step {
  int left;
  int mask_numbers[kKeyGroups];
};

template <class T, int kColumns, bool kHasPlainScores>
struct OnePassEngine : Wgmma<T, kColumns> {
  using Element = T;
  using Sources = TileSources<2, kColumns>;
  static constexpr int kWidth = kColumns;
  static constexpr bool kIsPlain = kHasPlainScores;
  static constexpr TilePass kPass = TilePass::keys_and_queries;
  static constexpr int kStages = kWidth > 64 ? 3 : 4, kOwnSlots = kWidth > 64 ? 1 : 2, kJobs = 4;
  static constexpr int kStagedWords = kWidth == 64 ? 8 : 7;
  /// Each group starts with 168 registers for a thread, and the third gives the others what it does not need.
  static constexpr int kKeyRegisters = kWidth > 64 ? 232 : (kIsPlain ? 224 : 216);
  static constexpr int kOtherRegisters = 3 * 168 - 2 * kKeyRegisters;

  struct Shared {
    typename OnePassEngine::Matrix own[kOwnSlots][kKeyGroups][2], streamed[kStages][2];
    typename OnePassEngine::Panel score_grads[2][kKeyGroups];
    float4 q_grads[kKeyWarps][kStagedWords][kWarp];
    std::conditional_t<kIsPlain, Addends[64 / 8], RecordStrip[64 / kStripRows]> records[kStages];
    Step steps[kStages];
    Job jobs[kJobs];
    Ring<kOwnSlots, kKeyWarps * kWarp> own_ring;
    Ring<kStages, kKeyWarps * kWarp> streamed_ring;
    uint64_t has_score_grads;
    /// From here they reach registers that stay. As constants, they would take new ones for each product.
    volatile uint32_t halves[4];
  };

  __device__ static Shared& shared() { return OnePassEngine::template shared_as<Shared>(); }
};

/// The whole warp runs it, and one lane gives the orders.
template <class Engine>
class Loader {
 public:
  __device__ Loader(const AttentionProblem& problem, const TileLaunch& launch, const typename Engine::Sources& sources,
                    const Chores& chores)
      : p_(problem), launch_(launch), sources_(sources), chores_(chores) {}

  __device__ void run() {
    const unsigned bands = launch_.heads * static_cast<unsigned>(launch_.lists.bands);
    for (unsigned number; (number = chores_.progress->bands.take()) < bands;) {
      const Band<64> band(p_, launch_, number);
      const unsigned head = static_cast<unsigned>(band.head.flat) / launch_.folds - launch_.first_head;
      if (threadIdx.x % kWarp == 0) load_band(band, head);
      __syncwarp();
    }
    if (threadIdx.x % kWarp == 0) cute::arrive_barrier(post({.kind = Job::Kind::finish}));
  }

 private:
  __device__ void load_band(const Band<64>& band, unsigned head) {
    if (Counter& prepared = chores_.progress->of_head(head).prepared_strips;
        !prepared.has_reached(chores_.strips_per_head)) {
      cute::arrive_barrier(post({.kind = Job::Kind::prepare, .head = head}));
      prepared.wait_for(chores_.strips_per_head);
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");  // Shows the records and the zeros to the copy engine.

    // With one slot for the keys, the first stages come free before it does.
    const int early = Engine::kOwnSlots == 1 ? min(band.count, Engine::kStages - 1) : 0;
    for (int step = 0; step <= band.count; ++step) {
      if (step == early) load_own(band, head);
      if (step < band.count) load_step(band, head, step);
    }
  }

  /// Returns the barrier that announces it.
  __device__ uint64_t& post(const Job& job) {
    auto& shared = Engine::shared();
    shared.own_ring.wait_until_free(job_);
    shared.jobs[job_ % Engine::kJobs] = job;
    return shared.own_ring.filled[job_++ % Engine::kOwnSlots];
  }

  __device__ void load_own(const Band<64>& band, unsigned head) {
    auto& own = Engine::shared().own[job_ % Engine::kOwnSlots];
    uint64_t& barrier = post({band, Job::Kind::band, head, chores_.progress->of_head(head).has_tops.peek() != 0});
    cute::set_barrier_transaction_bytes(barrier, sizeof(own));
#pragma unroll 1
    for (int group = 0; group < kKeyGroups; ++group) {
      Engine::load(own[group], sources_.own, launch_.own, band.head, band.top + group * 64, launch_.own_order, barrier,
                   Engine::kReadOnce);
    }
  }

  __device__ void load_step(const Band<64>& band, unsigned counted_head, int step) {
    auto& shared = Engine::shared();
    const int stage = turn_ % Engine::kStages;
    const int32_t* listed = band.steps + step * (kKeyGroups + 1);
    const Step next{listed[0] * 64, {listed[1], listed[2]}};
    Head head = band.head;
    const int row = launch_.unfold(head, next.left);
    shared.streamed_ring.wait_until_free(turn_++);
    shared.steps[stage] = next;
    uint64_t& barrier = shared.streamed_ring.filled[stage];
    cute::set_barrier_transaction_bytes(barrier, sizeof(shared.streamed[0]) + sizeof(shared.records[0]));
    Engine::load(shared.streamed[stage], sources_.streamed, launch_.streamed, head, row, launch_.streamed_order,
                 barrier);
    const void* records = records_at(launch_, band.head, next.left);
    if (Engine::kIsPlain)
      records = chores_.addends + 2 * int64_t{counted_head * chores_.strips_per_head} + next.left / 8;
    cute::SM90_BULK_COPY_G2S::copy(records, &barrier, shared.records[stage], sizeof(shared.records[0]));
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const typename Engine::Sources& sources_;
  const Chores& chores_;
  unsigned job_ = 0, turn_ = 0;
};

}  // namespace lacuna::detail::cuda
