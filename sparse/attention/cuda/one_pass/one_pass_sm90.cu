// The backward pass on Hopper in five products for each tile, where two passes take seven.
//
// One block stays on each multiprocessor, and takes band after band of 128 keys. Two groups of warps have 64 of the
// keys each. They leave each tile's score gradients in shared memory, and a step later each multiplies those of both by
// a panel of the keys, and adds the result to q's gradient in float32. That delay lets one group's products run while
// the other finds its exponentials. Blocks add in any order, so the last bits vary from run to run. In a third group,
// one warp loads and three do the chores.

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "lacuna/sparse/attention/cuda/one_pass/loader.cuh"
#include "lacuna/sparse/attention/cuda/tiles/scores.cuh"

namespace lacuna::detail::cuda {
namespace one_pass {  // The linker needs the kernels' names.

/// A warp with 16 of the keys. A tile of scores is [keys, queries].
template <class Engine, Variant kVariant, Terms kTerm>
class KeyWorker {
  using T = typename Engine::Element;
  static constexpr int kWidth = Engine::kWidth;

 public:
  __device__ KeyWorker(const AttentionProblem& problem, const TileLaunch& launch, const Chores& chores)
      : p_(problem), launch_(launch), chores_(chores), warp_(own_warp()) {}

  __device__ void run() {
    const ChoreWorker<T, kWidth, Engine::kIsPlain, true> helper(p_, launch_, chores_);
    for (;; ++job_) {
      shared().own_ring.wait_until_filled(job_);
      const Job::Kind kind = job().kind;
      if (kind == Job::Kind::finish) break;
      if (kind == Job::Kind::band) {
        differentiate_band();
      } else {
        const unsigned end = (job().head + 1) * chores_.strips_per_head;
        shared().own_ring.release(job_);
        helper.prepare(end, false);
      }
    }
    report();
    helper.finish();
  }

 private:
  /// So many columns of the own keys, and of the values, stay in registers.
  static constexpr int kHeldKeys = kWidth == 128 ? 32 : 64, kHeldValues = kWidth == 64 ? 64 : 0;
  static constexpr unsigned kNone = ~0U;

  /// The step whose score gradients wait in shared memory.
  struct Waiting {
    unsigned strip = kNone;           ///< This warp's, of the sums.
    int key_groups[kKeyGroups] = {};  ///< A group without the tile leaves zeros, which must not meet a NaN in its keys.
  };

  /// The left operands that the products of plain scores take from registers.
  struct Held {
    uint32_t halves[4], words[(kHeldKeys + kHeldValues) / 4];
  };

  __device__ static auto& shared() { return Engine::shared(); }
  __device__ const Job& job() const { return shared().jobs[job_ % Engine::kJobs]; }
  __device__ auto& own(int group, int which) const { return shared().own[job_ % Engine::kOwnSlots][group][which]; }
  __device__ int group() const { return warp_ / 4; }
  __device__ Band<64> own_band() const {
    Band<64> band = job().band;
    band.warp = warp_;
    return band;
  }

  __device__ void differentiate_band() {
    const Band<64> band = own_band();
    TileScores<Engine, kVariant, kTerm> maths(p_, launch_, band);
    Fragment<kWidth> k_grad{}, v_grad{};
    const Held held = Engine::kIsPlain ? hold() : Held{};
    const bool has_tops = Engine::kIsPlain && __shfl_sync(kWholeWarp, job().has_tops, 0);
    const unsigned first_strip = job().head * chores_.strips_per_head + warp_ % 4;
    Waiting waiting;
    const unsigned end = turn_ + __shfl_sync(kWholeWarp, band.count, 0);
    for (; turn_ != end; ++turn_) {
      const int stage = turn_ % Engine::kStages;
      shared().streamed_ring.wait_until_filled(turn_);
      const Step step = shared().steps[stage];
      const int number = __shfl_sync(kWholeWarp, group() == 0 ? step.mask_numbers[0] : step.mask_numbers[1], 0);
      auto& streamed = shared().streamed[stage];
      if (number == kAbsentTile) {
        with_q_grad(waiting, [&](auto& start_q_grad, auto& stage_q_grad, auto& hand_over) {
          start_q_grad();
          share({});
          Engine::wait();
          stage_q_grad();
          hand_over();
        });
      } else {
        const TileMask<64> mask(launch_.lists, band, number);
        Fragment<64> scores{}, slopes{};
        const auto& records = shared().records[stage];
        if constexpr (Engine::kIsPlain) {
          Engine::start_with_sums(scores, held.halves, records->to_scores, sizeof(Addends));
          Engine::template go_on_multiplying<kHeldKeys>(scores, held.words, own(group(), 0), streamed[0], !has_tops);
          Engine::start_with_sums(slopes, held.halves, records->to_slopes, sizeof(Addends));
          Engine::template go_on_multiplying<kHeldValues>(slopes, held.words + kHeldKeys / 4, own(group(), 1),
                                                          streamed[1], true);
          Engine::template wait<1>(scores);
          maths.template adjust<false>(scores, step.left, mask);
          if (has_tops) shift_scores(scores, records);
          scores.for_each([&](float& x, int, int, int) { x = fast_exp2(x * maths.to_log2); });
          Engine::wait(slopes, scores);
          slopes.for_each([&](float& x, int, int, int i) { x *= scores[i]; });
        } else {
          Engine::multiply(scores, own(group(), 0), streamed[0]);
          Engine::multiply(slopes, own(group(), 1), streamed[1]);
          maths.prefetch(step.left), maths.share_out_positions(step.left);
          maths.differentiate_tile(scores, slopes, step.left, mask, ColumnRecords<64>{records},
                                   [&](int half, int) { return band.row(half); });
        }
        const Rounded<T, 64> weights(scores), score_grads(slopes);
        with_q_grad(waiting, [&](auto& start_q_grad, auto& stage_q_grad, auto& hand_over) {
          start_q_grad();
          share(score_grads);
          Engine::add_product(k_grad, score_grads, streamed[0]);
          Engine::add_product(v_grad, weights, streamed[1]);
          Engine::template wait<2>();
          stage_q_grad();
          hand_over();
          Engine::wait(k_grad, v_grad);
        });
      }
      shared().streamed_ring.release(turn_);
      waiting = {first_strip + step.left / kStripRows,
                 {step.mask_numbers[0] == kAbsentTile, step.mask_numbers[1] != kAbsentTile}};
    }
    // If only wgmma reads them, ptxas 13.0 can give away these registers inside the loop. This never runs.
    if (Engine::kIsPlain && blockDim.y != 1) {
      for (const uint32_t word : held.halves) shared().halves[0] = word;
      for (const uint32_t word : held.words) shared().halves[0] = word;
    }

    Fragment<64> q_grad{};
    if (waiting.strip != kNone) wait_for_score_grads();
    const bool has_panel = waiting.strip != kNone && panel() < Engine::kPanels;
    if (has_panel) start_q_grad(q_grad, waiting), Engine::wait(q_grad);
    shared().own_ring.release(job_);
    if (has_panel) stage_q_grad(q_grad, waiting), fence(), send_q_grad(waiting);
    maths.hand_in_sums();
    const Band<64> again = own_band();  // Its head would take registers in the loop.
    store(again, p_.v_grad, v_grad, maths.dropout_scale());
    store(again, p_.k_grad, k_grad, p_.rule.scale.narrow);
    report();
    unreported_ = job().head;
  }

  __device__ Held hold() const {
    Held held;
    for (int i = 0; i < 4; ++i) held.halves[i] = shared().halves[i];
#pragma unroll
    for (int column = 0; column < kHeldKeys + kHeldValues; column += 16) {
      uint32_t* to = held.words + column / 4;
      cute::SM75_U32x4_LDSM_N::copy(own(group(), column / kHeldKeys)[0].for_lane(column % kHeldKeys), to[0], to[1],
                                    to[2], to[3]);
    }
    return held;
  }

  /// The rows pass through the free panel of score gradients, so that each store fills whole lines of the cache.
  /// They are streaming stores, which leave that cache to the queries and their sums.
  __device__ void store(const Band<64>& band, const Heads& to, Fragment<kWidth>& rows, float factor) const {
    Head head = band.head;
    if (launch_.folds > 1) head.query = static_cast<unsigned>(head.query) / static_cast<unsigned>(launch_.folds);
    rows.for_each([&](float& x, int, int, int) { x *= factor; });
    watch(p_, rows.values);
    const Rounded<T, kWidth> rounded(rows);
    auto& panel = shared().score_grads[turn_ % 2][group()];
    const int pack = threadIdx.x % 8, first = warp_ * 16 + threadIdx.x % kWarp / 8;
    T* own = to.row<T>(head, 0) + pack * 8;
    int indices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot = band.top + first + 4 * i;
      indices[i] = p_.keys.row(slot, to.rows);
    }
#pragma unroll
    for (int left = 0; left < kWidth; left += 64) {
#pragma unroll
      for (int column = left; column < min(left + 64, kWidth); column += 16) {
        const uint32_t* from = rounded.words + column / 4;
        cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3], panel.for_lane(column - left));
      }
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 16; step += 4) {
        const int row = (first + step) % 64;
        const uint4 words = reinterpret_cast<const uint4&>(panel.packs[row][pack ^ row % 8]);
        if (indices[step / 4] >= 0 && left + pack * 8 < to.width)
          __stcs(reinterpret_cast<uint4*>(own + indices[step / 4] * to.row_stride + left), words);
      }
      __syncwarp();
    }
  }

  /// The groups take the panels of q's gradient in turn.
  __device__ int panel() const { return (turn_ + group()) % 2; }
  __device__ void wait_for_score_grads() const { cute::wait_barrier(shared().has_score_grads, (turn_ - 1) % 2); }

  /// Calls body(start, stage, hand over) with what is to be done for the waiting step, which may be nothing. The body
  /// is compiled twice, since ptxas makes each product wait for the one before if a branch ends while one runs.
  template <class Body>
  __device__ void with_q_grad(const Waiting& waiting, const Body& body) {
    if (waiting.strip != kNone) wait_for_score_grads();
    const auto hand_over = [&] {
      fence();
      if (threadIdx.x % kWarp == 0) cute::arrive_barrier(shared().has_score_grads);
    };
    if (waiting.strip != kNone && panel() < Engine::kPanels) {
      Fragment<64> q_grad{};
      const auto start = [&] { start_q_grad(q_grad, waiting); };
      const auto stage = [&] { Engine::pin(q_grad), stage_q_grad(q_grad, waiting); };
      const auto send = [&] { hand_over(), send_q_grad(waiting); };
      body(start, stage, send);
    } else {
      const auto nothing = [] {};
      body(nothing, nothing, hand_over);
    }
  }

  /// Shows what this warp has stored to the tensor cores and the copy engine.
  __device__ static void fence() { cute::tma_store_fence(), __syncwarp(); }

  __device__ void share(const Rounded<T, 64>& score_grads) const {
#pragma unroll
    for (int column = 0; column < 64; column += 16) {
      const uint32_t* from = score_grads.words + column / 4;
      cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3],
                                    shared().score_grads[turn_ % 2][group()].for_lane(column));
    }
  }

  __device__ void start_q_grad(Fragment<64>& q_grad, const Waiting& waiting) const {
    const int own_panel = Engine::kPanels == 1 ? 0 : panel();
    const auto keys = [&](int group) {
      return &own(__shfl_sync(kWholeWarp, waiting.key_groups[group], 0), 0)[own_panel];
    };
    Engine::multiply_transposed(q_grad, shared().score_grads[(turn_ - 1) % 2], {keys(0), keys(1)});
  }

  __device__ int first_word() const { return Engine::kPanels == 1 ? 0 : 8 * panel(); }
  __device__ float4* sums_of(const Waiting& waiting) const {
    return chores_.sums + (int64_t{waiting.strip} * (kWidth / 8) + first_word()) * kWarp;
  }

  __device__ void stage_q_grad(const Fragment<64>& q_grad, const Waiting& waiting) {
    const int lane = threadIdx.x % kWarp;
    report();
    cute::tma_store_wait<0>(), __syncwarp();
#pragma unroll
    for (int word = 0; word < 8; ++word) {
      const float* four = q_grad.values + 4 * word;
      if (word < Engine::kStagedWords) {
        shared().q_grads[warp_][word][lane] = {four[0], four[1], four[2], four[3]};
      } else if (kWidth != 96 || first_word() == 0) {
        asm volatile(
            "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums_of(waiting) + word * kWarp + lane),
            "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
      }
    }
  }

  __device__ void send_q_grad(const Waiting& waiting) const {
    auto& staged = shared().q_grads[warp_];
    if (threadIdx.x % kWarp != 0) return;
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums_of(waiting)),
                 "r"(cute::cast_smem_ptr_to_uint(staged)),
                 "r"(min(kWidth / 8 - first_word(), Engine::kStagedWords) * int{sizeof(staged[0])})
                 : "memory");
    cute::tma_store_arrive();
  }

  /// It comes as late as the next band's first addition, so that it need not wait for the last.
  __device__ void report() {
    if (unreported_ == kNone) return;
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    chores_.progress->of_head(std::exchange(unreported_, unsigned{kNone})).reports.publish();
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Chores& chores_;
  const int warp_;
  unsigned job_ = 0, turn_ = 0, unreported_ = kNone;
};

template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
__global__ void __launch_bounds__(kBlockThreads, 1)
    one_pass_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                    const __grid_constant__ typename Engine::Sources sources, const __grid_constant__ Chores chores) {
  if (threadIdx.x == 0) {
    auto& shared = Engine::shared();
    shared.own_ring.initialize(), shared.streamed_ring.initialize();
    for (int i = 0; i < 4; ++i) shared.halves[i] = Engine::kHalves;
    cute::initialize_barrier(shared.has_score_grads, kKeyWarps);
    cute::tma_store_fence();  // Shows the barriers to the copy engine.
  }
  __syncthreads();
  const int warp = own_warp();
  if (warp < kKeyWarps) {
    cutlass::arch::warpgroup_reg_alloc<Engine::kKeyRegisters>();
    KeyWorker<Engine, kVariant, kTerm>(problem, launch, chores).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Engine::kOtherRegisters>();
    if (warp == kKeyWarps) return Loader<Engine>(problem, launch, sources, chores).run();
    const ChoreWorker<typename Engine::Element, Engine::kWidth, Engine::kIsPlain, Engine::kWidth == 64> worker(
        problem, launch, chores);
    if (warp < kKeyWarps + 3) worker.prepare(chores.strips, true);
    worker.finish();
  }
}

template <class T, int kWidth, Variant kVariant>
void run_variant(const AttentionProblem& problem, const TileLaunch& work, const Chores& chores) {
  using Engine = OnePassEngine<T, kWidth, kVariant == Variant::plain>;
  static_assert(sizeof(typename Engine::Shared) <= 227 << 10);
  const Grid grid(multiprocessor_count(), kBlockThreads, sizeof(typename Engine::Shared));
  const auto run_for = [&]<Terms kTerm>() {
    launch_attention(one_pass_kernel<Engine, kVariant, kTerm>, grid, {}, problem, work, typename Engine::Sources(work),
                     chores);
  };
  if constexpr (!is_compiled(kVariant))
    static_cast<void>(run_for);
  else if constexpr (kVariant == Variant::computed)
    with_term(problem.rule, run_for);
  else
    run_for.template operator()<Terms::any>();
}

template <class T, int kWidth, Variant... kVariants>
void run(const AttentionProblem& problem, TileLaunch work) {
  const auto per_head = static_cast<unsigned>(work.folds * work.padded_queries / kStripRows);
  const Buffer sums({work.heads, per_head, kStripRows, kWidth}, DType::f32, device());
  const Buffer progress = Buffer::zeros(
      {static_cast<int64_t>(sizeof(Progress) + work.heads * sizeof(Progress::OfHead))}, DType::u8, device());
  const Buffer records({problem.head_count, work.padded_queries / kStripRows,
                        work.variant == Variant::plain ? 2 * sizeof(Addends) : sizeof(RecordStrip)},
                       DType::u8, device());
  work.records = elements<RecordStrip>(records);
  const Chores chores{elements<Progress>(progress),
                      elements<float4>(sums),
                      elements<Addends>(records),
                      work.heads * per_head,
                      per_head,
                      static_cast<unsigned>(work.lists.bands) * kKeyWarps,
                      static_cast<unsigned>(multiprocessor_count())};
  ((work.variant == kVariants ? run_variant<T, kWidth, kVariants>(problem, work, chores) : void()), ...);
}

}  // namespace one_pass

void launch_one_pass(const AttentionProblem& problem, const TileLaunch& work) {
  using enum Variant;
  using one_pass::run;
  const int64_t width = std::max(problem.q.width, problem.v.width);
  with_half_type(problem.dtype, [&]<class T>() {
    if (width <= 64) return run<T, 64, plain, computed, general>(problem, work);
    if (width <= 96 && work.variant == plain) return run<T, 96, plain>(problem, work);
    run<T, 128, plain, computed, general>(problem, work);
  });
}

}  // namespace lacuna::detail::cuda
