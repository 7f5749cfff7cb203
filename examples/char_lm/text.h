#pragma once

#include <cstdint>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace char_lm {

/// Lacuna's manual and sources, which the build embeds.
std::string_view own_text();

/// Numbers the distinct characters of a UTF-8 text. A token is a whole code point, so a sample is never cut
/// mid-character.
class Vocabulary {
 public:
  /// `name` says in an error which text was at fault.
  Vocabulary(std::string_view text, const std::string& name);

  std::vector<std::int64_t> encode(std::string_view text, const std::string& name) const;
  std::string decode(const std::vector<std::int64_t>& tokens) const;

  std::int64_t size() const { return std::ssize(characters_); }
  /// Every character, in the order of their numbers.
  std::string alphabet() const;

 private:
  std::vector<std::string> characters_;
  std::map<std::string, std::int64_t, std::less<>> numbers_;
};

}  // namespace char_lm
