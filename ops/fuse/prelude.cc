#include "lacuna/ops/fuse/kernel.h"

namespace lacuna::detail::fusion {

#define LACUNA_FUNCTION(name, expression) \
  LACUNA_TEXT(template <class N> __device__ N name##_of(N a, N b = 0, N c = 0) { return expression; })

const char* name_of(Formula formula) {
#define LACUNA_NAME(name, expression) #name,
  static constexpr const char* kNames[] = {LACUNA_EXACT_FORMULAS(LACUNA_NAME) LACUNA_REAL_FORMULAS(LACUNA_NAME)};
#undef LACUNA_NAME
  return kNames[static_cast<int>(formula)];
}

const char* name_of(Combine how) { return how == Combine::sum ? "Sum" : how == Combine::max ? "Max" : "Min"; }

// It includes nothing, since NVRTC would take far longer over CUDA's headers than over a kernel.
const char* prelude() {
  return LACUNA_TEXT(LACUNA_GPU_FUNCTIONS) LACUNA_EXACT_FORMULAS(LACUNA_FUNCTION)
      LACUNA_REAL_FORMULAS(LACUNA_FUNCTION) R"(
#define EACH _Pragma("unroll") for (int j = 0; j < kLanes; ++j)

using f64 = double;
using f32 = float;
using i64 = long long;
using u64 = unsigned long long;
using i32 = int;
using u8 = unsigned char;
using boolean = bool;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

template <class T> __device__ T widen(T x) { return x; }
__device__ f32 widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ f32 widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
__device__ f32 round_to_bf16(f32 x) {
  unsigned y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(x), "f"(0.0f));
  return __uint_as_float(y);
}
__device__ f16 round_to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kWhole = kSame<T, i64> || kSame<T, i32> || kSame<T, u8>;
template <class T> constexpr i64 kHighest = kSame<T, u8> ? 255 : kSame<T, i32> ? 0x7fffffff : 0x7fffffffffffffff;
template <class T> constexpr i64 kLowest = kSame<T, u8> ? 0 : -kHighest<T> - 1;

// Floats saturate at the limits of a type of whole numbers, and NaN gives 0.
template <class T, class N> __device__ T cast(N x) {
  if constexpr (kSame<T, bf16>) return {(unsigned short)(__float_as_uint(round_to_bf16(x)) >> 16)};
  else if constexpr (kSame<T, f16>) return round_to_f16(x);
  else if constexpr (kWhole<T> && !kWhole<N>)
    return x >= (N)kHighest<T> ? kHighest<T> : x > (N)kLowest<T> ? (T)x : x < 0 ? kLowest<T> : 0;
  else return (T)x;
}

template <class T, class N> __device__ auto rounded(N x) {
  if constexpr (kSame<T, bf16>) return round_to_bf16(x);
  else return widen(cast<T>(x));
}

// A thread's elements of one array, as the words in which they move.
template <int kBytes> struct alignas(kBytes) Word { unsigned parts[kBytes / 4]; };
template <class T> union Pack {
  static constexpr int kWordBytes = sizeof(T) * kLanes < 16 ? 8 : 16, kWords = sizeof(T) * kLanes / kWordBytes;
  Word<kWordBytes> words[kWords];
  T elements[kLanes];
};

template <bool kPacked, class N, class T, class Wanted>
__device__ __forceinline__ void load(N (&to)[kLanes], const T* from, i64 stride, Wanted is_wanted) {
  bool is_whole = kPacked;
  EACH is_whole = is_whole && is_wanted(j);
  Pack<T> pack = {};
  if (is_whole) {
    _Pragma("unroll") for (int i = 0; i < pack.kWords; ++i) pack.words[i] = ((const Word<Pack<T>::kWordBytes>*)from)[i];
  }
  EACH to[j] = widen(pack.elements[j]);
  if (!is_whole) EACH if (is_wanted(j)) to[j] = widen(from[j * kApart * stride]);
}

// The compiler would split a plain store into pieces.
__device__ void put(Word<8>* to, Word<8> x) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" :: "l"(to), "r"(x.parts[0]), "r"(x.parts[1]));
}
__device__ void put(Word<16>* to, Word<16> x) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(to), "r"(x.parts[0]), "r"(x.parts[1]), "r"(x.parts[2]), "r"(x.parts[3]));
}

template <bool kPacked, class T, class N>
__device__ __forceinline__ void store(T* to, const N (&from)[kLanes], const bool (&live)[kLanes]) {
  Pack<T> pack;
  EACH pack.elements[j] = cast<T>(from[j]);
  if (kPacked && live[kLanes - 1]) {
    _Pragma("unroll") for (int i = 0; i < pack.kWords; ++i) put((Word<Pack<T>::kWordBytes>*)to + i, pack.words[i]);
  } else {
    EACH if (live[j]) to[j * kApart] = pack.elements[j];
  }
}

enum How { Sum, Max, Min };
template <How kHow, class N> __device__ N start() {
  if (kWhole<N>) return kHow == Sum ? 0 : kHow == Max ? kLowest<i64> : kHighest<i64>;
  return __uint_as_float(kHow == Sum ? 0 : kHow == Max ? 0xff800000 : 0x7f800000);
}
template <How kHow, class N> __device__ N combine(N a, N b) {
  return kHow == Sum ? a + b : kHow == Max ? maximum_of(a, b) : minimum_of(a, b);
}

// Combines the live columns of a team, and gives each of its threads the result. All of the block must call it.
template <How kHow, class N> __device__ __forceinline__ N reduce(const N (&terms)[kLanes], const bool (&live)[kLanes]) {
  N x = start<kHow, N>();
  EACH if (live[j]) x = combine<kHow>(x, terms[j]);
  _Pragma("unroll") for (int distance = (kTeam < 32 ? kTeam : 32) / 2; distance > 0; distance /= 2)
    x = combine<kHow>(x, __shfl_xor_sync(0xffffffff, x, distance));
  if constexpr (kTeam > 32) {
    __shared__ N of_warp[32];
    __syncthreads();  // The last call's results have been read.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warp[0];
    _Pragma("unroll") for (int warp = 1; warp < kTeam / 32; ++warp) x = combine<kHow>(x, of_warp[warp]);
  }
  return x;
}

// A kernel is set up while the one before it still runs. No pointer is __restrict__, or a load could move above this.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Sets `rest` to the quotient and returns the remainder. A 64-bit division takes five times the instructions.
__device__ __forceinline__ i64 take_digit(i64& rest, i64 base) {
  const i64 whole = rest;
  rest = ((whole | base) >> 32) == 0 ? (unsigned)whole / (unsigned)base : whole / base;
  return whole - rest * base;
}

__device__ __forceinline__ bool check(i64 index, i64 bound, i64 op, i64* report) {
  if ((u64)index < (u64)bound) return true;
  report[0] = index, report[1] = bound, report[2] = op;
  return false;
}
)";
}

}  // namespace lacuna::detail::fusion
