#include "lacuna/ops/detail/definition.h"

#include "lacuna/engine/backward.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

std::vector<Tensor> differentiate_definition(const RuleContext& context, int input_count,
                                             const Definition& definition) {
  std::vector<Tensor> inputs(context.saved.begin(), context.saved.begin() + input_count);
  std::vector<Tensor> wanted;
  for (int i = 0; i < input_count; ++i) {
    if (!context.needs(i)) continue;
    // A node of its own keeps each input's gradient apart when one tensor is passed twice, or leads to another.
    inputs[i] =
        record("alias", alias(inputs[i]), {inputs[i]}, {}, [](const RuleContext& c) { return std::vector{c.grad}; });
    wanted.push_back(inputs[i]);
  }
  const std::vector<Tensor> found = grad(definition(inputs), wanted, {.seed = context.grad, .create_graph = true});

  std::vector<Tensor> gradients(input_count);
  auto next = found.begin();
  for (int i = 0; i < input_count; ++i) {
    if (context.needs(i)) gradients[i] = *next++;
  }
  return gradients;
}

}  // namespace lacuna::detail
