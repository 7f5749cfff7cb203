#pragma once

#include <lacuna/io/text.h>

#include <algorithm>
#include <locale>
#include <sstream>
#include <vector>

#include "examples/common/files.h"

namespace examples {

/// The whole file, without a byte-order mark. Throws if it is missing or empty.
inline std::string read_text(const std::filesystem::path& path) {
  require(std::filesystem::exists(path), path.string() + " does not exist");
  require(!std::filesystem::is_directory(path), path.string() + " is a folder, not a text file");
  std::string text = lacuna::load_text(path);
  require(!text.empty(), path.string() + " is empty");
  return text;
}

/// The lines that are not blank, whatever their ends, without the blanks round them.
inline std::vector<std::string> read_lines(const std::filesystem::path& path) {
  std::string text = read_text(path);
  std::ranges::replace(text, '\r', '\n');
  std::istringstream stream(text);
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream, line);) {
    line.erase(line.find_last_not_of(" \t") + 1);
    if (!line.empty()) lines.push_back(line.substr(line.find_first_not_of(" \t")));
  }
  return lines;
}

/// The bytes of the character that begins `rest`, or 0 if it is not valid UTF-8.
inline std::size_t character_length(std::string_view rest) {
  const auto& utf8 = std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
  const auto* first = reinterpret_cast<const char8_t*>(rest.data());
  std::mbstate_t state{};
  return utf8.length(state, first, first + rest.size(), 1);
}

/// `name` says in an error which text is not UTF-8.
template <class Visit>
void for_characters(std::string_view text, const std::string& name, const Visit& visit) {
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = character_length(text.substr(at));
    if (length == 0) throw std::runtime_error(name + " is not UTF-8: see byte " + std::to_string(at));
    visit(text.substr(at, length));
    at += length;
  }
}

}  // namespace examples
