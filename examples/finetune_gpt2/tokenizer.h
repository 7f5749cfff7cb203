#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace gpt2 {

/// GPT-2's byte-level byte-pair encoding (Radford and others, 2019).
class Tokenizer {
 public:
  /// Reads tokenizer.json, or else vocab.json and merges.txt.
  explicit Tokenizer(const std::filesystem::path& folder);

  /// `name` says in an error which text was at fault.
  std::vector<std::int64_t> encode(std::string_view text, const std::string& name) const;
  /// Bytes that do not make a whole character become U+FFFD.
  std::string decode(const std::vector<std::int64_t>& tokens) const;

  /// One more than the highest token.
  std::int64_t size() const { return bytes_of_.rbegin()->first + 1; }

 private:
  struct Merge {
    std::int64_t rank, result;
  };

  std::int64_t token_for(const std::string& spelling) const;
  void add_merge(const std::string& left, const std::string& right);
  void encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const;

  std::unordered_map<std::string, std::int64_t> by_spelling_;
  std::map<std::int64_t, std::string> bytes_of_;
  std::array<std::int64_t, 256> of_byte_{};
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  /// Such as <|endoftext|>, which are matched whole.
  std::map<std::string, std::int64_t> specials_;
};

}  // namespace gpt2
