#pragma once

#include <concepts>

#include "lacuna/sparse/attention/cuda/linked.cuh"
#include "lacuna/sparse/attention/score/score.h"
#include "lacuna/tensor/cuda/launch.cuh"

// The score rule on a GPU.

namespace lacuna::detail::cuda {

template <std::floating_point Real>
__device__ Real mul_add(Real a, Real b, Real c) {
  return fma(a, b, c);
}
template <std::floating_point Real>
__device__ Real mul_sub(Real a, Real b, Real c) {
  return fma(-a, b, c);
}
template <std::floating_point Real>
__device__ Real magnitude(Real x) {
  return fabs(x);
}

#define LACUNA_SCORE_FUNCTION __device__ __forceinline__
#include "lacuna/sparse/attention/score/score.h"

/// One pair, in a kernel that computes no terms.
struct BiasedPair {
  static constexpr Terms kTerms = Terms::none;

  __device__ float all(const Number& number) const { return number.narrow; }
  __device__ float biases() const { return sum; }

  float sum;
};

/// Adds to the gradients of the biases that all the queries share.
template <class Real>
__device__ void add_to_key_biases(const ScoreRule& rule, const Head& head, int64_t key, Real score_grad) {
  if (rule.bias.is_learned_by_key()) atomicAdd(rule.bias.grad_of<Real>(head) + key, score_grad);
  if (rule.key_bias.is_learned_by_key()) atomicAdd(rule.key_bias.grad_of<Real>(head) + key, score_grad);
}

/// The hardware's tanh has 11 good bits: more than bfloat16 keeps of a key, but too few for the other types.
template <class T>
__device__ Compute<T> tanh_for(Compute<T> x) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    return tanh(x);
  }
}

}  // namespace lacuna::detail::cuda
