#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {
namespace detail {
class Walk;
}

/// Tensors for the length of one call: a braced list or a vector, without a copy.
class TensorList : public std::span<const Tensor> {
 public:
  TensorList() = default;
  TensorList(std::initializer_list<Tensor> tensors) : span(tensors.begin(), tensors.size()) {}
  TensorList(const std::vector<Tensor>& tensors) : span(tensors) {}
};

/// What a gradient rule is given.
struct RuleContext {
  Tensor grad;                ///< The gradient of the op's (first) output.
  std::vector<Tensor> saved;  ///< What the op listed, in that order.
  std::vector<Tensor> grads;  ///< One for each output of an op recorded with a list of them; zeros for an unused one.

  /// Whether the gradient of that input is wanted.
  bool needs(int input) const { return needed_.at(input) != 0; }

 private:
  friend class detail::Walk;
  std::vector<char> needed_;
};

/// Returns one gradient for each input, with its shape, dtype and device. An undefined one stands for zeros.
/// A rule must not capture a Tensor, which would leak and escape the check for changes: list it in `saved`.
using GradientRule = std::function<std::vector<Tensor>(const RuleContext&)>;

/// Puts an op on the tape, if recording is on and an input requires a gradient, and returns its output.
/// `inputs` and `saved` may hold undefined tensors, and `saved` may hold `out`. Without a rule, a gradient that
/// reaches the op is an Error.
[[nodiscard]] Tensor record(std::string_view name, Tensor out, TensorList inputs, TensorList saved, GradientRule rule,
                            SourceLocation location = SourceLocation::current());

/// Likewise for an op with several outputs. Those that are not floating-point stay constants.
[[nodiscard]] std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outs, TensorList inputs,
                                         TensorList saved, GradientRule rule,
                                         SourceLocation location = SourceLocation::current());

}  // namespace lacuna
