#include "lacuna/engine/recompute.h"

#include <algorithm>
#include <map>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/walk.h"
#include "lacuna/engine/modes.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/random_replay.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {
namespace {

using namespace detail;
using Tensors = std::vector<Tensor>;
using Function = std::function<Tensors(const Tensors&)>;
using Versions = std::map<std::weak_ptr<Storage>, std::uint64_t, std::owner_less<>>;

/// Runs the function, and notes what it reads that it did not make.
class Run {
 public:
  Run(const Function& function, const Tensors& inputs, std::vector<RandomStream>& random_log) {
    const auto* outer = thread_modes().on_read;
    const std::function<void(TensorList)> on_read = [&](TensorList tensors) {
      for (const Tensor& x : tensors) note(x);
      if (outer != nullptr) (*outer)(tensors);
    };
    const Override watching(thread_modes().on_read, &on_read);
    const RandomReplay replay(random_log);
    outs = function(inputs);
    draws = replay.draws();
    for (const Tensor& out : outs) require(out.defined(), "checkpoint: the function returned an undefined tensor");
    on_read(outs);
  }

  /// Frees the function's nodes and all that they saved, and forgets the memory that was its own.
  void drop_history(const Tensors& inputs) {
    for (Tensor& out : outs) {
      const auto is_its_base = [&](const Tensor& x) { return x.defined() && impl(x).storage == impl(out).storage; };
      const bool is_view = impl(out).is_view;
      if (std::ranges::none_of(inputs, is_its_base) && std::ranges::none_of(learnables, is_its_base))
        versions.erase(impl(out).storage);
      out = is_view ? alias(out) : owning(alias(out));
    }
    std::erase_if(versions, [](const auto& read) { return read.first.expired(); });
  }

  const std::uint64_t first_node = next_node_order();
  Tensors outs, learnables;
  Versions versions;
  std::size_t draws = 0;

 private:
  void note(const Tensor& x) {
    if (!x.defined()) return;
    versions.emplace(impl(x).storage, impl(x).storage->version);
    const GradSlot* slot = impl(x).slot.get();
    const bool is_older = slot != nullptr && (slot->producer == nullptr || slot->producer->order < first_node);
    if (is_older && seen_.insert(slot).second) learnables.push_back(x);
  }

  std::unordered_set<const GradSlot*> seen_;
};

/// The node saves the learnable tensors that the function read, and then its arguments.
struct Recomputation {
  Tensors operator()(const RuleContext& c) const {
    for (const auto& [weak, version] : versions) {
      const std::shared_ptr<Storage> storage = weak.lock();
      require(storage == nullptr || storage->version == version,
              "a tensor that the function read has since been changed in place");
    }
    const bool create_graph = is_grad_enabled();
    const Tensors learnables(c.saved.begin(), c.saved.begin() + learnable_count);
    const GradMode recording(true);
    std::vector<RandomStream> log = random_log;
    const Run again(function, {c.saved.begin() + learnable_count, c.saved.end()}, log);
    const auto slot_of = [](const Tensor& x) { return impl(x).slot.get(); };
    require(again.draws == random_log.size() && again.outs.size() == c.grads.size() &&
                std::ranges::equal(again.learnables, learnables, {}, slot_of, slot_of),
            "the function did something else when it was called again; it may refer to a variable that has changed");

    // One node that hands each output its gradient lets one walk serve them all.
    const Tensor joined =
        record("checkpoint", zeros({}), again.outs, c.grads, [](const RuleContext& own) { return own.saved; });
    Tensors gradients(learnable_count);
    if (!joined.requires_grad()) return gradients;
    const Walk::Gradients found =
        Walk(joined, {.create_graph = create_graph}, {Targets::Kind::listed, learnables, again.first_node}).run();
    for (std::ptrdiff_t i = 0; i < learnable_count; ++i) {
      if (const auto entry = found.find(slot_of(learnables[i])); entry != found.end()) gradients[i] = entry->second;
    }
    return gradients;
  }

  Function function;
  std::vector<RandomStream> random_log;
  Versions versions;
  std::ptrdiff_t learnable_count;
};

}  // namespace

Tensors checkpoint(const Function& function, const Tensors& inputs, SourceLocation location) {
  require(function != nullptr, "checkpoint: the function is empty (at ", location, ")");
  if (!is_grad_enabled()) return function(inputs);
  std::vector<RandomStream> random_log;
  Run first(function, inputs, random_log);
  first.drop_history(inputs);
  Tensors saved = first.learnables;
  saved.insert(saved.end(), inputs.begin(), inputs.end());
  const auto checked_already = allow_anomalies();
  return record("checkpoint", first.outs, first.learnables, saved,
                Recomputation{function, random_log, first.versions, std::ssize(first.learnables)}, location);
}

Tensor checkpoint(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                  SourceLocation location) {
  const auto listing = [function](const Tensors& x) { return Tensors{function(x)}; };
  return checkpoint(function == nullptr ? Function() : Function(listing), inputs, location)[0];
}

}  // namespace lacuna
