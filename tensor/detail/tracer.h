#pragma once

#include "lacuna/tensor/tensor.h"

// All that tensors and the tape know of fuse(). Inside it, an op may note what it would compute instead of doing so.

namespace lacuna::detail {

class Storage;

/// Stands in for the memory of such an op's result.
class Deferred {
 public:
  virtual ~Deferred() = default;
  virtual bool is_pending() const = 0;
  /// Computes the result, if that has not been done.
  virtual Storage& memory() = 0;
};

class Tracer {
 public:
  virtual ~Tracer() = default;
  /// Whether ops are to be noted now.
  virtual bool is_listening() const = 0;
  /// Is told before anyone learns the address of x, and so before any write to it.
  virtual void before_access(const Tensor& x) = 0;
  /// For the sums of gradients, whose parts may differ in dtype.
  virtual Tensor add(const Tensor& a, const Tensor& b, DType dtype) = 0;
};

/// This thread's innermost, or null.
inline Tracer*& current_tracer() {
  static constinit thread_local Tracer* tracer = nullptr;
  return tracer;
}

inline bool is_tracing() { return current_tracer() != nullptr && current_tracer()->is_listening(); }

}  // namespace lacuna::detail
