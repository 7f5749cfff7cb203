#include "lacuna/engine/detail/observer.h"

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/observers/detail/checkpoint_run.h"
#include "lacuna/observers/detail/cuts.h"
#include "lacuna/observers/scopes.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/sparse_gradient.h"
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

void observe_leaf(const std::shared_ptr<GradSlot>& slot) {
  if (!is_capturing()) return;
  Capture& capture = *current_capture();
  const Tensor earlier = slot->gradient();
  // Asking where a sparse one lies would write it out. It refuses another capture by itself.
  require(!earlier.defined() || SparseGradient::of(earlier) != nullptr || capture.has_made(*impl(earlier).storage),
          "each replay would add to the same old gradient; call zero_grad() inside the CapturedStep");
  capture.reads_gradient(slot);
  capture.sets_gradient(slot);
  capture.reads(
      &slot->hooks, [slot, hooks = hooks_of(*slot)] { return hooks_of(*slot) == hooks; },
      "the hooks of a parameter have changed since the capture; make a new CapturedStep");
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

namespace lacuna {

DetectAnomaly::DetectAnomaly() { ++detail::thread_modes().anomaly_scopes; }
DetectAnomaly::~DetectAnomaly() { --detail::thread_modes().anomaly_scopes; }

KeepValues::KeepValues() { ++detail::thread_modes().keep_values_scopes; }
KeepValues::~KeepValues() { --detail::thread_modes().keep_values_scopes; }

}  // namespace lacuna
