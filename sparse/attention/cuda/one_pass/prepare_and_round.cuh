#pragma once

#include <cuda/atomic>

#include "lacuna/sparse/attention/cuda/one_pass/records_as_factors.cuh"

// What the one-pass kernel does to each query before and after its products.
//
// It prepares the query's record and clears the float32 sums of its gradient, and in the end it rounds those sums. Both
// only move memory, so spare warps do them for the next heads and the last ones while the products run. A warp takes a
// strip of 16 queries at a time. All work is handed out in order by counters, and waits only for work that a running
// block has taken, so the blocks need not all run at once.

namespace lacuna::detail::cuda {

inline constexpr unsigned kPause = 400;  ///< Nanoseconds between looks at a counter.

/// One that the whole GPU shares.
struct Counter {
  __device__ unsigned peek() { return shared().load(::cuda::memory_order_relaxed); }
  /// A whole warp takes one number.
  __device__ unsigned take() { return __shfl_sync(kWholeWarp, threadIdx.x % kWarp == 0 ? atomicAdd(&value, 1) : 0, 0); }
  /// A whole warp adds 1, and whoever sees that sees what the warp wrote before its last __syncwarp. With a branch or a
  /// __syncwarp here, ptxas stops trusting the warps to keep in step, which slows the whole kernel by 5%.
  __device__ void publish() {
    asm volatile("{ .reg .pred leads; setp.eq.u32 leads, %1, 0; @leads red.release.gpu.global.add.u32 [%0], 1; }"
                 :
                 : "l"(&value), "r"(threadIdx.x % kWarp)
                 : "memory");
  }
  /// Likewise without a branch.
  __device__ void set_if(bool is_wanted) {
    asm volatile("{ .reg .pred sets; setp.ne.u32 sets, %1, 0; @sets st.relaxed.gpu.global.u32 [%0], %1; }"
                 :
                 : "l"(&value), "r"(unsigned{is_wanted})
                 : "memory");
  }
  __device__ bool has_reached(unsigned count) { return shared().load(::cuda::memory_order_acquire) >= count; }
  __device__ void wait_for(unsigned count) {
    while (!has_reached(count)) {
      while (peek() < count) __nanosleep(kPause);
    }
  }

  __device__ ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device> shared() {
    return ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device>(value);
  }

  unsigned value;
};

/// It starts as zeros. The heads' counters follow it.
struct Progress {
  struct OfHead {
    Counter prepared_strips;
    Counter has_tops;
    Counter reports;  ///< Each warp that has keys makes one for each band, once its additions are complete.
  };

  __device__ OfHead& of_head(unsigned head) { return reinterpret_cast<OfHead*>(this + 1)[head]; }

  alignas(128) Counter bands;
  alignas(128) Counter strips_to_prepare;
  alignas(128) Counter strips_to_finish;
};

/// Heads are counted within the launch, and those of one fold count as one.
struct Chores {
  Progress* progress;
  /// They lie as the registers hold them: [strips, width / 8, lanes].
  float4* sums;
  Addends* addends;  ///< [strips, 2]. Plain scores have these in place of the records.
  unsigned strips, strips_per_head, reports_per_head;
  unsigned lead;  ///< A head is prepared so many bands ahead: soon enough, but not so soon that it leaves the cache.
};

/// A warp with few registers has few loads in flight.
template <class T, int kWidth, bool kIsPlain, bool kHasRegisters>
class ChoreWorker {
 public:
  __device__ ChoreWorker(const AttentionProblem& problem, const TileLaunch& launch, const Chores& chores)
      : p_(problem), launch_(launch), chores_(chores) {}

  /// Goes on until the strips before `end` have been taken.
  __device__ void prepare(unsigned end, bool keeps_pace) const {
    Progress& progress = *chores_.progress;
    for (unsigned strip = 0; strip < end;) {
      strip = progress.strips_to_prepare.take();
      if (strip >= chores_.strips) return;
      const unsigned head = strip / chores_.strips_per_head,
                     first_band = min(head - head % launch_.heads_per_set, launch_.last_set) *
                                  static_cast<unsigned>(launch_.lists.bands);
      while (keeps_pace && progress.bands.peek() + chores_.lead < first_band) __nanosleep(kPause);
      prepare_strip(strip);
      __syncwarp();
      progress.of_head(head).prepared_strips.publish();
    }
  }

  __device__ void finish() const {
    Progress& progress = *chores_.progress;
    for (unsigned strip; (strip = progress.strips_to_finish.take()) < chores_.strips;) {
      progress.of_head(strip / chores_.strips_per_head).reports.wait_for(chores_.reports_per_head);
      finish_strip(strip);
    }
  }

 private:
  static constexpr int kWords = kWidth / 8;

  __device__ std::pair<Head, int> place_of(unsigned strip) const {
    const unsigned per_head = static_cast<unsigned>(launch_.padded_queries) / kStripRows;
    return {p_.head(static_cast<unsigned>(launch_.first_head * launch_.folds + strip / per_head)),
            strip % per_head * kStripRows};
  }
  __device__ float4* sums_of(unsigned strip) const {
    return chores_.sums + int64_t{strip} * (kWords * kWarp) + threadIdx.x % kWarp;
  }

  __device__ void prepare_strip(unsigned strip) const {
    constexpr int kTeam = 8, kRowsAtOnce = kWarp / kTeam, kTurns = kStripRows / kRowsAtOnce;
    const auto [head, top] = place_of(strip);
    const int lane = threadIdx.x % kWarp;
    if constexpr (!kHasRegisters) {
      const Heads& array = lane < kStripRows ? p_.out : p_.out_grad;
      const T* row = array.row<T>(head, max(p_.row_of(top + lane % kStripRows), 0));
      for (int column = 0; column < p_.v.width; column += 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
    }
    QueryRecord record{};
#pragma unroll(kHasRegisters ? kTurns : 1)
    for (int turn = 0; turn < kTurns; ++turn) {
      const QueryRecord found =
          find_record<T, kWidth, kTeam>(p_, head, p_.row_of(top + turn * kRowsAtOnce + lane / kTeam));
      if (lane % kTeam == turn) record = found;
    }
    const int row = top + lane % kTeam * kRowsAtOnce + lane / kTeam;
    if constexpr (kIsPlain) {
      if (lane % kTeam < kTurns) {
        const float to_log2 = std::numbers::log2e_v<float> * p_.rule.unit.narrow;
        chores_.addends[2 * int64_t{strip} + row / 8 % 2].set(row % 8, record, to_log2);
      }
      chores_.progress->of_head(strip / chores_.strips_per_head).has_tops.set_if(record.top != 0);
    } else {
      if (p_.dropout.drops_any()) record.dropout_key = p_.dropout.row_key(head.flat * p_.q.rows + row);
      if (lane % kTeam < kTurns) write_record(launch_, head, row, record);
    }
    if (lane % kTeam < kTurns && p_.deltas != nullptr) keep_delta(p_, head, p_.row_of(row), record.delta);
#pragma unroll
    for (int word = 0; word < kWords; ++word) sums_of(strip)[word * kWarp] = {};
  }

  __device__ void finish_strip(unsigned strip) const {
    constexpr int kColumns = kHasRegisters ? kWidth : 32;
    const auto [head, top] = place_of(strip);
    const float scale = p_.rule.scale.narrow;
#pragma unroll 1
    for (int column = 0; column < kWidth; column += kColumns) {
      Fragment<kColumns> q_grad;
#pragma unroll
      for (int word = 0; word < kColumns / 8; ++word)
        reinterpret_cast<float4*>(q_grad.values)[word] = __ldcg(sums_of(strip) + (column / 8 + word) * kWarp);
      Heads to = p_.q_grad;
      to.data = static_cast<T*>(to.data) + column, to.width -= column;
      store_rows<T>(to, head, {top + threadIdx.x % kWarp / 4, to.rows, p_.queries}, q_grad, {scale, scale});
      watch(p_, q_grad.values);
    }
    // The sums need never be written from the cache to memory.
    __syncwarp();
    for (int line = threadIdx.x % kWarp; line < kWords * 4; line += kWarp)
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(chores_.sums + int64_t{strip} * (kWords * kWarp) + line * 8)
                   : "memory");
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Chores& chores_;
};

}  // namespace lacuna::detail::cuda
