// The backward pass on Hopper in five products for each tile, where two passes take seven.
//
// A block has 128 keys. Two groups of warps do the pass over the keys, and leave each tile's score gradients in shared
// memory. A third loads for them, multiplies those gradients by the keys, and adds the result to q's gradient in
// float32. Blocks add in any order, so the last bits vary from run to run.

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "lacuna/sparse/attention/cuda/tile_passes.cuh"
#include "lacuna/sparse/attention/cuda/wgmma.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kTile = 64, kGroupThreads = 4 * kWarp, kKeyGroups = 2, kBlockThreads = (kKeyGroups + 1) * kGroupThreads;

/// The sums lie as the registers hold them, [B * H, tiles of queries, width / 8, threads], so that a warp's additions
/// fill whole lines of the cache.
template <int kWidth>
__device__ float4* own_sums(float4* sums, int64_t tile) {
  return sums + tile * (kWidth / 8 * kGroupThreads) + threadIdx.x % kGroupThreads;
}

template <class T, int kColumns, Variant kVariant>
class OnePassEngine : public Wgmma<T, kColumns> {
  using Ops = Wgmma<T, kColumns>;
  using Matrix = typename Ops::Matrix;
  static constexpr int kStages = 3;

 public:
  using Element = T;
  using Sources = TileSources<2, kColumns>;
  static constexpr int kTile = 64, kWidth = kColumns;
  static constexpr TilePass kPass = TilePass::keys_and_queries;

  /// Each group starts with 168 registers for a thread, and the third gives the others what it does not need. Past
  /// width 64 they need so many that it has room for only a narrow strip of its product.
  static constexpr int kStrip = kWidth > 64 ? 32 : 64, kKeyRegisters = kWidth > 64 ? 224 : 216;

  struct Shared {
    Matrix own[kKeyGroups][2], streamed[kStages][2];
    typename Ops::Panel score_grads[kStages][kKeyGroups];
    QueryRecord records[kStages][kTile];
    std::uint64_t loaded[kStages];
  };

  // The groups with the keys, for TileWorker.

  __device__ OnePassEngine(const Sources&, const TileLaunch&, const Band<kTile>& band) : group_(band.group()) {
    if constexpr (kOwnInRegisters) {
      if (band.count > 0) cute::wait_barrier(shared().loaded[0], 0);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
#pragma unroll
        for (int column = 0; column < kWidth; column += 16) {
          std::uint32_t* to = own_[which].words + column / 4;
          cute::SM75_U32x4_LDSM_N::copy(shared().own[group_][which][0].for_lane(column), to[0], to[1], to[2], to[3]);
        }
      }
    }
  }

  /// If only wgmma reads them, ptxas 13.0 can give away the own registers inside the loop. This use, which never runs,
  /// keeps them.
  __device__ ~OnePassEngine() {
    if constexpr (kOwnInRegisters) {
      if (blockDim.y == 1) return;
      volatile std::uint32_t& somewhere = shared().records[0][0].dropout_key;
      for (const auto& matrix : own_) {
        for (const std::uint32_t word : matrix.words) somewhere = word;
      }
    }
  }

  __device__ void acquire(int step) {
    stage_ = step % kStages;
    cute::wait_barrier(shared().loaded[stage_], step / kStages % 2);
  }
  __device__ void refill(int /*step*/) const {}
  __device__ void skip(int /*step*/) const { hand_over(); }

  __device__ void multiply_own(Fragment<kTile>& out, int which) const {
    if constexpr (kOwnInRegisters)
      Ops::multiply(out, own_[which], shared().streamed[stage_][which]);
    else
      Ops::multiply(out, shared().own[group_][which], shared().streamed[stage_][which]);
  }
  __device__ void add_product(Fragment<kWidth>& out, const Rounded<T, kTile>& left, int which) const {
    Ops::add_product(out, left, shared().streamed[stage_][which]);
  }
  __device__ const QueryRecord* records() const { return shared().records[stage_]; }

  __device__ void share(const Rounded<T, kTile>& score_grads) const {
#pragma unroll
    for (int column = 0; column < kTile; column += 16) {
      const std::uint32_t* from = score_grads.words + column / 4;
      cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3],
                                    shared().score_grads[stage_][group_].for_lane(column));
    }
    cute::tma_store_fence();  // Shows them to the tensor cores.
    hand_over();
  }

  // The third group.

  __device__ static void start(const Sources& sources, const TileLaunch& launch, const Band<kTile>& band) {
    for (std::uint64_t& barrier : shared().loaded) cute::initialize_barrier(barrier);
    cute::tma_store_fence();
    if (band.count == 0) return;
    for (int which = 0; which < 2; ++which) {
      for (int group = 0; group < kKeyGroups; ++group)
        Ops::load(shared().own[group][which], sources.own[which], launch.own[which], band.head,
                  band.top + group * kTile, shared().loaded[0]);
    }
    for (int step = 0; step < min(kStages, band.count); ++step) {
      const int left = band.left(step);
#pragma unroll
      for (int share = 0; share < 4; ++share) load_share(sources, launch, band, step, left, share);
    }
  }

  __device__ static void differentiate_queries(const Sources& sources, const TileLaunch& launch,
                                               const Band<kTile>& band, float4* sums) {
    sums = own_sums<kWidth>(sums, band.head.flat * (launch.padded_queries / kTile));
    if (band.count == 0) return;
    // A step is its tile of queries and each group's mask.
    const auto* steps = reinterpret_cast<const int3*>(band.steps);
    int3 next = steps[0];
    int next_left = -1;
    cute::wait_barrier(shared().loaded[0], 0);
    for (int step = 0; step < band.count; ++step) {
      const int3 listed = std::exchange(next, steps[min(step + 1, band.count - 1)]);
      const int stage = step % kStages,
                left = std::exchange(next_left, step + kStages < band.count ? band.left(step + kStages) : -1);
      float4* to = sums + int64_t{listed.x} * (kWidth / 8 * kGroupThreads);
      // Past this, every warp is done with the step before, so all of its stage is free, score gradients included.
      cutlass::arch::NamedBarrier::sync(kBlockThreads, stage);
      const auto add_strips = [&]<int kGroups>(int first) {
#pragma unroll
        for (int column = 0; column < kWidth; column += kStrip) {
          Fragment<kStrip> part;
#pragma unroll
          for (int group = 0; group < kGroups; ++group)
            Ops::multiply_transposed(part, shared().score_grads[stage][first + group], shared().own[first + group][0],
                                     column, group > 0);
          // The others wait for this group, so it loads while a product runs, and its warps share that work.
          if (column == 0 && left >= 0) {
            if (cute::elect_one_sync()) load_share(sources, launch, band, step - 1 + kStages, left, band.warp % 4);
            __syncwarp();
          }
          Ops::wait(part);
          add_fragment(to + column / 8 * kGroupThreads, kGroupThreads, part);
        }
      };
      if (listed.y != kAbsentTile && listed.z != kAbsentTile)
        add_strips.template operator()<2>(0);
      else
        add_strips.template operator()<1>(listed.y == kAbsentTile ? 1 : 0);
    }
  }

 private:
  static constexpr bool kOwnInRegisters = kWidth == 64 && kVariant == Variant::plain;

  __device__ static Shared& shared() { return Ops::template shared_as<Shared>(); }

  /// Each stage has a barrier of its own, at which the third group waits.
  __device__ void hand_over() const { cutlass::arch::NamedBarrier::arrive(kBlockThreads, stage_); }

  /// One of the four shares of a stage's loads. The first stage's barrier also waits for the own matrices.
  __device__ static void load_share(const Sources& sources, const TileLaunch& launch, const Band<kTile>& band, int step,
                                    int left, int share) {
    Shared& to = shared();
    const int stage = step % kStages, which = share % 2, panel = share / 2;
    std::uint64_t& barrier = to.loaded[stage];
    Head head = band.head;
    const int row = launch.unfold(head, left);
    if (panel < Ops::kPanels) {
      cute::SM90_TMA_LOAD_4D::copy(&sources.streamed[which], &barrier,
                                   static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   &to.streamed[stage][which][panel], panel * Ops::kPanelWidth, row,
                                   static_cast<int>(head.query), static_cast<int>(head.batch));
    }
    if (share == 2)
      cute::set_barrier_transaction_bytes(
          barrier, sizeof(to.streamed[0]) + sizeof(to.records[0]) + (step == 0 ? sizeof(to.own) : 0));
    if (share == 3)
      cute::SM90_BULK_COPY_G2S::copy(launch.records + band.head.flat * launch.padded_queries + left, &barrier,
                                     to.records[stage], sizeof(to.records[0]));
  }

  const int group_;
  int stage_;
  Rounded<T, kWidth> own_[2];
};

template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
__global__ void __launch_bounds__(kBlockThreads, 1)
    one_pass_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                    const __grid_constant__ typename Engine::Sources sources, float4* sums) {
  const Band<kTile> band(problem, launch);
  if (threadIdx.x == 0) Engine::start(sources, launch, band);
  __syncthreads();
  if (band.group() < kKeyGroups) {
    cutlass::arch::warpgroup_reg_alloc<Engine::kKeyRegisters>();
    TileWorker<Engine, kVariant, kTerm>(problem, launch, sources).differentiate_keys();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<3 * 168 - 2 * Engine::kKeyRegisters>();
    Engine::differentiate_queries(sources, launch, band, sums);
  }
}

/// The kernels before and after the main one go backwards, so that each finds in the cache what the last one left.
__device__ int64_t tile_of_block() { return gridDim.x - 1 - blockIdx.x; }

/// The first of this thread's two queries, where a block has one tile of them.
__device__ std::pair<Head, int64_t> query_of_thread(const AttentionProblem& problem, const TileLaunch& launch) {
  int64_t head = tile_of_block();
  const int64_t tile = take_digit(head, launch.padded_queries / kTile);
  return {problem.head(head), tile * kTile + threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4};
}

template <class T, int kWidth>
__global__ void prepare_kernel(const __grid_constant__ AttentionProblem problem,
                               const __grid_constant__ TileLaunch launch, float4* sums) {
  const auto [head, row] = query_of_thread(problem, launch);
  QueryRecord records[2];
  find_records<T, kWidth>(problem, head, row, records);
  write_records(problem, launch, head, row, records);
  for (int word = 0; word < kWidth / 8; ++word) own_sums<kWidth>(sums, tile_of_block())[word * kGroupThreads] = {};
}

template <class T, int kWidth>
__global__ void finish_kernel(const __grid_constant__ AttentionProblem problem,
                              const __grid_constant__ TileLaunch launch, float4* sums) {
  Fragment<kWidth> q_grad;
#pragma unroll
  for (int word = 0; word < kWidth / 8; ++word) {
    const float4 four = __ldcs(own_sums<kWidth>(sums, tile_of_block()) + word * kGroupThreads);
    q_grad[4 * word] = four.x, q_grad[4 * word + 1] = four.y, q_grad[4 * word + 2] = four.z,
               q_grad[4 * word + 3] = four.w;
  }
  const auto [head, row] = query_of_thread(problem, launch);
  const float scale = problem.rule.scale.narrow;
  store_rows<T>(problem.q_grad, head, row, q_grad, {scale, scale});
}

template <class T, int kWidth, Variant kVariant>
void run_main(const AttentionProblem& problem, const TileLaunch& work, float4* sums) {
  using Engine = OnePassEngine<T, kWidth, kVariant>;
  const Grid grid(work.heads * work.lists.bands, kBlockThreads, sizeof(typename Engine::Shared));
  const auto run_for = [&]<Terms kTerm>() {
    launch(one_pass_kernel<Engine, kVariant, kTerm>, grid, problem, work, typename Engine::Sources(work), sums);
  };
  if constexpr (kVariant == Variant::computed)
    with_term(problem.rule, run_for);
  else
    run_for.template operator()<Terms::any>();
}

template <class T, int kWidth, Variant... kVariants>
void run(const AttentionProblem& problem, const TileLaunch& work) {
  const Buffer memory({problem.head_count, work.padded_queries, kWidth}, DType::f32, device());
  auto* sums = elements<float4>(memory);
  const Grid by_queries(problem.head_count * work.padded_queries / kTile, kGroupThreads);
  launch(prepare_kernel<T, kWidth>, by_queries, problem, work, sums);
  ((work.variant == kVariants ? run_main<T, kWidth, kVariants>(problem, work, sums) : void()), ...);
  launch(finish_kernel<T, kWidth>, by_queries, problem, work, sums);
}

}  // namespace

void launch_one_pass(const AttentionProblem& problem, const TileLaunch& work) {
  using enum Variant;
  const int64_t width = std::max(problem.q.width, problem.v.width);
  with_half_type(problem.dtype, [&]<class T>() {
    if (width <= 64) return run<T, 64, plain, computed, general>(problem, work);
    if (width <= 96 && work.variant == plain) return run<T, 96, plain>(problem, work);
    run<T, 128, plain, computed, general>(problem, work);
  });
}

}  // namespace lacuna::detail::cuda
