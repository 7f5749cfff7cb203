#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace examples {

/// GPT-2's byte-level byte-pair encoding (Radford and others, 2019), which Llama 3 and SmolLM also use.
class Tokenizer {
 public:
  /// Reads tokenizer.json, or else vocab.json and merges.txt; then the added tokens and settings beside them.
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

  /// Such as <|endoftext|>, which is matched whole.
  struct Added {
    std::int64_t token = -1;  // If the files give it no id.
    bool strips_left = false, strips_right = false, is_single_word = false;
  };

  void read_tokenizer_json(const std::filesystem::path& path);
  void add_splitter(const nlohmann::json& description, const std::string& file);
  void read_settings(const std::filesystem::path& folder);
  void add_token(const nlohmann::json& description, std::int64_t token);
  std::int64_t added_token(const std::string& spelling) const;
  std::int64_t token_for(const std::string& spelling) const;
  void add_merge(const std::string& line);
  void encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const;

  std::vector<std::string> splitters_;  // Regular expressions, applied in turn. Merges never cross a match's ends.
  std::unordered_map<std::string, std::int64_t> by_spelling_;
  std::map<std::int64_t, std::string> bytes_of_;
  std::array<std::int64_t, 256> of_byte_{};  // -1 for one that the vocabulary lacks.
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  std::map<std::string, Added, std::less<>> added_;
  bool adds_prefix_space_ = false, prefers_whole_words_ = false;
  std::vector<std::int64_t> before_, after_;  // Round every text.
};

}  // namespace examples
