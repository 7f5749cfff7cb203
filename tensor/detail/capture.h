#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/early_casts.h"
#include "lacuna/tensor/random.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

class Storage;
struct GradSlot;

/// What the captures of one step have in common.
struct CaptureHistory {
  Device device;
  uint64_t first_call;  ///< An epoch, as is the next.
  uint64_t first_capture = 0;
  std::shared_ptr<Arena> arena = std::make_shared<Arena>();
  /// Hashes of the arrays, patterns and numbers that the first capture used. The others must use the same.
  std::optional<std::unordered_set<uint64_t>> marks = {};
};

/// What a CUDA graph needs beside its kernels: their memory, and the work that the host did for them. What the step
/// found on the host must be there before each replay, and what it left there is put back after each.
class Capture {
 public:
  static constexpr int64_t kMostDraws = 4096;

  explicit Capture(CaptureHistory& history);

  /// Whether something from that epoch is younger than the step, but older than the capture.
  bool is_since_first_call(uint64_t epoch) const { return epoch >= history_.first_call && epoch < epoch_; }
  /// Whether it lies in this graph's own memory.
  bool has_made(const Storage& storage) const;
  /// Whether it is older than the graph, and no kernel of that can have changed it so far.
  bool is_unchanged(const std::shared_ptr<Storage>& storage) const;
  /// For kernels that the library does not see.
  void lend_stream();

  /// For memory from before the capture, which must stay where it is.
  void keep(std::shared_ptr<const void> owner);
  /// For a tensor whose address a kernel is given.
  void uses(const Tensor& x);
  /// Takes the hash of something else that is built into the graph.
  void mark(uint64_t hash) { marks_.insert(hash); }
  void writes(const Tensor& x);
  /// An op's input: whether it is frozen, and on the CPU its values, are built into the graph.
  void reads(const Tensor& x);

  /// A variable of the host, which the functions keep alive. Only what is read before it is set has to stay the same.
  void reads(const void* variable, std::function<bool()> is_unchanged, const char* complaint);
  void sets(const void* variable, std::function<void()> set_again);
  /// Likewise for the gradient that a slot stores, before it is read or set.
  void reads_gradient(const std::shared_ptr<GradSlot>& slot);
  void sets_gradient(const std::shared_ptr<GradSlot>& slot);

  /// After the step has returned. Throws if no replay could repeat it.
  void finish();
  /// After a failure: no kernel has run, so the gradients that the step made go, and those that it read come back.
  void abandon();
  /// Throws if the step would now do something else.
  void require_same_start() const;
  /// Whether the program has let go of something that the step uses, and so may have put another in its place.
  bool is_in_doubt() const;
  void before_replay();
  void after_replay();

  const Device device;
  const std::shared_ptr<Arena> arena;
  /// One for each random op, or null if it has been destroyed. Before a replay, each draws a key for `keys`.
  std::vector<Generator*> generators;
  Tensor keys;
  Branches branches{arena};
  EarlyCasts casts;
  bool wants_untouched_memory = false;

 private:
  void watch(const Tensor& x);

  CaptureHistory& history_;
  const uint64_t epoch_;
  std::unordered_set<uint64_t> marks_;
  /// The things from outside that the step uses, each with the number of its owners when the capture finished.
  std::map<std::weak_ptr<const void>, int64_t, std::owner_less<>> watched_;
  std::vector<std::pair<std::shared_ptr<GradSlot>, const Storage*>> found_gradients_;
  std::unordered_set<std::shared_ptr<const void>> kept_;
  std::unordered_map<std::shared_ptr<Storage>, bool> is_written_;
  bool writes_on_the_cpu_ = false, has_lent_stream_ = false;
  std::unordered_set<const void*> variables_;
  std::vector<std::pair<std::function<bool()>, const char*>> conditions_;
  std::vector<std::function<void()>> effects_;
  /// For each slot that the step sets: its gradient before the capture, and once that has finished, after it.
  std::unordered_map<std::shared_ptr<GradSlot>, Tensor> gradients_;
};

/// The capture that this thread is making, or null.
Capture*& current_capture();

}  // namespace lacuna::detail
