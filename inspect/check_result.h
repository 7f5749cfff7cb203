#pragma once

#include <iosfwd>
#include <string>

namespace lacuna {

/// True if the check passed. The message says what failed, or holds notes.
struct CheckResult {
  explicit operator bool() const { return passed; }

  bool passed = false;
  std::string message = {};
};

std::ostream& operator<<(std::ostream& stream, const CheckResult& result);

}  // namespace lacuna
