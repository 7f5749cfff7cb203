#include "lacuna/engine/detail/observer.h"

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/cuts.h"
#include "lacuna/engine/detail/recomputation.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna::detail {
namespace {

void keep_values(Node& node, std::span<const Tensor> outs, TensorList inputs) {
  node.values = std::make_unique<KeptValues>();
  for (const Tensor& input : inputs) node.values->inputs.push_back(input.defined() ? alias(input) : input);
  for (const Tensor& out : outs) node.values->outputs.push_back(alias(out));
}

void show_inputs(Capture& capture, TensorList inputs) {
  for (const Tensor& input : inputs) {
    if (input.defined()) capture.reads(input);
  }
}

}  // namespace

void observe_op(std::span<Tensor> outs, TensorList inputs, Node* node) {
  const ThreadModes& modes = thread_modes();
  if (modes.anomaly_scopes > 0) refuse_new_anomaly("the result", outs, inputs);
  if (modes.recording == Recording::off_in_a_walk) return;
  pass_on_cuts(outs, inputs, node != nullptr);
  if (modes.keep_values_scopes > 0 && node != nullptr) keep_values(*node, outs, inputs);
  if (modes.checkpoint != nullptr) modes.checkpoint->note(outs, inputs, node);
  if (Capture* capture = current_capture()) show_inputs(*capture, inputs);
  if (Trial::is_running()) {
    for (const Tensor& input : inputs) Trial::reads(input, node != nullptr);
  }
}

std::vector<Tensor> run_observed(const Node& node, const RuleContext& context) {
  if (const Capture* capture = current_capture()) {
    require(!capture->is_since_first_call(node.epoch),
            "it was recorded outside the CapturedStep, so a replay would not follow the next forward pass; put that "
            "inside the step");
  }
  std::vector<Tensor> gradients = [&] {
    const auto unchecked = allow_anomalies();  // A rule is judged by what it returns, not by its steps.
    const ObservedRule timed(node.name);
    return node.rule(context);
  }();
  if (is_detecting_anomalies()) refuse_new_anomaly("a gradient", gradients, context.grads);
  return gradients;
}

}  // namespace lacuna::detail
