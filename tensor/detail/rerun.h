#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail {

class Storage;
struct GradSlot;

/// Lets a function run again with the same random numbers, from whichever generators it draws. While it lives, this
/// thread's draws repeat those in the log; further ones are fresh, and are added to it.
class RandomReplay {
 public:
  explicit RandomReplay(std::vector<RandomStream>& log);

  RandomStream draw(Generator& generator, Device device);
  std::size_t draws() const { return next_; }

 private:
  std::vector<RandomStream>& log_;
  std::size_t next_ = 0;
  RandomReplay* outer_;
  Override<RandomReplay*> innermost_;
};

/// While it lives, this thread calls a checkpoint's function for the second time. That call must find the tensors as
/// the first one did, and must change nothing.
class Rerun {
 public:
  Rerun(uint64_t epoch_of_first_call, int threads_of_first_call);
  Rerun(const Rerun&) = delete;
  Rerun& operator=(const Rerun&) = delete;
  ~Rerun();

  /// The innermost, or null.
  static Rerun* current();

  void require_unchanged(const Storage& storage) const;

  /// What num_threads() gives meanwhile, since it decides how the CPU rounds.
  const int threads;
  /// Runs at the end.
  std::vector<std::function<void()>> undo;
  /// The tensors that this call has told to keep a gradient, which only the first call's will get.
  std::vector<std::weak_ptr<GradSlot>> keepers;

 private:
  uint64_t epoch_;
  Rerun* outer_;
};

}  // namespace lacuna::detail
