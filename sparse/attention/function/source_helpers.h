#pragma once

#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/sparse/attention/function/source.h"

namespace lacuna::detail {

// What the source of every function begins with.
// The loads are not volatile, so the compiler shares one among all the pairs of a row or of a column.
inline constexpr const char* kSourceHelpers = LACUNA_TEXT(LACUNA_LINKED_PAIR) R"(
#define INLINE __device__ __forceinline__
#define ENTRY extern "C" __device__ __inline_hint__
extern "C" __device__ void linked_add_exactly(i64* bins, i64 stride, double x, bool is_wide);
template <class T> INLINE T word(const u64* words, int i) { return *(const T*)(words + i); }
INLINE f32 get(const f32* p) { f32 x; asm("ld.global.nc.f32 %0, [%1];" : "=f"(x) : "l"(p)); return x; }
INLINE f64 get(const f64* p) { f64 x; asm("ld.global.nc.f64 %0, [%1];" : "=d"(x) : "l"(p)); return x; }
INLINE i64 get(const i64* p) { i64 x; asm("ld.global.nc.s64 %0, [%1];" : "=l"(x) : "l"(p)); return x; }
INLINE i32 token(const i32* p) { i32 x; asm("ld.global.nc.s32 %0, [%1];" : "=r"(x) : "l"(p)); return max(x, 0); }
INLINE f32 get_one_of_two(const f32* p, int step, bool aligned) {
  if (!aligned) return get(p + step);
  f32 x, y;
  asm("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(x), "=f"(y) : "l"(p + (step & ~1)));
  return step & 1 ? y : x;
}
INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L1 [%0];" :: "l"(p)); }
INLINE int small_whole(f32 x) { return __float_as_int(x + 12582912.0f) - 0x4b400000; }
INLINE f32 quick_relu(f32 x) { asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x)); return x; }
INLINE f32 either(bool test, f32 yes, f32 no) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }" : "+f"(yes) : "f"(no), "r"((unsigned)test));
  return yes;
}
INLINE f32 roughly_over(f32 x, f32 y) { asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
INLINE f32 refined(f32 x, f32 step) { return either(fabsf(step) < fabsf(x), x + step, x); }
INLINE f32 over(f32 x, f32 y) { const f32 q = roughly_over(x, y); return refined(q, roughly_over(fmaf(-q, y, x), y)); }
INLINE f32 times_over(f32 x, f32 y, f32 z) {
  return either((x * x - 1) * (z * z - 1) > 0, either(y == 0, 0, y * roughly_over(x, z)), roughly_over(x * y, z));
}
INLINE f32 root(f32 x) {
  f32 r;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(x));
  return refined(r, roughly_over(fmaf(-r, r, x), 2 * r));
}
INLINE f32 power(f32 x, f32 y) {
  const f32 size = either((y == 0) | (fabsf(x) == 1), 1, exp2f(y * log2f(fabsf(x))));
  return either(y != rintf(y), either((x < 0) & !isinf(x), __int_as_float(0x7fffffff), size),
                either(0.5f * y != rintf(0.5f * y), copysignf(size, x), size));
}
INLINE f32 half_turns(f32 x) { const f64 turns = x * 0.15915494309189535; return 2 * (turns - rint(turns)); }
#define QUICK(name, op) INLINE f32 name(f32 x) { asm(op " %0, %0;" : "+f"(x)); return x; }
QUICK(quick_sqrt, "sqrt.approx.ftz.f32") QUICK(quick_rsqrt, "rsqrt.approx.ftz.f32") QUICK(quick_tanh, "tanh.approx.f32")
QUICK(quick_exp2, "ex2.approx.ftz.f32") QUICK(quick_log2, "lg2.approx.ftz.f32") QUICK(inverse, "rcp.approx.ftz.f32")

template <class N> INLINE N checked(N index, N size, const LinkedPair& at, const u64* words) {
  const bool fits = index >= 0 && index < size;
  if (!kIsBackward && at.checks && !fits && at.exists) check((i64)index, (i64)size, words[0], word<i64*>(words, 1));
  return fits ? index : 0;
}

template <class T> INLINE T sum_over(T x, int lanes) {
  _Pragma("unroll") for (int distance = 16; distance > 0; distance /= 2)
    if (lanes & distance) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

// One of the copies of a table's gradient, or else its exact bins.
template <class T, bool kIsExact> struct Gradient {
  INLINE T* own() const {
    T* copy = (T*)sums + (blockIdx.x & last_copy) * size;
    asm("" : "+l"(copy));  // Or the compiler would find it again for each element.
    __builtin_assume(__isGlobal(copy));
    return copy;
  }
  INLINE void add(i64 at, T x) const {
    if (x == 0) return;
    if (kIsExact) return linked_add_exactly((i64*)sums + at, size, x, sizeof(T) == 8);
    atomicAdd(own() + at, x);
  }
  template <int kChannels> INLINE void add_channels(i64 at, const T* x, int column) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (!kIsExact && sizeof(T) == 4 && kChannels % 4 == 0 && kLanes % 4 == 0) {
      EACH if (j % 4 == 0 && column + j < kChannels)
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :: "l"(own() + at + column + j), "f"(x[j]), "f"(x[j + 1]), "f"(x[j + 2]), "f"(x[j + 3]));
      return;
    }
#endif
    EACH if (column + j < kChannels) add(at + column + j, x[j]);
  }
  void* sums;
  i64 size;
  unsigned last_copy;
};

// Neighbouring pairs often read the same element, so their terms are summed before they go to memory.
template <class T, class Position> struct Run {
  // Returns what is due to memory, which is 0 if the run goes on.
  INLINE Run go_on(Run next) {
    const bool ends = next.at != at;
    const Run ended{at, ends ? sum : 0};
    at = next.at, sum = (ends ? 0 : sum) + next.sum;
    return ended;
  }
  template <class To> INLINE void add(const To& to, Run next) {
    const Run ended = go_on(next);
    to.add(ended.at, ended.sum);
  }
  Position at;
  T sum;
};

// A table by offset has one element for a diagonal, so in the order 2, 0, 6, 4 every other step is likely to end a run.
// Each addition takes a branch, so the four unlikely ones are behind a further one.
template <class To, class Run> INLINE void add_square(const To& to, const Run* square, Run& even, Run& odd) {
  Run ended[8];
  _Pragma("unroll") for (int turn = 0; turn < 8; ++turn) ended[turn] = (turn % 2 ? odd : even).go_on(square[turn ^ 2]);
  const auto add = [&](int first) {
    _Pragma("unroll") for (int i = first; i < 8; i += i % 2 ? 3 : 1) to.add(ended[i].at, ended[i].sum);
  };
  add(2);
  if ((ended[0].sum != 0) | (ended[1].sum != 0) | (ended[4].sum != 0) | (ended[5].sum != 0)) add(0);
}
)";

}  // namespace lacuna::detail
