#pragma once

#include <iosfwd>
#include <string>

namespace lacuna {

/// True if the check passed. The message says what failed, or holds notes.
struct CheckResult {
  explicit operator bool() const { return passed; }

  /// Becomes GoogleTest's AssertionResult, so that EXPECT_TRUE prints the message.
  template <class Assertion>
    requires requires(const Assertion& assertion) { assertion.failure_message(); }
  operator Assertion() const {
    return Assertion(passed) << message;
  }

  bool passed = false;
  std::string message = {};
};

std::ostream& operator<<(std::ostream& stream, const CheckResult& result);

}  // namespace lacuna
