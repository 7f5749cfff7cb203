#pragma once

#include <filesystem>
#include <string>

#include "lacuna/engine/tape.h"

namespace lacuna {

struct TapePictureOptions {
  std::size_t most_ops = 300;  ///< Of a longer tape, the last so many are shown, with a notice.
};

/// For Graphviz.
std::string to_dot(const Tape& tape, TapePictureOptions options = {});

/// One row for each tensor, with a line from it to each op that reads it.
std::string to_svg(const Tape& tape, TapePictureOptions options = {});

/// A page that needs no other file. It steps through a backward pass from a gradient of ones, and shows values,
/// gradients, patterns and attention weights. Make it before backward(), which frees what the pass needs.
std::string to_html(const Tape& tape, TapePictureOptions options = {});

void save_dot(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options = {});
void save_svg(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options = {});
void save_html(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options = {});

}  // namespace lacuna
