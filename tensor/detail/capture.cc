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

void require_no_capture(const char* what) {
  require(capturing == nullptr, what, " cannot be part of a CapturedStep; do it between the calls");
}

Capture::Capture(Device on, std::uint64_t first_epoch)
    : device(on),
      arena(make_arena()),
      keys(empty({kMostDraws}, {DType::i64, on})),
      first_epoch_(first_epoch),
      epoch_(begin_epoch()) {}

void Capture::uses(const std::shared_ptr<Storage>& storage) {
  if (!storage->is_from(*arena)) is_written_.try_emplace(storage, false);
}

void Capture::writes(const Tensor& x) {
  const std::shared_ptr<Storage>& storage = impl(x).storage;
  if (storage->made_in >= epoch_ && (x.device().is_cpu() || storage->is_from(*arena))) return;
  is_written_[storage] = true;
  writes_on_the_cpu_ = writes_on_the_cpu_ || x.device().is_cpu();
}

void Capture::reads(const Tensor& x) {
  const TensorImpl& self = impl(x);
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
  if (found.defined()) uses(impl(found).storage);  // So that no other storage takes its address.
  reads(
      &slot->grad, [slot, storage = storage_of(found)] { return storage_of(slot->gradient()) == storage; },
      "a grad() is not the one that the captured call began with; put zero_grad(), backward() and the optimizer's "
      "step() all inside the step");
}

void Capture::sets_gradient(const std::shared_ptr<GradSlot>& slot) {
  variables_.insert(&slot->grad);
  gradients_.try_emplace(slot, slot->gradient());
}

void Capture::finish() {
  require(std::ranges::count(generators, nullptr) == 0,
          "CapturedStep: the step drew from a Generator that it then destroyed; make that outside the step");
  require(!writes_on_the_cpu_,
          "CapturedStep: the step changes a tensor on the CPU, but a replay repeats only the work of the GPU");
  require_tensors_in_use();
  for (auto& [slot, gradient] : gradients_) {
    gradient = slot->gradient();
    if (gradient.defined()) gradient = owning(alias(gradient));  // The step's own handle goes on to see each replay.
    slot->set_gradient(gradient);
  }
}

void Capture::abandon() {
  for (const auto& [slot, gradient] : gradients_) slot->set_gradient(gradient);
}

/// A tensor that is younger than the step, and that the program has dropped, was replaced by another.
void Capture::require_tensors_in_use() const {
  for (const auto& [storage, is_written] : is_written_) {
    require(storage.use_count() > 1 || !is_since_first_call(storage->made_in),
            "CapturedStep: a tensor that the step reads has been replaced, but a replay would read the old one; make "
            "it inside the step, or copy_ new values into it");
  }
}

void Capture::require_same_start() const {
  for (const auto& [holds, complaint] : conditions_) require(holds(), "CapturedStep: ", complaint);
  require_tensors_in_use();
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
  std::vector<std::uint64_t> fresh;
  fresh.reserve(generators.size());
  for (Generator* generator : generators) fresh.push_back(RandomStream::fresh(*generator).key);
  if (!fresh.empty()) gpu::upload(device.index(), keys.data_ptr(), fresh.data(), fresh.size() * sizeof(fresh[0]));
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
