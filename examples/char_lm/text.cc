#include "examples/char_lm/text.h"

#include "examples/common/text_file.h"

namespace char_lm {
using examples::for_characters;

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
