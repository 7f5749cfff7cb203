#include "examples/common/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <functional>
#include <memory>
#include <queue>
#include <utility>

#include "examples/common/json_file.h"

namespace examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using std::int64_t;

/// The files spell each byte as a visible character: itself if it is one, and otherwise the next from U+0100 on.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const bool is_visible = (byte > ' ' && byte < 127) || (byte > 160 && byte != 173);
    const int code = is_visible ? byte : spare++;
    spellings[byte] = code < 128
                          ? std::string{static_cast<char>(code)}
                          : std::string{static_cast<char>(0xc0 | code >> 6), static_cast<char>(0x80 | (code & 0x3f))};
  }
  return spellings;
}

/// GPT-2's pieces: contractions, and runs of letters, digits, other marks or blanks.
constexpr const char* kWords = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}++| ?\p{N}++| ?[^\p{White_Space}\p{L}\p{N}]++|)"
                               R"(\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";

/// Cuts each piece at both ends of every match.
std::vector<std::string_view> split_at(const std::string& expression, const std::vector<std::string_view>& pieces) {
  thread_local std::map<std::string, std::shared_ptr<pcre2_code>> compiled;
  std::shared_ptr<pcre2_code>& code = compiled[expression];
  int error = 0;
  PCRE2_SIZE offset = 0;
  if (code == nullptr)
    code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(), PCRE2_UTF | PCRE2_UCP,
                             &error, &offset, nullptr),
               pcre2_code_free);
  require(code != nullptr, "PCRE2 cannot read the tokenizer's expression " + expression);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> parts;
  for (const std::string_view text : pieces) {
    for (std::size_t at = 0; at < text.size();) {
      const int status = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                     PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
      if (status < PCRE2_ERROR_NOMATCH)
        throw std::runtime_error("PCRE2 cannot split the text: error " + std::to_string(status));
      for (const std::size_t end : {status < 0 ? text.size() : ends[0], status < 0 ? text.size() : ends[1]}) {
        if (end > at) parts.push_back(text.substr(at, end - at));
        at = end;
      }
    }
  }
  return parts;
}

/// Cuts Unicode's white space off one end.
void strip(std::string_view& text, bool at_front) {
  constexpr std::string_view kBlanks =
      "\t\n\v\f\r \u0085\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u2028\u2029"
      "\u202f\u205f\u3000";
  for (std::size_t before = 0; std::exchange(before, text.size()) != text.size();) {
    for_characters(kBlanks, "a blank", [&](std::string_view blank) {
      if (at_front && text.starts_with(blank)) text.remove_prefix(blank.size());
      if (!at_front && text.ends_with(blank)) text.remove_suffix(blank.size());
    });
  }
}

/// A stage of tokenizer.json is absent, one step, or a sequence of them.
json steps_of(const json& stage, const char* list) {
  return stage.is_null() ? json::array() : stage.value(list, json::array({stage}));
}

std::string spelling_of(const json& token) { return token.is_object() ? token.at("content") : token; }

}  // namespace

Tokenizer::Tokenizer(const fs::path& folder) {
  if (fs::exists(folder / "tokenizer.json")) {
    read_tokenizer_json(folder / "tokenizer.json");
  } else {
    splitters_ = {kWords};
    with_json(folder / "vocab.json", [&](const json& root) { root.get_to(by_spelling_); });
    for (const std::string& line : read_lines(folder / "merges.txt")) {
      if (!line.starts_with("#version")) add_merge(line);
    }
  }
  read_settings(folder);
  added_.erase("");

  std::map<std::string, char, std::less<>> byte_spelled;
  for (int byte = 0; const std::string& spelling : byte_spellings()) {
    of_byte_[byte] = by_spelling_.contains(spelling) ? token_for(spelling) : -1;
    byte_spelled[spelling] = static_cast<char>(byte++);
  }
  for (const auto& [spelling, token] : by_spelling_) {
    std::string& bytes = bytes_of_[token];
    for_characters(spelling, "a token", [&](std::string_view character) {
      const auto found = byte_spelled.find(character);
      bytes += found == byte_spelled.end() ? character : std::string_view(&found->second, 1);
    });
  }
  for (const auto& [spelling, added] : added_) {
    if (added.token >= 0) bytes_of_[added.token] = spelling;
  }
  require(!by_spelling_.empty(), "the tokenizer's vocabulary is empty");
  require(bytes_of_.begin()->first >= 0 && bytes_of_.rbegin()->first < INT32_MAX,
          "the tokenizer has an id out of range");
}

void Tokenizer::read_tokenizer_json(const fs::path& path) {
  with_json(path, [&](const json& root) {
    const json& model = root.at("model");
    const json splitters = steps_of(root.at("pre_tokenizer"), "pretokenizers");
    require(
        !splitters.empty() && splitters.back().at("type") == "ByteLevel" && root.value("normalizer", json()).is_null(),
        path.string() + " does not split text as GPT-2's does; SentencePiece's tokenizers are not supported");
    for (const json& splitter : splitters) add_splitter(splitter, path);
    prefers_whole_words_ = model.value("ignore_merges", false);
    model.at("vocab").get_to(by_spelling_);
    for (const json& merge : model.at("merges"))
      add_merge(merge.is_string() ? merge.get<std::string>()
                                  : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>());
    for (const json& added : root.value("added_tokens", json::array())) add_token(added, added.at("id"));
    std::vector<int64_t>* side = &before_;
    for (const json& processor : steps_of(root.value("post_processor", json()), "processors")) {
      for (const json& piece : processor.value("single", json::array())) {
        if (piece.contains("Sequence"))
          side = &after_;
        else
          side->push_back(added_token(piece.at("SpecialToken").at("id")));
      }
    }
  });
}

void Tokenizer::add_splitter(const json& description, const std::string& file) {
  const json& type = description.at("type");
  if (type == "ByteLevel") {
    if (description.value("use_regex", true)) splitters_.emplace_back(kWords);
  } else if (type == "Digits") {
    splitters_.emplace_back(description.at("individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
  } else {
    require(type == "Split" && description.at("behavior") == "Isolated",
            file + " splits text in a way that is not supported: " + description.dump());
    splitters_.push_back(description.at("pattern").at("Regex"));
  }
}

void Tokenizer::read_settings(const fs::path& folder) {
  const auto if_there = [&](const char* name, const auto& read) {
    if (fs::exists(folder / name)) with_json(folder / name, read);
  };
  json roles{{"bos_token", "<|endoftext|>"}, {"eos_token", "<|endoftext|>"}, {"unk_token", "<|endoftext|>"}};
  if (fs::exists(folder / "tokenizer.json") && !by_spelling_.contains("<|endoftext|>")) roles.clear();  // Not GPT-2's.
  const auto read_roles = [&](const json& root) {
    for (const auto& [key, value] : root.items()) {
      const bool is_list = key.ends_with("_special_tokens") && value.is_structured();
      if (!is_list && !(key.ends_with("_token") && (value.is_string() || value.is_object()))) continue;
      for (const json& token : is_list ? value : json::array({value}))
        roles[is_list ? key + spelling_of(token) : key] = spelling_of(token);
    }
  };
  bool adds_bos = false, adds_eos = false;
  if_there("added_tokens.json", [&](const json& root) {
    for (const auto& [spelling, token] : root.items()) added_[spelling].token = token;
  });
  if_there("special_tokens_map.json", read_roles);
  if_there("tokenizer_config.json", [&](const json& root) {
    read_roles(root);
    const json numbered = root.value("added_tokens_decoder", json::object());
    for (const auto& [number, description] : numbered.items()) add_token(description, json::parse(number));
    // As in transformers, this file decides the space, whatever tokenizer.json says.
    adds_prefix_space_ = root.value("add_prefix_space", json()) == true;
    adds_bos = root.value("add_bos_token", json()) == true;
    adds_eos = root.value("add_eos_token", json()) == true;
  });
  for (const std::string spelling : roles)
    added_.try_emplace(spelling, Added{.token = by_spelling_.contains(spelling) ? token_for(spelling) : -1});
  if (fs::exists(folder / "tokenizer.json")) return;
  if (adds_bos) before_ = {added_token(roles["bos_token"])};
  if (adds_eos) after_ = {added_token(roles["eos_token"])};
}

void Tokenizer::add_token(const json& description, int64_t token) {
  added_[spelling_of(description)] = {token, description.value("lstrip", false), description.value("rstrip", false),
                                      description.value("single_word", false)};
}

int64_t Tokenizer::added_token(const std::string& spelling) const {
  require(added_.contains(spelling) && added_.at(spelling).token >= 0,
          "the tokenizer gives " + spelling + " no id; save it again with transformers");
  require(!added_.at(spelling).is_single_word, "the token " + spelling + " is single_word, which is not supported");
  return added_.at(spelling).token;
}

int64_t Tokenizer::token_for(const std::string& spelling) const {
  const auto found = by_spelling_.find(spelling);
  if (found == by_spelling_.end()) throw std::runtime_error("the tokenizer's vocabulary lacks \"" + spelling + "\"");
  return found->second;
}

void Tokenizer::add_merge(const std::string& line) {
  const std::size_t space = line.find(' ');
  require(space != std::string::npos, "the tokenizer's merge \"" + line + "\" is not two tokens");
  const std::string left = line.substr(0, space), right = line.substr(space + 1);
  merges_.insert({{token_for(left), token_for(right)}, {std::ssize(merges_), token_for(left + right)}});
}

/// Makes the earliest-learned merge, leftmost first, until there is none. A queue keeps a long word from taking
/// quadratic time.
void Tokenizer::encode_word(std::string_view word, std::vector<int64_t>& tokens) const {
  constexpr int64_t kGone = -1;
  struct Piece {
    int64_t token, previous, next;
  };
  static const std::array<std::string, 256> kSpellings = byte_spellings();
  std::vector<Piece> pieces;
  std::string spelling;
  for (const unsigned char byte : word) {
    // As in transformers, a byte that has no token is left out.
    if (of_byte_[byte] >= 0) pieces.push_back({of_byte_[byte], std::ssize(pieces) - 1, std::ssize(pieces) + 1});
    spelling += kSpellings[byte];
  }
  if (prefers_whole_words_ && by_spelling_.contains(spelling)) return tokens.push_back(token_for(spelling));
  const int64_t size = std::ssize(pieces);
  const auto merge_at = [&](int64_t at) {
    return at < 0 || pieces[at].next == size ? merges_.end()
                                             : merges_.find({pieces[at].token, pieces[pieces[at].next].token});
  };
  using Candidate = std::pair<int64_t, int64_t>;  // A rank and a place.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](int64_t at) {
    if (const auto merge = merge_at(at); merge != merges_.end()) candidates.emplace(merge->second.rank, at);
  };
  for (int64_t at = 0; at < size; ++at) consider(at);
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const auto merge = merge_at(at);
    if (merge == merges_.end() || merge->second.rank != rank) continue;  // A neighbour has changed since.
    Piece &left = pieces[at], &right = pieces[left.next];
    left = {merge->second.result, left.previous, right.next};
    right.token = kGone;
    if (left.next < size) pieces[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }
  for (int64_t at = 0; at < size; at = pieces[at].next) tokens.push_back(pieces[at].token);
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const std::string& name) const {
  for_characters(text, name, [](std::string_view /*character*/) {});
  std::vector<int64_t> tokens = before_;
  const auto encode_plain = [&](std::string_view plain) {
    const bool needs_space = adds_prefix_space_ && !plain.empty() && !plain.starts_with(' ');
    const std::string spaced = (needs_space ? " " : "") + std::string(plain);
    std::vector<std::string_view> words{spaced};
    for (const std::string& splitter : splitters_) words = split_at(splitter, words);
    for (const std::string_view word : words) encode_word(word, tokens);
  };
  for (std::size_t at = 0; at < text.size();) {
    // Of those that begin here, the longest comes last.
    auto found = added_.end();
    for (auto each = added_.lower_bound(text.substr(at, 1)); each != added_.end() && each->first[0] == text[at];
         ++each) {
      if (text.substr(at).starts_with(each->first)) found = each;
    }
    if (found == added_.end()) {
      ++at;
      continue;
    }
    const auto& [spelling, added] = *found;
    std::string_view plain = text.substr(0, at);
    if (added.strips_left) strip(plain, false);
    encode_plain(plain);
    tokens.push_back(added_token(spelling));
    text.remove_prefix(std::exchange(at, 0) + spelling.size());
    if (added.strips_right) strip(text, true);
  }
  encode_plain(text);
  tokens.insert(tokens.end(), after_.begin(), after_.end());
  return tokens;
}

std::string Tokenizer::decode(const std::vector<int64_t>& tokens) const {
  std::string bytes, text;
  for (const int64_t token : tokens) bytes += bytes_of_.contains(token) ? bytes_of_.at(token) : "";
  for (std::string_view rest = bytes; !rest.empty();) {
    const std::size_t length = character_length(rest);
    text += length == 0 ? "\xef\xbf\xbd" : rest.substr(0, length);
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

}  // namespace examples
