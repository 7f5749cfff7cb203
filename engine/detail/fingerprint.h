#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// A small summary of some tensors' values, which tells whether a second computation found the same. The CPU repeats
/// itself bit for bit, so there a hash covers every element. Atomic additions on a GPU do not, and neither does another
/// number of threads: then a few elements of each tensor are compared, with a tolerance.
class Fingerprint {
 public:
  Fingerprint() = default;
  explicit Fingerprint(const std::vector<Tensor>& tensors);

  /// On a GPU this waits for the device, so inside a CapturedStep it compares no samples.
  bool matches(const Fingerprint& other) const;

 private:
  std::uint64_t hash_ = 0;
  int threads_ = 0;  // 0 if a tensor is not on the CPU.
  Tensor samples_;
};

}  // namespace lacuna::detail
