#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {
namespace detail {
class Walk;

/// A vector that refuses to be read past its end.
struct CheckedTensors : std::vector<Tensor> {
  using vector::operator=;

  const Tensor& operator[](std::size_t index) const { return data()[checked(index)]; }
  Tensor& operator[](std::size_t index) { return data()[checked(index)]; }
  const Tensor& front() const { return (*this)[0]; }
  Tensor& front() { return (*this)[0]; }
  const Tensor& back() const { return (*this)[empty() ? 0 : size() - 1]; }
  Tensor& back() { return (*this)[empty() ? 0 : size() - 1]; }

 private:
  std::size_t checked(std::size_t index) const {
    if (index >= size()) refuse(index);
    return index;
  }
  [[noreturn]] void refuse(std::size_t index) const;
};

}  // namespace detail

/// Tensors for the length of one call: a braced list or a vector, without a copy.
class TensorList : public std::span<const Tensor> {
 public:
  TensorList() = default;
  TensorList(std::initializer_list<Tensor> tensors) : span(tensors.begin(), tensors.size()) {}
  TensorList(const std::vector<Tensor>& tensors) : span(tensors) {}
};

/// What a gradient rule is given. Changing one of its tensors in place is an Error if anything else shares it.
struct RuleContext {
  Tensor grad;                   ///< The gradient of the op's (first) output.
  detail::CheckedTensors saved;  ///< What the op listed, in that order.
  detail::CheckedTensors grads;  ///< One for each output; zeros for an unused one.

  /// Whether the gradient of that input is wanted.
  bool needs(int input) const;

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
