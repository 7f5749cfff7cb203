#include "lacuna/engine/backward.h"

#include "lacuna/engine/detail/observer.h"
#include "lacuna/engine/detail/walk.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/sparse_gradient.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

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
  require(!is_recomputing(), "the function calls backward(), which would add its gradients twice; use grad()");
  Walk walk(out, {.seed = options.seed, .retain_graph = options.retain_graph});
  walk.run();

  // All copies are made first, since one may run out of memory.
  std::vector<Tensor> gradients;
  for (const auto& slot : walk.reached()) {
    observe_leaf(slot);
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
