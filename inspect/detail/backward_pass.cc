#include "lacuna/inspect/detail/backward_pass.h"

#include <algorithm>
#include <cmath>

#include "lacuna/engine/hooks.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/observers/detail/cuts.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {
namespace {

class Jitter {
 public:
  explicit Jitter(const Tensor& out) {
    if (!out.requires_grad()) return;
    const auto shake = [this](const Tensor& gradient) {
      const double size = std::exp2(-0.8 * mantissa_digits(gradient.dtype()));  // The last fifth of the digits.
      return gradient * (1 + size * randn(gradient.shape(), generator_, gradient.options()));
    };
    for (Node* node : nodes_behind(*impl(out).slot)) {
      for (GradSlot& output : node->outputs) {
        if (!is_floating_point(output.options.dtype)) continue;
        // A tape does not keep its tensors, but a hook needs only their slots.
        const Tensor stand_in = empty({0});
        impl(stand_in).slot = {node->shared_from_this(), &output};
        hooks_.push_back(register_hook(stand_in, shake));
      }
    }
  }
  Jitter(const Jitter&) = delete;
  Jitter& operator=(const Jitter&) = delete;
  ~Jitter() {
    for (HookHandle& hook : hooks_) hook.remove();
  }

 private:
  Generator generator_;
  std::vector<HookHandle> hooks_;
};

}  // namespace

BackwardPass::BackwardPass(const Tensor& result, const Tensor& seed) : out(result) {
  if (!out.requires_grad()) return;
  const auto unchecked = allow_anomalies();
  Walk& walk = walk_.emplace(out, GradOptions{.seed = seed, .retain_graph = true}, Targets{Targets::Kind::all});
  for (const Node* node : nodes_behind(*impl(out).slot)) walk.step(&ops.emplace_back(Op{node}).passed);
  std::ranges::reverse(ops);
}

double BackwardPass::received_by(const Node& node) const {
  double norm = 0;
  for (const GradSlot& output : node.outputs) norm += norm_of(gradient(&output));
  return norm;
}

BackwardPass shaken_pass(const Tensor& out, const Tensor& seed) {
  const Jitter jitter(out);
  return {out, seed};
}

bool is_rounding_error(const Tensor& gradient, const Tensor& shaken) {
  return norm_of(shaken - gradient) > norm_of(gradient) / 2;
}

std::string cuts_before(const Tensor& out, uint64_t leaves, const Node* reader) {
  std::vector<Cut> cuts = impl(out).cuts == nullptr ? std::vector<Cut>() : impl(out).cuts->places;
  std::erase_if(cuts, [&](const Cut& cut) { return (leaves & ~cut.leaves) != 0; });
  const auto is_elsewhere = [&](const Cut& cut) { return text(cut.location) != text(reader->location); };
  if (reader != nullptr && !std::ranges::all_of(cuts, is_elsewhere)) std::erase_if(cuts, is_elsewhere);
  std::string list;
  for (const Cut& cut : cuts) list += text(list.empty() ? "the way is cut by " : ", and by ", cut);
  return list;
}

}  // namespace lacuna::detail
