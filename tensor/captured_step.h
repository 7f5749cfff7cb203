#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace detail {

using StepFunction = std::function<Tensor(const std::vector<Tensor>&)>;

/// Finds how many tensors a function takes, and spreads a list over them.
template <class Step, std::size_t... kIndices>
StepFunction on_a_list(Step step, std::index_sequence<kIndices...> /*indices*/) {
  constexpr std::size_t kCount = sizeof...(kIndices);
  if constexpr (std::is_invocable_r_v<Tensor, Step&, std::tuple_element_t<kIndices, std::array<Tensor, kCount>>...>) {
    return [own = std::move(step)](const std::vector<Tensor>& inputs) mutable -> Tensor {
      if (inputs.size() == kCount) return own(Tensor(inputs[kIndices])...);
      throw Error("CapturedStep: the step takes " + std::to_string(kCount) + " tensors, but was given " +
                  std::to_string(inputs.size()));
    };
  } else {
    static_assert(kCount < 16, "a step takes up to 16 tensors, and returns a Tensor");
    if constexpr (kCount < 16) return on_a_list(std::move(step), std::make_index_sequence<kCount + 1>());
  }
}

}  // namespace detail

/// Runs a whole training step as one CUDA graph, which spares the launch of each kernel. The first call runs `step`
/// as it is, the second captures it, and later ones replay the graph. On the CPU, every call runs `step`. Either way
/// the results, and the random numbers, are those of calling `step` each time.
///
/// Pass whatever changes from call to call as arguments, and set the learning rate and any seed between calls. What a
/// replay could not repeat, such as reading a value, is an Error. So is a step that has come to use other tensors,
/// patterns or numbers than it did. To find that out, it is captured again at calls 3, 4, 8, 16 and so on, and as soon
/// as the program drops a tensor or a pattern that it uses. Its generators must outlive this.
class CapturedStep {
 public:
  /// `step` takes any number of tensors, up to 16, and returns one, which may be undefined.
  template <class Step>
  CapturedStep(Device device, Step step) : CapturedStep(device) {
    step_ = detail::on_a_list(std::move(step), std::index_sequence<>());
  }
  CapturedStep(const CapturedStep&) = delete;
  CapturedStep& operator=(const CapturedStep&) = delete;
  ~CapturedStep();

  /// Gives `step` copies of the inputs on its device, and returns a constant copy of its result, such as the loss,
  /// without waiting for the GPU. Inputs of other shapes or dtypes, such as a short last batch, run as they are, and
  /// get the graph if they come twice in a row.
  template <std::convertible_to<Tensor>... Inputs>
  Tensor operator()(const Inputs&... inputs) {
    return call({inputs...});
  }

 private:
  class Replay;

  explicit CapturedStep(Device device);
  Tensor call(const std::vector<Tensor>& inputs);

  Device device_;
  detail::StepFunction step_;
  std::unique_ptr<Replay> replay_, after_plain_call_;
};

}  // namespace lacuna
