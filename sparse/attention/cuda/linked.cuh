#pragma once

#include <string_view>

#include "lacuna/sparse/attention/cuda/linked.h"
#include "lacuna/sparse/attention/function/program.h"
#include "lacuna/sparse/attention/function/source.h"
#include "lacuna/tensor/cuda/launch.cuh"

// How kernels call a user's functions. A file that tools/rules.bzl lists as linkable is compiled twice: with
// LACUNA_LINKED to link-time code, and then as usual, with the path of that code in LACUNA_LINKABLE_CODE.

LACUNA_LINKED_PAIR

// source.cc writes these. Every float passes as a double, which the linker undoes.
extern "C" {
__device__ bool linked_uses(int use);
__device__ int linked_team();
__device__ int linked_share_count();
__device__ void linked_shares(int which, const uint64_t* words, const LinkedPair& at, bool of_key, unsigned* shares);
__device__ double linked_value(int which, const uint64_t* words, const LinkedPair& at, const double* given);
__device__ void linked_prefetch(int which, const uint64_t* words, const LinkedPair& at, bool of_keys);
__device__ void linked_gradient(int which, const uint64_t* words, const LinkedPair& at, const double* given,
                                double upstream, int duty, double* gradients, uint64_t* sums, uint64_t* square);
__device__ void linked_square(int which, const uint64_t* words, const uint64_t* square, uint64_t* even, uint64_t* odd);
__device__ void linked_finish(int which, const uint64_t* words, const LinkedPair& at, int duty, int lanes,
                              double factor, uint64_t* sums);
}

#ifdef LACUNA_LINKED
extern "C" __device__ __inline_hint__ void linked_add_exactly(int64_t* bins, int64_t stride, double x, bool is_wide) {
  is_wide ? lacuna::detail::add_exactly(bins, stride, x)
          : lacuna::detail::add_exactly(bins, stride, static_cast<float>(x));
}
#endif

#if defined(LACUNA_LINKABLE_CODE) && !defined(__CUDA_ARCH__)
asm(".pushsection .rodata; .balign 16; linkable_begin: .incbin \"" LACUNA_LINKABLE_CODE
    "\"; linkable_end: .popsection");
#endif
extern "C" [[gnu::visibility("hidden")]] const char linkable_begin[], linkable_end[];

namespace lacuna::detail::cuda {

#ifdef LACUNA_LINKED
inline constexpr bool kIsLinked = true;
__device__ inline bool may_use(LinkedUse use) { return linked_uses(use); }
__device__ inline const uint64_t* words_of(const AttentionProblem& p) { return p.words; }
__device__ inline int share_count() { return linked_share_count(); }
#else
inline constexpr bool kIsLinked = false;
__device__ constexpr bool may_use(LinkedUse use) { return use != kUsesProduct && use != kUsesScore; }
__device__ inline const uint64_t* words_of(const AttentionProblem&) { return nullptr; }
__device__ constexpr int share_count() { return 0; }
#endif

/// Only the general kernels take functions, so link-time code leaves the others out.
constexpr bool is_compiled(Variant variant) { return !kIsLinked || variant == Variant::general; }

/// A pair whose query and key are both within bounds.
__device__ inline LinkedPair linked_pair(const Head& head, int64_t query, int64_t key, bool exists, bool counts) {
  return {head.batch, head.query, static_cast<int>(query), 0, static_cast<int>(key), 0, 0, false, false,
          exists,     counts};
}

/// The score function of x times a factor, which it may join with a sum.
template <class Real>
__device__ Real own_score(const AttentionProblem& p, const LinkedPair& at, Real x, Real factor = 1) {
  const double given[2] = {x, factor};
  return static_cast<Real>(linked_value(kUsesScore, words_of(p), at, given));
}

/// One thread's sums for the tables that a function reads, over the pairs of one query or key.
template <LinkedUse kWhich>
class LinkedSums {
 public:
  /// Returns the gradient of what own_score() was given, short of the factor. With a `square`, the terms of the reads
  /// by pair are left there, at the pair's column, for add_square().
  template <class Real>
  __device__ Real add_score(const AttentionProblem& p, const LinkedPair& at, Duty duty, Real gradient, Real x,
                            Real factor = 1, LinkedSums* square = nullptr) {
    const double given[2] = {x, factor};
    double found;
    linked_gradient(kWhich, words_of(p), at, given, gradient, duty, &found, sums_, square ? square->sums_ : nullptr);
    return at.exists ? static_cast<Real>(found) : 0;
  }

  __device__ void add(const AttentionProblem& p, const LinkedPair& at, Duty duty, const double* given, double gradient,
                      double* found) {
    linked_gradient(kWhich, words_of(p), at, given, gradient, duty, found, sums_, nullptr);
  }

  /// Moves those of a thread's 8 pairs in a square on to the sums of its two rows.
  __device__ void add_square(const AttentionProblem& p, LinkedSums (&rows)[2]) const {
    linked_square(kWhich, words_of(p), sums_, rows[0].sums_, rows[1].sums_);
  }

  /// The whole warp must call it. The threads whose numbers differ only in the bits of `lanes` have the same row.
  __device__ void finish(const AttentionProblem& p, const LinkedPair& at, Duty duty, int lanes, float factor = 1) {
    if (may_use(kWhich)) linked_finish(kWhich, words_of(p), at, duty, lanes, factor, sums_);
  }

 private:
  uint64_t sums_[kIsLinked ? kLinkedSums : 1] = {};
};

/// Launches the kernel, or its namesake in this file's link-time code if the problem has a function.
template <class... Parameters>
static void launch_attention(void (*kernel)(AttentionProblem, Parameters...), Grid grid, LinkOptions options,
                             const AttentionProblem& p, const std::type_identity_t<Parameters>&... arguments) {
#ifdef LACUNA_LINKABLE_CODE
  if (p.rule.has_function) {
    return launch_linked(
        {linkable_begin, linkable_end}, reinterpret_cast<const void*>(kernel), options,
        {dim3(grid.blocks, grid.layers), dim3(grid.threads), static_cast<std::size_t>(grid.shared_bytes)}, p,
        {&arguments...});
  }
#endif
  launch(kernel, grid, p, arguments...);
}

}  // namespace lacuna::detail::cuda
