#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "lacuna/inspect/check_result.h"
#include "lacuna/nn/module.h"
#include "lacuna/sparse/tensors.h"

// Compares gradients with finite differences, in float64, on the inputs' devices, with a random upstream gradient.
// It checks every floating-point input, and every tensor that the function captures and that requires a gradient. It
// fails if all the slopes are zero. Every call of the function gets the same random numbers, and what the function
// changes in tensors, generators and caches is put back. A failure names the op whose rule is wrong, or the detach().

namespace lacuna {

struct GradcheckOptions {
  /// Moves many elements at once, in a few calls of the function for each input. It groups them by the size of their
  /// gradients, so that a large one cannot hide an error in a small one. Over 1,000 elements, this is always tried
  /// first.
  bool fast = false;
  /// Also checks the gradients of the gradients.
  bool second_order = false;
  std::optional<double> step = {};  ///< 1e-6, or 4e-3 in f32. Times the element's size, if that is above 1.
  std::optional<double> rtol = {};  ///< 1e-5, or 1e-3 in f32.
  /// By default it is 2e-9 of the largest output or slope, or the function's measured noise, and at most 1e-7. In f32
  /// both numbers are 1e-5. The differences' rounding error is allowed on top.
  std::optional<double> atol = {};
  std::uint64_t seed = 0;
  DType dtype = DType::f64;  ///< f32 is for a kernel that has no f64, and finds errors of about 1% and more.
};

/// A module, or several written as {encoder, decoder}. They must outlive it.
struct Modules {
  template <std::derived_from<nn::Module>... Each>
    requires(sizeof...(Each) > 0)
  Modules(const Each&... modules) : list{&modules...} {}

  std::vector<const nn::Module*> list;
};

/// Where the function has a kink or a jump, as relu has at 0 and topk at a tie, the rule is checked on either side, and
/// the message notes it. So it does where a point is too near the edge of the domain for its slope to be measured.
/// At a tie the shares of the gradient must add up, which it tests by moving together the elements that have the same
/// absolute value. It does not see a tie that arises between unequal inputs.
CheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                      const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});
CheckResult gradcheck(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                      const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});

/// For a function that uses modules. Messages name their parameters, and a learnable one is checked even if a detach()
/// keeps it off the tape.
CheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                      const std::vector<Tensor>& inputs, const Modules& modules, const GradcheckOptions& options = {});

namespace detail {

inline Tensor dense_part(const Tensor& x) { return x; }
inline Tensor dense_part(const CsrTensor& x) { return x.values(); }
inline Tensor dense_part(const BlockSparseTensor& x) { return x.values(); }
inline Tensor rebuilt(const Tensor& /*like*/, const Tensor& values) { return values; }
inline CsrTensor rebuilt(const CsrTensor& like, const Tensor& values) { return like.with_values(values); }
inline BlockSparseTensor rebuilt(const BlockSparseTensor& like, const Tensor& values) {
  return like.with_values(values);
}

}  // namespace detail

/// For a function that takes its inputs one by one. They and its result may be dense, CSR or block-sparse, and the
/// elements of a sparse one are those of its values().
template <class Function, class... Inputs>
CheckResult gradcheck(const Function& function, const std::tuple<Inputs...>& inputs,
                      const GradcheckOptions& options = {}) {
  return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    const auto on_values = [&](const std::vector<Tensor>& values) {
      return detail::dense_part(function(detail::rebuilt(std::get<kAt>(inputs), values[kAt])...));
    };
    return gradcheck(on_values, std::vector<Tensor>{detail::dense_part(std::get<kAt>(inputs))...}, options);
  }(std::index_sequence_for<Inputs...>());
}

}  // namespace lacuna
