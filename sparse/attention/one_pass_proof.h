#pragma once

#include "lacuna/tensor/device.h"

namespace lacuna::detail {

/// Whether each instance of Hopper's one-pass kernel agrees with two passes on a small problem. The kernel works round
/// a fault of one ptxas, and another might break it unseen. The first call waits for the GPU.
bool is_one_pass_proven(Device device);

}  // namespace lacuna::detail
