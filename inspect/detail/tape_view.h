#pragma once

#include <span>
#include <string>
#include <vector>

#include "lacuna/inspect/tape_pictures.h"

namespace lacuna::detail {

/// The part of a tape that a picture shows.
struct TapeView {
  /// One tensor. It is a source unless the op that made it is shown.
  struct Row {
    std::size_t tensor;
    const TapeEntry* op;
    std::span<const std::size_t> sources = {};  ///< The tensors that a line comes from.
  };

  TapeView(const Tape& whole, TapePictureOptions options);

  /// The op's name, or what kind of source it is.
  std::string origin(const Row& row) const;

  const Tape& tape;
  std::size_t first_op;
  /// Each source comes just before the first op that reads it.
  std::vector<Row> rows;
  std::string notice;
};

/// The rows are groups with the ids "t" + their tensor's number. A page asks for room after each, for its gradient.
std::string draw_tape(const TapeView& view, bool with_room);

/// The file's name without its folders, and the line.
std::string short_location(SourceLocation location);

}  // namespace lacuna::detail
