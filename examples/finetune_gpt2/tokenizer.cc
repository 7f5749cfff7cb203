#include "examples/finetune_gpt2/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <functional>
#include <memory>
#include <queue>

#include "examples/finetune_gpt2/json_file.h"

namespace gpt2 {
namespace {

using examples::require;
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

/// Merges never cross these pieces: contractions, and runs of letters, digits, other marks or blanks.
void for_words(std::string_view text, const std::function<void(std::string_view)>& visit) {
  static const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> kWord = [] {
    constexpr std::string_view kPattern =
        R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}++| ?\p{N}++| ?[^\p{White_Space}\p{L}\p{N}]++|)"
        R"(\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(kPattern.data()), kPattern.size(),
                                     PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
    require(code != nullptr, "PCRE2 lacks Unicode properties");
    return std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>(code, pcre2_code_free);
  }();
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  for (std::size_t at = 0; at < text.size();) {
    const int status = pcre2_match(kWord.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                   PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status < 0) throw std::runtime_error("PCRE2 cannot split the text: error " + std::to_string(status));
    const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
    visit(text.substr(at, end - at));
    at = end;
  }
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  const auto add_line = [&](const std::string& line) {
    const std::size_t space = line.find(' ');
    require(space != std::string::npos, "the tokenizer's merge \"" + line + "\" is not two tokens");
    add_merge(line.substr(0, space), line.substr(space + 1));
  };
  if (std::filesystem::exists(folder / "tokenizer.json")) {
    with_json(folder / "tokenizer.json", [&](const json& root) {
      const json& splitter = root.at("pre_tokenizer");
      require(splitter.at("type") == "ByteLevel" && !splitter.value("add_prefix_space", false) &&
                  root.value("normalizer", json()).is_null(),
              (folder / "tokenizer.json").string() + " does not split text as GPT-2's does");
      root.at("model").at("vocab").get_to(by_spelling_);
      for (const json& merge : root.at("model").at("merges"))
        merge.is_string() ? add_line(merge) : add_merge(merge.at(0), merge.at(1));
      for (const json& added : root.value("added_tokens", json::array()))
        specials_[added.at("content")] = added.at("id");
    });
  } else {
    with_json(folder / "vocab.json", [&](const json& root) { root.get_to(by_spelling_); });
    std::istringstream lines(examples::read_text(folder / "merges.txt"));
    for (std::string line; std::getline(lines, line);) {
      if (line.ends_with('\r')) line.pop_back();
      if (!line.empty() && !line.starts_with("#version")) add_line(line);
    }
    if (const auto end = by_spelling_.find("<|endoftext|>"); end != by_spelling_.end()) specials_.insert(*end);
  }
  specials_.erase("");

  std::map<std::string, char, std::less<>> byte_spelled;
  for (int byte = 0; const std::string& spelling : byte_spellings()) {
    of_byte_[byte] = token_for(spelling);
    byte_spelled[spelling] = static_cast<char>(byte++);
  }
  for (const auto& [spelling, token] : by_spelling_) {
    std::string& bytes = bytes_of_[token];
    examples::for_characters(spelling, "a token", [&](std::string_view character) {
      const auto found = byte_spelled.find(character);
      bytes += found == byte_spelled.end() ? character : std::string_view(&found->second, 1);
    });
  }
  for (const auto& [spelling, token] : specials_) bytes_of_[token] = spelling;
  require(bytes_of_.begin()->first >= 0 && bytes_of_.rbegin()->first < INT32_MAX,
          "the tokenizer has an id out of range");
}

int64_t Tokenizer::token_for(const std::string& spelling) const {
  const auto found = by_spelling_.find(spelling);
  if (found == by_spelling_.end()) throw std::runtime_error("the tokenizer's vocabulary lacks \"" + spelling + "\"");
  return found->second;
}

void Tokenizer::add_merge(const std::string& left, const std::string& right) {
  merges_.insert({{token_for(left), token_for(right)}, {std::ssize(merges_), token_for(left + right)}});
}

/// Makes the earliest-learned merge, leftmost first, until there is none. A queue keeps a long word from taking
/// quadratic time.
void Tokenizer::encode_word(std::string_view word, std::vector<int64_t>& tokens) const {
  constexpr int64_t kGone = -1;
  struct Piece {
    int64_t token, previous, next;
  };
  const int64_t size = std::ssize(word);
  std::vector<Piece> pieces;
  pieces.reserve(size);
  for (int64_t at = 0; at < size; ++at)
    pieces.push_back({of_byte_[static_cast<unsigned char>(word[at])], at - 1, at + 1});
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
  examples::for_characters(text, name, [](std::string_view /*character*/) {});
  std::vector<int64_t> tokens;
  const auto encode_plain = [&](std::string_view plain) {
    for_words(plain, [&](std::string_view word) { encode_word(word, tokens); });
  };
  std::size_t begin = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    // Backwards, so that of two that begin alike the longer wins.
    const auto special = std::find_if(specials_.rbegin(), specials_.rend(),
                                      [&](const auto& each) { return text.substr(at).starts_with(each.first); });
    if (at < begin || special == specials_.rend()) continue;
    encode_plain(text.substr(begin, at - begin));
    tokens.push_back(special->second);
    begin = at + special->first.size();
  }
  encode_plain(text.substr(begin));
  return tokens;
}

std::string Tokenizer::decode(const std::vector<int64_t>& tokens) const {
  std::string bytes, text;
  for (const int64_t token : tokens) bytes += bytes_of_.contains(token) ? bytes_of_.at(token) : "";
  for (std::string_view rest = bytes; !rest.empty();) {
    const std::size_t length = examples::character_length(rest);
    text += length == 0 ? "\xef\xbf\xbd" : rest.substr(0, length);
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

}  // namespace gpt2
