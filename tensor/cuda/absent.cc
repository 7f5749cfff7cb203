// The GPU back end of a build without CUDA.

#include "lacuna/tensor/detail/gpu.h"

namespace lacuna::detail::gpu {

int device_count() { return 0; }
std::string why_absent() { return "Lacuna was built without CUDA; build with --config=cuda"; }
bool has_broken_driver() { return false; }

}  // namespace lacuna::detail::gpu
