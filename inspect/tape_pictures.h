#pragma once

#include <filesystem>
#include <string>

#include "lacuna/inspect/tape.h"

// A tape as a graph of boxes, with values and gradients. Record under KeepValues to see every value and constant, and
// draw before backward(), which frees what the gradients need. Drawing changes no grad().

namespace lacuna {

struct TapePictureOptions {
  /// Of a longer tape, the last so many are shown, with a notice. A folded module counts as one.
  std::size_t most_ops = 300;
  /// The ops of a module become one box. With the name "blocks.0.mlp.fc1.weight" on the tape, 1 gives a box for
  /// "blocks.0", 2 gives one for "blocks.0.mlp", and 0 shows every op.
  int module_depth = 1;
  bool gradients = true;  ///< They take a backward pass, which runs the hooks.
  Tensor seed = {};       ///< The gradient of the tape's output; ones if undefined.
};

/// For Graphviz.
std::string to_dot(const Tape& tape, const TapePictureOptions& options = {});

/// Between scalars, each arrow into an op says: upstream gradient × local derivative = what is passed back.
std::string to_svg(const Tape& tape, const TapePictureOptions& options = {});

/// A page that needs no other file. It fits the window, zooms, unfolds a module on a click, and steps through the
/// backward pass. It also shows small Jacobians, patterns and attention weights.
std::string to_html(const Tape& tape, const TapePictureOptions& options = {});

void save_dot(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options = {});
void save_svg(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options = {});
void save_html(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options = {});

}  // namespace lacuna
