#include "examples/common/expression.h"

#define re_registers onig_registers  // The C library's <regex.h> has a struct of that name.
#include <oniguruma.h>

#include <array>

#include "examples/common/text_file.h"

namespace examples {
namespace {

const OnigUChar* bytes(std::string_view text, std::size_t at) {
  return reinterpret_cast<const OnigUChar*>(text.data()) + at;
}

std::string message_for(int status, OnigErrorInfo* details = nullptr) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  return {message.begin(), message.begin() + onig_error_code_to_str(message.data(), status, details)};
}

}  // namespace

Expression::Expression(const std::string& source) {
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);
  OnigRegex code = nullptr;
  OnigErrorInfo details{};
  const int status = onig_new(&code, bytes(source, 0), bytes(source, source.size()), ONIG_OPTION_NONE, encoding,
                              ONIG_SYNTAX_DEFAULT, &details);
  if (status != ONIG_NORMAL)
    throw std::runtime_error("cannot read the tokenizer's expression " + source + ": " + message_for(status, &details));
  code_.reset(code, onig_free);
}

std::string_view Expression::find(std::string_view text, std::size_t from) const {
  thread_local const std::shared_ptr<OnigRegion> match(onig_region_new(),
                                                       [](OnigRegion* region) { onig_region_free(region, 1); });
  const OnigUChar* end = bytes(text, text.size());
  const int status =
      onig_search(code_.get(), bytes(text, 0), end, bytes(text, from), end, match.get(), ONIG_OPTION_NONE);
  if (status < ONIG_MISMATCH) throw std::runtime_error("cannot split the text: " + message_for(status));
  return status < 0 ? text.substr(text.size()) : text.substr(match->beg[0], match->end[0] - match->beg[0]);
}

std::vector<std::string_view> Expression::split(const std::vector<std::string_view>& pieces) const {
  std::vector<std::string_view> parts;
  for (const std::string_view text : pieces) {
    if (text.size() > INT32_MAX) throw std::runtime_error("the tokenizer cannot split a text of 2 GiB or more");
    for (std::size_t cut = 0, from = 0; cut < text.size();) {
      const std::string_view match = find(text, from);
      const std::size_t begin = match.data() - text.data();
      for (const std::size_t end : {begin, begin + match.size()}) {
        if (end > cut) parts.push_back(text.substr(cut, end - cut));
        cut = end;
      }
      from = match.empty() && cut < text.size() ? cut + character_length(text.substr(cut)) : cut;
    }
  }
  return parts;
}

}  // namespace examples
