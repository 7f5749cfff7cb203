#include "examples/common/tokenizer.h"

#include <functional>
#include <queue>
#include <utility>

#include "examples/common/text_file.h"

namespace examples {
namespace {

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

}  // namespace

void Tokenizer::index_tokens() {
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
  for (const std::vector<int64_t>* side : {&before_, &after_}) {
    for (const int64_t token : *side)
      require(bytes_of_.contains(token), "the tokenizer's post_processor adds an id that no token has");
  }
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

/// The normalizer NFC is not applied, so a text must hold none of the characters that it could change.
void Tokenizer::require_composed(std::string_view text, const std::string& name) const {
  if (!composes_) return;
  static const Expression kChangeable(
      R"([[\p{M}&&[^\x{fe00}-\x{fe0f}]]\x{374}\x{37e}\x{387}\x{958}-\x{fff}\x{1100}-\x{11ff}\x{1f71}-\x{2001}\x{2126})"
      R"(\x{212a}\x{212b}\x{2329}\x{232a}\x{2adc}\x{f900}-\x{fb4e}\x{10000}-\x{1d1ff}\x{2f800}-\x{2fa1f}])");
  const std::string_view found = kChangeable.find(text);
  require(found.empty(), name + " may need the normalizer NFC at byte " + std::to_string(found.data() - text.data()) +
                             ", which is not supported; bring it into that form, and take the normalizer out of "
                             "tokenizer.json");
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
    if (of_byte_[byte] < 0 && replaces_unknown_bytes_)
      throw std::runtime_error("the byte " + std::to_string(byte) +
                               " has no token, and the tokenizer's unk_token and byte_fallback are not supported");
    // As in transformers, a byte that has no token is otherwise left out.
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

void Tokenizer::encode_plain(std::string_view text, std::vector<int64_t>& tokens) const {
  if (text.empty()) return;
  std::vector<std::string_view> pieces{text};
  for (const Expression& splitter : splitters_) pieces = splitter.split(pieces);
  for (const std::string_view piece : pieces) {
    const std::string spaced = (adds_prefix_space_ && !piece.starts_with(' ') ? " " : "") + std::string(piece);
    for (const std::string_view word : words_ ? words_->split({spaced}) : std::vector<std::string_view>{spaced})
      encode_word(word, tokens);
  }
}

/// Finds one of the two kinds of added tokens, and hands on what lies between them.
void Tokenizer::encode_added(std::string_view text, bool normalized, std::vector<int64_t>& tokens) const {
  const auto hand_on = [&](std::string_view between) {
    normalized ? encode_plain(between, tokens) : encode_added(between, true, tokens);
  };
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    // Of those that begin here, the longest comes last.
    auto found = added_.end();
    for (auto each = added_.lower_bound(text.substr(at, 1)); each != added_.end() && each->first[0] == text[at];
         ++each) {
      if (each->second.is_normalized == normalized && text.substr(at).starts_with(each->first)) found = each;
    }
    if (found == added_.end()) {
      ++at;
      continue;
    }
    const auto& [spelling, added] = *found;
    std::string_view before = text.substr(done, std::max(at, done) - done), after = text.substr(at + spelling.size());
    if (added.strips_left) strip(before, false);
    if (added.strips_right) strip(after, true);
    hand_on(before);
    at += spelling.size();
    // A token of blanks that strips to its left is lost if the one before has stripped it already.
    if (!added.strips_left || at > done) tokens.push_back(added_token(spelling));
    done = text.size() - after.size();
  }
  hand_on(text.substr(done));
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const std::string& name) const {
  for_characters(text, name, [](std::string_view /*character*/) {});
  require_composed(text, name);
  std::vector<int64_t> tokens = before_;
  encode_added(text, false, tokens);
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
