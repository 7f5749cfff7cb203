#pragma once

#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail::cpu {

/// Sets out[i] to stream.normal(i), to float32's accuracy, for each i from `begin` to `end`.
void draw_normals(float* out, RandomStream stream, std::int64_t begin, std::int64_t end);

}  // namespace lacuna::detail::cpu
