#include "lacuna/tensor/detail/trial.h"

#include <algorithm>
#include <ranges>

#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

Trial::Trial() : outer_(std::exchange(innermost_, this)), epoch_(begin_epoch()) {}

Trial::~Trial() {
  start_again();
  innermost_ = outer_;
}

void Trial::start_again() {
  const Override unwatched(innermost_, nullptr);
  for (const auto& step : std::views::reverse(undo_)) step();
  for (const auto& [variable, restore] : variables_) restore();
  undo_.clear();
  variables_.clear();
  captured_.clear();
  places_.clear();
  epoch_ = begin_epoch();
}

std::vector<Trial::Captured> Trial::captured() const {
  std::vector<Captured> kept;
  // A view that the function took of an older tensor has no other handle by now.
  std::ranges::copy_if(captured_, std::back_inserter(kept),
                       [](const Captured& each) { return !TensorAccess::is_only_handle(each.tensor); });
  return kept;
}

bool Trial::guards(const Tensor& x) {
  return innermost_ != nullptr && x.defined() && impl(x).storage->made_in < innermost_->epoch_;
}

void Trial::reads(const Tensor& x, bool is_recorded) {
  if (!guards(x)) return;
  Trial& trial = *innermost_;
  const auto [place, is_new] = trial.places_.try_emplace(&impl(x), trial.captured_.size());
  if (is_new) {
    trial.captured_.push_back({x, current_call().location});
    if (const auto& slot = impl(x).slot)
      trial.undo_.emplace_back([slot, was = slot->gradient()] { slot->set_gradient(was); });
  }
  if (is_recorded && x.requires_grad()) trial.captured_[place->second].is_on_tape = true;
}

void Trial::writes(const Tensor& x) {
  if (!guards(x)) return;
  reads(x, false);
  Storage& storage = *impl(x).storage;
  auto& undo = innermost_->undo_;
  // With its counts as they were, a tape from before the check can still be walked.
  for (auto* count : {&storage.version, &storage.rewrites, &storage.last_recorded_rewrite, &storage.written_in})
    undo.emplace_back([owner = impl(x).storage, count, was = count->load()] { *count = was; });
  undo.emplace_back([self = &impl(x), was = impl(x), values = cloned(x)] {  // captured_ keeps `self` alive.
    *self = was;
    copy(TensorAccess::wrap(was), values);
  });
}

void Trial::forget(const void* variable) {
  // The kept copy's destructor comes here too, so it must run outside the map.
  for (Trial* trial = innermost_; trial != nullptr; trial = trial->outer_) trial->variables_.extract(variable);
}

}  // namespace lacuna::detail
