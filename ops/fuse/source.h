#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lacuna/ops/fuse/kernel.h"

// A fused kernel as CUDA source. A team of threads takes a chunk of one row at a time, and each of its threads holds a
// few neighbouring columns in registers. Sizes, strides and numbers are parameters, so few calls need a new source.

namespace lacuna::detail::fusion {

struct Teams {
  explicit Teams(const Kernel& kernel);

  int lanes;  ///< Columns for each thread.
  int size;   ///< Threads: a power of two up to a warp, or whole warps.
  int block;  ///< Threads too. A team of several warps has its block to itself.
  Split split;
  int64_t count;
};

struct Source {
  std::string text;                      ///< It defines the kernel `fused`.
  std::vector<std::uint64_t> arguments;  ///< Each begins at the start of its word.
};

/// `report` is where the kernel leaves a bad index, its bound and the op's name.
Source write_source(const Kernel& kernel, void* report = nullptr);

/// The text of "prelude.cuh", which every source includes.
const char* prelude();

}  // namespace lacuna::detail::fusion
