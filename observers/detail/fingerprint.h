#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// A small summary of every element of some tensors, which tells whether a second computation found the same. The CPU
/// repeats itself bit for bit, so there it is a hash. Atomic additions on a GPU do not, so there it is a list of
/// sketches, which are compared with a relative tolerance.
class Fingerprint {
 public:
  Fingerprint() = default;
  explicit Fingerprint(const std::vector<Tensor>& tensors);

  /// On a GPU this waits for the device, so inside a CapturedStep it compares no sketches.
  bool matches(const Fingerprint& other) const;

 private:
  uint64_t hash_ = 0;
  Tensor sketches_;
  double tolerance_ = 0;
};

}  // namespace lacuna::detail
