#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "lacuna/tensor/detail/arena.h"

// A small kernel leaves most of a GPU idle. So in a CUDA graph, work that is not needed soon, such as a weight's
// gradient, goes on a branch. Nothing waits for that until it touches memory that the branch uses.

namespace lacuna::detail {

using Work = std::function<void()>;

/// Calls `side` and then `main`, which may run at the same time. Neither may write to a tensor that the other uses.
void beside(const Work& side, const Work& main = nullptr);

class Branches {
 public:
  explicit Branches(std::shared_ptr<Arena> arena) : arena_(std::move(arena)) {}

  void fork(const Work& side, const Work& main);
  /// Is told of each block of memory that is allocated, and then before each use of it.
  void touch(void* memory, bool is_new = false);
  void join_all();

 private:
  struct Branch {
    std::shared_ptr<void> end;
    std::vector<void*> found, made;  ///< The arena holds these for it.
    int64_t bytes = 0;
  };

  void join(std::list<Branch>::iterator branch);

  const std::shared_ptr<Arena> arena_;
  std::list<Branch> open_;
  Branch *growing_ = nullptr, *sharing_ = nullptr;  ///< While its `side` runs, and while its `main` does.
};

}  // namespace lacuna::detail
