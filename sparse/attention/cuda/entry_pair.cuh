#pragma once

#include "lacuna/sparse/attention/cuda/score_functions.cuh"

namespace lacuna::detail::cuda {

/// One entry, for the score rule.
template <class T, class Real = Compute<T>>
struct EntryPair {
  static constexpr Terms kTerms = Terms::any;

  __device__ Real all(const Number& number) const { return number.as<Real>(); }
  __device__ Real biases() const { return bias; }
  __device__ Real distances() const { return static_cast<Real>(distance); }
  __device__ Real of_head(const HeadTable& table) const { return table.at<Real>(head); }
  __device__ Real by_distance(const HeadTable& table) const { return table.at_distance<Real>(head, distance); }
  __device__ Real tanh(Real x) const { return tanh_for<T>(x); }
  __device__ Real total(Real x) const { return x; }
  __device__ void add_by_distance(const HeadTable& table, Real x, TermSums<Real>& sums) const {
    sums.add_by_distance(table, head, distance, x);
  }

  const Head& head;
  int64_t distance;
  Real bias = 0;
};

}  // namespace lacuna::detail::cuda
