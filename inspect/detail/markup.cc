#include "lacuna/inspect/detail/markup.h"

#include <algorithm>
#include <locale>
#include <vector>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

/// The bytes of the first character; 0 if it is not UTF-8, or not one that XML can hold.
std::size_t printable_length(std::string_view rest) {
  const auto& utf8 = std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
  const auto *first = reinterpret_cast<const char8_t*>(rest.data()), *next = first;
  std::mbstate_t state{};
  char32_t code = 0, *written = nullptr;
  utf8.in(state, first, first + rest.size(), next, &code, &code + 1, written);
  return code < ' ' || code == 0x7f || (code >= 0xd800 && code < 0xe000) || code == 0xfffe || code == 0xffff
             ? 0
             : next - first;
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

std::string svg_start(int64_t width, int64_t height, int font_size) {
  return text("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height, "' viewBox='0 0 ", width,
              " ", height, "' font-family='ui-monospace, Menlo, Consolas, monospace' font-size='", font_size,
              "' fill='#1c2330'><rect width='100%' height='100%' fill='#fff'/>\n");
}

}  // namespace lacuna::detail
