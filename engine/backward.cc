#include "lacuna/engine/backward.h"

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/walk.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/detail/sparse_gradient.h"

namespace lacuna {

using namespace detail;

namespace {

void show_to(Capture& capture, const std::shared_ptr<GradSlot>& slot) {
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

bool are_sparse(const Tensor& a, const Tensor& b) {
  return SparseGradient::of(a) != nullptr && SparseGradient::of(b) != nullptr;
}

/// A tensor with the gradient's values that shares its memory with nothing, and to which `stored` can be added without
/// asking for memory.
Tensor ready_to_store(const Tensor& gradient, Tensor& stored) {
  if (are_sparse(gradient, stored)) {
    stored = own_gradient(stored);
  } else if (stored.defined()) {
    stored.data_ptr();  // Writes out a sparse one.
    if (SparseGradient::of(gradient) != nullptr) return cloned(gradient);
  }
  return own_gradient(gradient);
}

}  // namespace

void backward(const TensorArg& out, const BackwardOptions& options) {
  const OpScope scope("backward", out);
  require(Rerun::current() == nullptr,
          "the function calls backward(), which would add its gradients twice; use grad()");
  Walk walk(out, {.seed = options.seed, .retain_graph = options.retain_graph});
  walk.run();

  // All copies are made first, since one may run out of memory.
  std::vector<Tensor> gradients;
  for (const auto& slot : walk.reached()) {
    if (Capture* capture = current_capture()) show_to(*capture, slot);
    const std::scoped_lock lock(grad_mutex(*slot));
    gradients.push_back(ready_to_store(walk.gradient_of(slot.get()), slot->grad));
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    GradSlot& slot = *walk.reached()[i];
    const std::scoped_lock lock(grad_mutex(slot));
    // The sum goes into the new tensor: a grad() that the user holds keeps its values.
    if (are_sparse(gradients[i], slot.grad)) {
      const Tensor earlier = own_gradient(slot.grad);
      SparseGradient::of(gradients[i])->absorb(*SparseGradient::of(earlier));
    } else if (slot.grad.defined()) {
      add_into(gradients[i], gradients[i], slot.grad);
    }
    slot.grad = gradients[i];
  }
}

std::vector<Tensor> grad(const TensorArg& out, const std::vector<Tensor>& inputs, const GradOptions& options) {
  const OpScope scope("grad", out);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].requires_grad(), "input ", i, " does not require a gradient");
  }
  Walk walk(out, options, {Targets::Kind::listed, inputs});
  walk.run();

  std::vector<Tensor> results;
  for (const Tensor& input : inputs) {
    const Tensor& gradient = walk.gradient_of(impl(input).slot.get());
    if (!gradient.defined()) {
      results.push_back(zeros_like(input));
    } else {
      results.push_back(options.create_graph || is_exclusive(gradient) ? gradient : copied_gradient(gradient));
    }
  }
  return results;
}

}  // namespace lacuna
