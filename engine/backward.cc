#include "lacuna/engine/backward.h"

#include "lacuna/engine/detail/walk.h"
#include "lacuna/engine/modes.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

void backward(const TensorArg& out, const BackwardOptions& options) {
  const OpScope scope("backward", out);
  Walk::Gradients gradients = Walk(out, {.seed = options.seed, .retain_graph = options.retain_graph}).run();

  // A stored gradient shares its memory with nothing. All copies are made first, since one may run out of memory.
  for (auto& [slot, gradient] : gradients) {
    if (const Capture* capture = current_capture()) {
      require(!slot->grad.defined() || impl(slot->grad).storage->is_from(*capture->arena),
              "each replay would add to the same old gradient; call zero_grad() inside the CapturedStep");
    }
    gradient = is_exclusive(gradient) ? owning(gradient) : cloned(gradient);
  }
  for (auto& [slot, gradient] : gradients) {
    const std::scoped_lock lock(grad_mutex(*slot));
    // The sum goes into the new tensor: a grad() that the user holds keeps its values.
    if (slot->grad.defined()) add_into(gradient, gradient, slot->grad);
    slot->grad = std::move(gradient);
  }
}

std::vector<Tensor> grad(const TensorArg& out, const std::vector<Tensor>& inputs, const GradOptions& options) {
  const OpScope scope("grad", out);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].requires_grad(), "input ", i, " does not require a gradient");
  }
  const Walk::Gradients gradients = Walk(out, options, {Targets::Kind::listed, inputs}).run();

  std::vector<Tensor> results;
  for (const Tensor& input : inputs) {
    const auto found = gradients.find(impl(input).slot.get());
    if (found == gradients.end()) {
      results.push_back(zeros_like(input));
    } else {
      results.push_back(options.create_graph || is_exclusive(found->second) ? found->second : cloned(found->second));
    }
  }
  return results;
}

}  // namespace lacuna
