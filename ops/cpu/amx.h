#pragma once

#include <cstdint>

// Products on Intel's matrix units. Their factors are pairs of bf16, as in SmallProduct.

namespace lacuna::detail::cpu {

/// While it lives, this thread's tile registers are set up, if the processor has them and Linux allows it.
/// Afterwards they are released, so the host program finds none of their state.
class AmxScope {
 public:
  explicit AmxScope(bool is_wanted);
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;
  ~AmxScope();

  static bool is_open();
};

/// The sizes are multiples of 16, and the depth counts pairs.
struct AmxProduct {
  float* c;
  const float *a, *b;
  int64_t c_pitch, a_pitch, b_pitch, rows, depth, columns;
  bool adds;

  void run() const;
};

}  // namespace lacuna::detail::cpu
