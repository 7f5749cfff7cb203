#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Users' names as plain text. Both escapes replace control characters and bytes that are not UTF-8.

namespace lacuna::detail {

/// For the text and the attributes of HTML and SVG.
std::string xml_escaped(std::string_view words);

/// For a quoted label in DOT.
std::string dot_escaped(std::string_view words);

/// At most `most` characters, of which the last is an ellipsis if any were left out.
std::string shortened(std::string_view words, std::size_t most);

/// How many characters the escapes give.
std::size_t letter_count(std::string_view words);

/// Opens a drawing on a white ground.
std::string svg_start(int64_t width, int64_t height, int font_size);

}  // namespace lacuna::detail
