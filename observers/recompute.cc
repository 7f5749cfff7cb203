#include "lacuna/observers/recompute.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/observers/detail/checkpoint_run.h"
#include "lacuna/observers/detail/fingerprint.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/settings.h"

namespace lacuna {

using namespace detail;
using Tensors = std::vector<Tensor>;

namespace {

/// How to call a function again, and what that call must come to.
struct Repetition final : Recipe {
  std::vector<std::shared_ptr<Storage>> follow(Tensors inputs) const override;

  /// The values that the two calls must agree on.
  Fingerprint fingerprint_of(const CheckpointRun& run) const {
    Tensors values;
    for (const std::size_t at : compared) {
      const CheckpointRun::Place& place = run.places[at];
      values.push_back(place.node->read(*place.saved()));
    }
    for (const std::size_t at : compared_outs) values.push_back(run.outs[at]);
    return Fingerprint(values);
  }

  CheckpointRun::Function function;
  const uint64_t epoch = begin_epoch();
  const int threads = num_threads();
  std::vector<RandomStream> random_log;
  std::vector<std::size_t> dropped, compared, compared_outs;  ///< Places in a run's lists.
  uint64_t outline = 0;
  Fingerprint fingerprint;
};

}  // namespace

CheckpointRun::CheckpointRun(const Function& function, const Tensors& inputs, std::vector<RandomStream>& random_log,
                             SourceLocation location)
    : location_(std::make_shared<const SourceLocation>(location)), outer_(thread_modes().checkpoint) {
  const Override running(thread_modes().checkpoint, this);
  const RandomReplay replay(random_log);
  outs = function(inputs);
  for (const Tensor& out : outs) require(out.defined(), "checkpoint: the function returned an undefined tensor");
  outline = split_mix(split_mix(outline, replay.draws()), outs.size());
}

void CheckpointRun::note(std::span<const Tensor> op_outs, TensorList inputs, Node* node) {
  if (const Rerun* rerun = Rerun::current()) {
    for (const Tensor& input : inputs) {
      if (input.defined()) rerun->require_unchanged(*impl(input).storage);  // Ops on scalars have no kernel to see it.
    }
  }
  if (node == nullptr) return;
  node->checkpoint = location_;
  outline = split_mix(outline, std::hash<std::string>()(node->name));
  for (std::size_t i = 0; i < node->saved.size(); ++i) {
    const TensorImpl& x = node->saved[i].tensor;
    if (x.storage == nullptr) continue;
    for (const Shape& numbers : {x.shape, x.strides, Shape(i, x.offset, static_cast<int>(x.options.dtype))}) {
      for (const int64_t number : numbers) outline = split_mix(outline, number);
    }
    const auto is_x = [&](const Tensor& other) { return other.defined() && impl(other).storage == x.storage; };
    const bool is_value =
        !is_floating_point(x.options.dtype) || std::ranges::any_of(inputs, is_x) || std::ranges::any_of(op_outs, is_x);
    places.push_back({node->shared_from_this(), i, !is_value});
  }
  if (outer_ != nullptr) outer_->note(op_outs, inputs, node);
}

namespace {

std::vector<std::shared_ptr<Storage>> Repetition::follow(Tensors inputs) const {
  const ObservedRule timed(arguments->name);
  const Override own_modes(thread_modes(), ThreadModes{.lent = thread_modes().lent});
  const Rerun rerun(epoch, threads);
  std::vector<std::shared_ptr<Storage>> storages;
  {
    std::vector<RandomStream> draws = random_log;
    const CheckpointRun run(function, std::exchange(inputs, {}), draws, arguments->location);
    const auto is_held = [&](std::size_t at) {
      const Saved* saved = run.places[at].saved();
      return saved != nullptr && saved->tensor.storage != nullptr && saved->tensor.storage->version == saved->version;
    };
    require(run.outline == outline && std::ranges::all_of(dropped, is_held) && fingerprint_of(run).matches(fingerprint),
            "the function did something else when it was called again; it may refer to a variable that has changed, or "
            "to a parameter that has been frozen or unfrozen");
    for (const std::size_t at : dropped) storages.push_back(run.places[at].saved()->tensor.storage);
  }
  require(std::ranges::all_of(rerun.keepers, &std::weak_ptr<GradSlot>::expired),
          "the function stores a tensor that keeps its gradient, and its second call has replaced that by one which "
          "gets none; return the tensor instead");
  return storages;
}

/// Takes from the nodes the memory that the function made.
void drop_saved(const CheckpointRun& run, const std::shared_ptr<Repetition>& recipe) {
  std::set<std::tuple<const Storage*, int64_t, int64_t>> seen;
  const auto is_made = [&](const TensorImpl& x) { return x.storage != nullptr && x.storage->made_in >= recipe->epoch; };
  const auto is_unseen = [&](const TensorImpl& x) { return seen.emplace(x.storage.get(), x.offset, x.numel).second; };
  for (std::size_t at = 0; at < run.places.size(); ++at) {
    // One that the function changed after it was saved stays, for the walk to refuse.
    const Saved* saved = run.places[at].saved();
    if (saved == nullptr || !is_made(saved->tensor) || saved->tensor.storage->version != saved->version) continue;
    recipe->dropped.push_back(at);
    if (!run.places[at].is_scratch && !saved->tensor.storage->is_pending() && is_unseen(saved->tensor))
      recipe->compared.push_back(at);
  }
  if (recipe->dropped.empty()) return;
  for (std::size_t at = 0; at < run.outs.size(); ++at) {
    if (is_made(impl(run.outs[at])) && is_unseen(impl(run.outs[at]))) recipe->compared_outs.push_back(at);
  }
  recipe->outline = run.outline;
  recipe->fingerprint = recipe->fingerprint_of(run);
  for (std::size_t position = 0; position < recipe->dropped.size(); ++position) {
    Saved& saved = *run.places[recipe->dropped[position]].saved();
    saved.tensor.storage = nullptr;
    saved.recipe = recipe;
    saved.position = position;
  }
}

}  // namespace

Tensors checkpoint(const CheckpointRun::Function& function, const Tensors& inputs, SourceLocation location) {
  require(function != nullptr, "checkpoint: the function is empty (at ", location, ")");
  if (!is_grad_enabled()) return function(inputs);
  const auto recipe = std::make_shared<Repetition>();
  recipe->function = function;
  recipe->arguments = Link::make<Node>("checkpoint", location, nullptr);
  for (const Tensor& input : inputs) recipe->arguments->save(input);
  if (CheckpointRun* outer = thread_modes().checkpoint) outer->note({}, inputs, recipe->arguments.get());

  const CheckpointRun run(function, inputs, recipe->random_log, location);
  const OpScope scope("checkpoint", location);
  drop_saved(run, recipe);
  return run.outs;
}

Tensor checkpoint(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                  SourceLocation location) {
  using Function = CheckpointRun::Function;
  const auto listing = [function](const Tensors& x) { return Tensors{function(x)}; };
  return checkpoint(function == nullptr ? Function() : Function(listing), inputs, location)[0];
}

}  // namespace lacuna
