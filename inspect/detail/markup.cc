#include "lacuna/inspect/detail/markup.h"

#include <algorithm>
#include <vector>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

/// The bytes of the first character; 0 if it is not UTF-8, or not one that XML can hold.
std::size_t printable_length(std::string_view rest) {
  const auto lead = static_cast<unsigned char>(rest[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc2 || lead > 0xf4 || rest.size() < length) return 0;
  char32_t code = lead & (0x7f >> length);
  for (const char byte : rest.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  const bool is_overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  return is_overlong || (code >= 0xd800 && code < 0xe000) || code == 0xfffe || code == 0xffff || code > 0x10ffff
             ? 0
             : length;
}

std::vector<std::string_view> characters_of(std::string_view words) {
  std::vector<std::string_view> characters;
  while (!words.empty()) {
    const std::size_t length = printable_length(words);
    characters.push_back(length == 0 ? "\xef\xbf\xbd" : words.substr(0, length));
    words.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return characters;
}

}  // namespace

std::string xml_escaped(std::string_view words) {
  std::string escaped;
  for (const std::string_view character : characters_of(words)) {
    escaped += character.find_first_of("&<>\"'") == 0 ? text("&#", int{character[0]}, ";") : std::string(character);
  }
  return escaped;
}

std::string dot_escaped(std::string_view words) {
  std::string escaped;
  for (const std::string_view character : characters_of(words)) {
    if (character == "\"" || character == "\\") escaped += '\\';
    escaped += character == "&" ? "&amp;" : character;  // Graphviz reads entities in labels.
  }
  return escaped;
}

std::string shortened(std::string_view words, std::size_t most) {
  const std::vector<std::string_view> characters = characters_of(words);
  std::string kept;
  for (std::size_t i = 0; i < std::min(most, characters.size()); ++i) {
    kept += i + 1 == most && characters.size() > most ? "\xe2\x80\xa6" : characters[i];
  }
  return kept;
}

std::size_t letter_count(std::string_view words) { return characters_of(words).size(); }

std::string svg_start(std::int64_t width, std::int64_t height, int font_size) {
  return text("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height, "' viewBox='0 0 ", width,
              " ", height, "' font-family='ui-monospace, Menlo, Consolas, monospace' font-size='", font_size,
              "' fill='#1c2330'><rect width='100%' height='100%' fill='#fff'/>\n");
}

}  // namespace lacuna::detail
