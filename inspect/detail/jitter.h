#pragma once

#include <vector>

#include "lacuna/engine/hooks.h"
#include "lacuna/inspect/tape.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

/// While it lives, each gradient between the ops of a tape is changed at random in its last digits. That hardly moves
/// a true gradient, but it swamps one that is what rounding has left of terms that cancel.
class Jitter {
 public:
  explicit Jitter(const Tape& tape);
  Jitter(const Jitter&) = delete;
  Jitter& operator=(const Jitter&) = delete;
  ~Jitter();

 private:
  Generator generator_;
  std::vector<HookHandle> hooks_;
};

}  // namespace lacuna::detail
