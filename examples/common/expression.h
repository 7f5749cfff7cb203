#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct re_pattern_buffer;

namespace examples {

/// A regular expression in Oniguruma's dialect, for which tokenizers' files are written. Texts must be valid UTF-8.
class Expression {
 public:
  explicit Expression(const std::string& source);

  /// Cuts each piece at both ends of every match, even an empty one.
  std::vector<std::string_view> split(const std::vector<std::string_view>& pieces) const;
  /// The first match; empty if there is none.
  std::string_view find(std::string_view text, std::size_t from = 0) const;

 private:
  std::shared_ptr<re_pattern_buffer> code_;
};

}  // namespace examples
