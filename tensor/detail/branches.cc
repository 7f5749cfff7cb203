#include "lacuna/tensor/detail/branches.h"

#include <algorithm>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna::detail {

void beside(const Work& side, const Work& main) {
  if (Capture* capture = current_capture()) return capture->branches.fork(side, main);
  side();
  if (main != nullptr) main();
}

void Branches::fork(const Work& side, const Work& main) {
  // A branch keeps its memory from being used again, so it is soon joined if that is much.
  constexpr int64_t kMostHeldBytes = 64 << 20;
  constexpr std::size_t kMostOpen = 8;
  if (growing_ != nullptr || sharing_ != nullptr) {
    side();
    if (main != nullptr) main();
    return;
  }
  Branch& branch = open_.emplace_back();
  {
    const Override grows(growing_, &branch);
    branch.end = gpu::branch(side);
  }
  if (const Override shares(sharing_, &branch); main != nullptr) main();
  const auto held = [&] {
    int64_t bytes = 0;
    for (const Branch& each : open_) bytes += each.bytes;
    return bytes;
  };
  while (open_.size() > kMostOpen || held() > kMostHeldBytes) join(open_.begin());
}

void Branches::touch(void* memory, bool is_new) {
  const auto has = [&](const std::vector<void*>& list) { return std::ranges::count(list, memory) > 0; };
  for (auto next = open_.begin(); next != open_.end();) {
    const auto branch = next++;
    if (&*branch != growing_ && (has(branch->made) || (&*branch != sharing_ && has(branch->found)))) join(branch);
  }
  if (growing_ == nullptr || has(growing_->found) || has(growing_->made)) return;
  (is_new ? growing_->made : growing_->found).push_back(memory);
  growing_->bytes += arena_->hold(memory);
}

void Branches::join_all() {
  for (auto next = open_.begin(); next != open_.end();) join(next++);
}

/// If it is only another branch that waits, this one stays open.
void Branches::join(std::list<Branch>::iterator branch) {
  if (branch->end != nullptr) gpu::join(branch->end.get());
  if (growing_ != nullptr || &*branch == sharing_) return;
  for (void* memory : branch->found) arena_->give_back(memory);
  for (void* memory : branch->made) arena_->give_back(memory);
  open_.erase(branch);
}

}  // namespace lacuna::detail
