#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "lacuna/inspect/check_result.h"
#include "lacuna/nn/module.h"
#include "lacuna/sparse/tensors.h"

// Compares gradients with finite differences, in float64, on the inputs' devices, with a random upstream gradient.
// Every call of the function gets the same random numbers. The inputs that require a gradient are checked, or if none
// does, all the floating-point ones. No input, parameter or grad() is changed.

namespace lacuna {

struct GradcheckOptions {
  /// Moves many elements at once, in a few calls of the function for each input, and not each element by itself.
  bool fast = false;
  /// Also checks the gradients of the gradients.
  bool second_order = false;
  double step = 1e-6;  ///< Times the element's size, if that is above 1.
  double rtol = 1e-5;
  double atol = 1e-7;  ///< The rounding error of the differences is allowed on top.
  std::uint64_t seed = 0;
  /// f32 is for a kernel that has no f64. The defaults of step, rtol and atol are then 4e-3, 1e-3 and 1e-5.
  DType dtype = DType::f64;
};

/// Two or more modules, written as {encoder, decoder}. They must outlive it.
struct Modules {
  template <std::derived_from<nn::Module>... Each>
    requires(sizeof...(Each) > 1)
  Modules(const Each&... modules) : list{&modules...} {}

  std::vector<const nn::Module*> list;
};

using GradcheckResult = CheckResult;

/// Where the function has a kink or a jump, as relu has at 0 and topk at a tie, the rule is checked on either side, and
/// the message notes it. So it does where a point is too near the edge of the domain for its slope to be measured.
GradcheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});
GradcheckResult gradcheck(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});

/// For a function that uses a module: its learnable parameters are checked too.
GradcheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const nn::Module& module,
                          const GradcheckOptions& options = {});
GradcheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const Modules& modules,
                          const GradcheckOptions& options = {});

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
GradcheckResult gradcheck(const Function& function, const std::tuple<Inputs...>& inputs,
                          const GradcheckOptions& options = {}) {
  return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    const auto on_values = [&](const std::vector<Tensor>& values) {
      return detail::dense_part(function(detail::rebuilt(std::get<kAt>(inputs), values[kAt])...));
    };
    return gradcheck(on_values, std::vector<Tensor>{detail::dense_part(std::get<kAt>(inputs))...}, options);
  }(std::index_sequence_for<Inputs...>());
}

}  // namespace lacuna
