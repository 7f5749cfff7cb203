#include "lacuna/tensor/detail/capture.h"

#include <algorithm>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {
namespace {

constinit thread_local Capture* capturing = nullptr;

const Storage* storage_of(const Tensor& x) { return x.defined() ? impl(x).storage.get() : nullptr; }

}  // namespace

Capture*& current_capture() { return capturing; }

Capture::Capture(CaptureHistory& history)
    : device(history.device), arena(history.arena), history_(history), epoch_(begin_epoch()) {
  arena->rewind();
  keys = empty({kMostDraws}, {DType::i64, device});
  if (!history.marks) history.first_capture = epoch_;
}

bool Capture::has_made(const Storage& storage) const { return storage.is_in_an_arena() && storage.made_in >= epoch_; }

bool Capture::is_unchanged(const std::shared_ptr<Storage>& storage) const {
  const auto use = is_written_.find(storage);
  return storage->made_in < epoch_ && !storage->is_pending() && (use == is_written_.end() || !use->second) &&
         !has_lent_stream_;
}

void Capture::lend_stream() {
  has_lent_stream_ = true;
  branches.join_all();
}

void Capture::keep(std::shared_ptr<const void> owner) {
  watched_.try_emplace(owner, 0);
  kept_.insert(std::move(owner));
}

void Capture::watch(const Tensor& x) {
  if (impl(x).storage->made_in >= epoch_) return;
  watched_.try_emplace(TensorAccess::owner(x), 0);
  watched_.try_emplace(impl(x).storage, 0);
}

void Capture::uses(const Tensor& x) {
  const TensorImpl& self = impl(x);
  if (!has_made(*self.storage)) is_written_.try_emplace(self.storage, false);
  watch(x);
  if (self.numel > 0) branches.touch(self.storage->data());
  // Memory that a capture has made, this step's or another's, moves when that is captured again.
  const bool stays = self.storage->made_in < history_.first_capture && !self.storage->is_in_an_arena();
  uint64_t hash = split_mix(stays ? reinterpret_cast<std::uintptr_t>(self.storage->data()) : 0, self.offset);
  for (const int64_t size : self.shape) hash = split_mix(hash, size);
  mark(hash);
}

void Capture::writes(const Tensor& x) {
  const std::shared_ptr<Storage>& storage = impl(x).storage;
  if (x.device().is_cpu() ? storage->made_in >= epoch_ : has_made(*storage)) return;
  is_written_[storage] = true;
  writes_on_the_cpu_ = writes_on_the_cpu_ || x.device().is_cpu();
}

void Capture::reads(const Tensor& x) {
  const TensorImpl& self = impl(x);
  watch(x);
  if (const auto& slot = self.own_slot(); slot != nullptr && slot->producer == nullptr) {
    reads(
        &slot->state, [slot, state = slot->state] { return slot->state == state; },
        "a parameter has been frozen, unfrozen or converted since the capture; make a new CapturedStep");
  }
  if (self.options.device.is_cpu() && self.storage->made_in < epoch_) {
    reads(
        self.storage.get(),
        [storage = self.storage, version = self.storage->version.load()] { return storage->version == version; },
        "a tensor on the CPU that the step reads has changed, but a replay repeats only the work of the GPU");
  }
}

void Capture::reads(const void* variable, std::function<bool()> is_unchanged, const char* complaint) {
  if (variables_.insert(variable).second) conditions_.emplace_back(std::move(is_unchanged), complaint);
}

void Capture::sets(const void* variable, std::function<void()> set_again) {
  variables_.insert(variable);
  effects_.push_back(std::move(set_again));
}

void Capture::reads_gradient(const std::shared_ptr<GradSlot>& slot) {
  if (variables_.contains(&slot->grad)) return;
  const Tensor found = slot->gradient();
  if (found.defined()) uses(found);  // So that no other storage takes its address.
  found_gradients_.emplace_back(slot, storage_of(found));
  // One that another CapturedStep makes may move, and this one then follows.
  const auto is_from_a_graph = [](const Storage* storage) { return storage != nullptr && storage->is_in_an_arena(); };
  reads(
      &slot->grad,
      [=, before = storage_of(found)] {
        const Storage* now = storage_of(slot->gradient());
        return now == before || (is_from_a_graph(now) && is_from_a_graph(before));
      },
      "a grad() is not the one that the captured call began with; put zero_grad(), backward() and the optimizer's "
      "step() all inside the step");
}

void Capture::sets_gradient(const std::shared_ptr<GradSlot>& slot) {
  // One that the step discards unread is not kept for abandon(), or the graph would need room for two.
  const bool is_unread = variables_.insert(&slot->grad).second;
  gradients_.try_emplace(slot, is_unread ? Tensor() : slot->gradient());
}

void Capture::finish() {
  require(std::ranges::count(generators, nullptr) == 0,
          "CapturedStep: the step drew from a Generator that it then destroyed; make that outside the step");
  require(!writes_on_the_cpu_,
          "CapturedStep: the step changes a tensor on the CPU, but a replay repeats only the work of the GPU");
  require(marks_ == history_.marks.value_or(marks_),
          "CapturedStep: a tensor, a pattern or a number that the step uses has been replaced since it was captured, "
          "but replays go on with the old one; pass whatever changes as an argument");
  history_.marks = std::move(marks_);
  casts.upload(device);
  for (auto& [slot, gradient] : gradients_) {
    gradient = slot->gradient();
    if (gradient.defined()) gradient = owning(alias(gradient));  // The step's own handle goes on to see each replay.
    slot->set_gradient(gradient);
  }
  for (auto& [thing, owners] : watched_) owners = thing.use_count();
  std::erase_if(watched_, [](const auto& each) { return each.second == 0; });
}

void Capture::abandon() {
  for (const auto& [slot, gradient] : gradients_) slot->set_gradient(gradient);
}

void Capture::require_same_start() const {
  for (const auto& [holds, complaint] : conditions_) require(holds(), "CapturedStep: ", complaint);
}

bool Capture::is_in_doubt() const {
  const auto has_moved = [](const auto& found) { return storage_of(found.first->gradient()) != found.second; };
  const auto is_dropped = [](const auto& each) { return each.first.use_count() < each.second; };
  return std::ranges::any_of(found_gradients_, has_moved) || std::ranges::any_of(watched_, is_dropped);
}

void Capture::before_replay() {
  for (auto& [slot, gradient] : gradients_) {
    if (!gradient.defined()) continue;
    // A grad() that the user holds keeps its values, so it moves out of the graph's memory.
    const int own_handles = slot->gradient().is_same(gradient) ? 2 : 1;
    if (TensorAccess::handles(gradient) == own_handles) continue;
    const Tensor copy = cloned(gradient), held = std::exchange(gradient, owning(alias(gradient)));
    impl(held) = impl(copy);
  }
  std::vector<uint64_t> fresh;
  fresh.reserve(generators.size());
  for (Generator* generator : generators) fresh.push_back(RandomStream::fresh(*generator).key);
  if (!fresh.empty()) gpu::upload(device.index(), keys.data_ptr(), fresh.data(), fresh.size() * sizeof(fresh[0]));
  casts.run(device);
}

void Capture::after_replay() {
  for (const auto& [storage, is_written] : is_written_) {
    if (is_written) storage->count_write();
  }
  for (const auto& [slot, gradient] : gradients_) {
    if (gradient.defined()) impl(gradient).storage->count_write();
    slot->set_gradient(gradient);
  }
  for (const auto& set_again : effects_) set_again();
}

}  // namespace lacuna::detail
