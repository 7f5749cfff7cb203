#include "lacuna/ops/detail/definition.h"

#include "lacuna/engine/backward.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

std::vector<Tensor> differentiate_definition(const RuleContext& context, int input_count,
                                             const Definition& definition) {
  const bool is_recorded = is_grad_enabled();
  const GradMode recording(true);
  std::vector<Tensor> inputs(context.saved.begin(), context.saved.begin() + input_count);
  std::vector<Tensor> wanted;
  for (int i = 0; i < input_count; ++i) {
    if (!context.needs(i)) continue;
    // A node of its own keeps each input's gradient apart when one tensor is passed twice, or leads to another.
    const auto pass_on = [](const RuleContext& c) { return std::vector{c.grad}; };
    inputs[i] = is_recorded ? record("alias", alias(inputs[i]), {inputs[i]}, {}, pass_on)
                            : detach(inputs[i]).requires_grad(true);
    wanted.push_back(inputs[i]);
  }
  const std::vector<Tensor> found =
      grad(definition(inputs), wanted, {.seed = context.grad, .create_graph = is_recorded});

  std::vector<Tensor> gradients(input_count);
  auto next = found.begin();
  for (int i = 0; i < input_count; ++i) {
    if (context.needs(i)) gradients[i] = *next++;
  }
  return gradients;
}

}  // namespace lacuna::detail
