#pragma once

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "examples/common/files.h"

namespace examples {

/// The whole file, without a byte-order mark. Throws if it is missing or empty.
inline std::string read_text(const std::filesystem::path& path) {
  require(std::filesystem::exists(path), path.string() + " does not exist");
  require(!std::filesystem::is_directory(path), path.string() + " is a folder, not a text file");
  const std::ifstream file(path, std::ios::binary);
  require(file.good(), path.string() + " cannot be read");
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string text = std::move(contents).str();
  if (constexpr std::string_view kMark = "\xef\xbb\xbf"; text.starts_with(kMark)) text.erase(0, kMark.size());
  require(!text.empty(), path.string() + " is empty");
  require(!text.starts_with("\xff\xfe") && !text.starts_with("\xfe\xff"),
          path.string() + " is UTF-16; save it as UTF-8");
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
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(rest[at]); };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc2 || lead > 0xf4 || rest.size() < length) return 0;
  for (std::size_t at = 1; at < length; ++at) {
    if (byte(at) < 0x80 || byte(at) > 0xbf) return 0;
  }
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool no_character = (lead == 0xed && byte(1) > 0x9f) || (lead == 0xf4 && byte(1) > 0x8f);
  return overlong || no_character ? 0 : length;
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
