#pragma once

#include <filesystem>
#include <string>

#include "lacuna/sparse/tensors.h"

// Pictures of patterns. In a large one a cell stands for a square of pairs, and its shade for how many exist.

namespace lacuna {

struct PictureOptions {
  int most_cells = 64;    ///< Along a side, from 1 to 1024.
  int most_matrices = 8;  ///< Of a pattern with leading dimensions. A notice counts the rest.
};

/// "#" is a full cell, "." an empty one, and ":", "+" and "*" are in between.
std::string to_text(const Pattern& pattern, PictureOptions options = {});

std::string to_svg(const Pattern& pattern, PictureOptions options = {});
/// A cell shows its value of largest size, in the colours of a plots::HeatMap.
std::string to_svg(const CsrTensor& matrix, PictureOptions options = {});

void save_svg(const std::filesystem::path& path, const Pattern& pattern, PictureOptions options = {});
void save_svg(const std::filesystem::path& path, const CsrTensor& matrix, PictureOptions options = {});

}  // namespace lacuna
