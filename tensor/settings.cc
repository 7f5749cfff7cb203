#include "lacuna/tensor/settings.h"

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/instruction_set.h"
#include "lacuna/tensor/detail/rerun.h"

namespace lacuna {
namespace {

constexpr int kMostThreads = 1024;

std::atomic<bool> deterministic{false};
std::atomic<bool> tf32{false};

std::atomic<int>& threads() {
  static std::atomic<int> count{std::min(omp_get_max_threads(), kMostThreads)};
  return count;
}

}  // namespace

void set_num_threads(int count) {
  detail::require(count >= 1 && count <= kMostThreads, "set_num_threads: count must be from 1 to ", kMostThreads,
                  ", not ", count);
  threads() = count;
}

int num_threads() {
  const detail::Rerun* rerun = detail::Rerun::current();
  return rerun != nullptr ? rerun->threads : threads().load();
}

detail::InstructionSet& detail::instruction_set() {
  static InstructionSet best = [] {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (!__builtin_cpu_supports("avx512bf16")) return InstructionSet::avx512;
      return __builtin_cpu_supports("amx-bf16") ? InstructionSet::amx : InstructionSet::avx512_bf16;
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))
      return InstructionSet::avx2;
#endif
    return InstructionSet::baseline;
  }();
  return best;
}

DType fastest_dtype(Device device) { return device.is_cuda() || detail::multiplies_bf16() ? DType::bf16 : DType::f32; }

void set_deterministic(bool on) { deterministic = on; }
bool is_deterministic() { return deterministic; }

void set_allow_tf32(bool on) { tf32 = on; }
bool allow_tf32() { return tf32; }

}  // namespace lacuna
