#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "lacuna/io/detail/elements.h"

// The .npy format: a magic string, a version, the header's length, a header that is a Python dict, then the elements.

namespace lacuna::detail {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// A file, or a member of an archive, that is read once from its start.
struct NpySource {
  std::string name;  ///< For errors.
  int64_t size;
  std::function<void(void* to, int64_t bytes)> read;
};

Tensor read_npy(const NpySource& source);
/// An array that holds one ASCII string.
std::string read_npy_string(const NpySource& source);

struct NpyList {
  StoredType type;
  int64_t size;
};

/// Reads only the header of a list of little-endian whole numbers, and refuses any other array.
NpyList read_npy_list(const NpySource& source);

/// `type` is NumPy's, such as "<u2".
std::string npy_header(const std::string& type, const Shape& shape);

struct NpyBytes {
  explicit NpyBytes(const Tensor& x);
  explicit NpyBytes(const std::string& ascii);

  int64_t data_size() const { return data.numel() * element_size(data.dtype()); }

  std::string header;
  Tensor data;  ///< Contiguous, on the CPU.
};

}  // namespace lacuna::detail
