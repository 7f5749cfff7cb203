#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "examples/common/expression.h"

namespace examples {

class JsonFields;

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
    bool is_normalized = false;  // Then it is looked for only between the others.
  };

  // In tokenizer_files.cc.
  void read_tokenizer_json(JsonFields file);
  void read_splitters(JsonFields& file);
  void read_model(JsonFields model);
  void read_template(JsonFields& file);
  void read_settings(const std::filesystem::path& folder);
  void add_token(const nlohmann::json& description, std::int64_t token);
  void add_merge(const std::string& line);

  void index_tokens();
  std::int64_t added_token(const std::string& spelling) const;
  std::int64_t token_for(const std::string& spelling) const;
  void require_composed(std::string_view text, const std::string& name) const;
  void encode_added(std::string_view text, bool normalized, std::vector<std::int64_t>& tokens) const;
  void encode_plain(std::string_view text, std::vector<std::int64_t>& tokens) const;
  void encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const;

  // Text is cut by the splitters in turn, then given its spaces, and then cut into words. Merges never cross a cut.
  std::vector<Expression> splitters_;
  std::optional<Expression> words_;
  std::unordered_map<std::string, std::int64_t> by_spelling_;
  std::map<std::int64_t, std::string> bytes_of_;
  std::array<std::int64_t, 256> of_byte_{};  // -1 for one that the vocabulary lacks.
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  std::map<std::string, Added, std::less<>> added_;
  std::int64_t merges_listed_ = 0, beyond_vocabulary_ = 0;  // The second counts added tokens.
  bool adds_prefix_space_ = false, prefers_whole_words_ = false, replaces_unknown_bytes_ = false, composes_ = false;
  std::vector<std::int64_t> before_, after_;  // Round every text.
};

}  // namespace examples
