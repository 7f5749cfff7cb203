#pragma once

#include <cuda.h>

#include <initializer_list>

namespace lacuna::detail::cuda {

/// Describes an array of 16-bit elements to Hopper's copy engine, with its innermost dimension first. The strides count
/// bytes, and begin with the second dimension. A row of the box spans the swizzle, and what lies outside the array
/// arrives as zeros.
CUtensorMap tensor_map(void* data, std::initializer_list<cuuint64_t> sizes, std::initializer_list<cuuint64_t> strides,
                       cuuint32_t box_columns, cuuint32_t box_rows, cuuint32_t box_layers = 1);

}  // namespace lacuna::detail::cuda
