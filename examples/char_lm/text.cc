#include "examples/char_lm/text.h"

#include <fstream>
#include <sstream>
#include <stdexcept>

namespace char_lm {
namespace {

/// The bytes of the character that begins `rest`, or 0 if it is not valid UTF-8.
std::size_t character_length(std::string_view rest) {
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

template <class Visit>
void for_characters(std::string_view text, const std::string& name, const Visit& visit) {
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = character_length(text.substr(at));
    if (length == 0) throw std::runtime_error(name + " is not UTF-8: see byte " + std::to_string(at));
    visit(text.substr(at, length));
    at += length;
  }
}

}  // namespace

std::string read_text(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) throw std::runtime_error(path.string() + " does not exist");
  if (std::filesystem::is_directory(path)) throw std::runtime_error(path.string() + " is a folder, not a text file");
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path.string() + " cannot be read");
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string text = std::move(contents).str();
  if (constexpr std::string_view kMark = "\xef\xbb\xbf"; text.starts_with(kMark)) text.erase(0, kMark.size());
  if (text.empty()) throw std::runtime_error(path.string() + " is empty");
  return text;
}

Vocabulary::Vocabulary(std::string_view text, const std::string& name) {
  for_characters(text, name, [&](std::string_view character) {
    if (!numbers_.contains(character)) numbers_.emplace(character, 0);
  });
  for (auto& [character, number] : numbers_) {
    number = size();
    characters_.push_back(character);
  }
}

std::vector<std::int64_t> Vocabulary::encode(std::string_view text, const std::string& name) const {
  std::vector<std::int64_t> tokens;
  for_characters(text, name, [&](std::string_view character) {
    const auto found = numbers_.find(character);
    if (found == numbers_.end())
      throw std::runtime_error(name + " has \"" + std::string(character) + "\", which the text never uses");
    tokens.push_back(found->second);
  });
  return tokens;
}

std::string Vocabulary::decode(const std::vector<std::int64_t>& tokens) const {
  std::string text;
  for (const std::int64_t token : tokens) text += characters_.at(token);
  return text;
}

std::string Vocabulary::alphabet() const {
  std::string text;
  for (const std::string& character : characters_) text += character;
  return text;
}

}  // namespace char_lm
