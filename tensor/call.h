#pragma once

#include <iosfwd>
#include <string_view>
#include <utility>

#include "lacuna/tensor/tensor.h"

// How errors and the tape learn which line of the user's program called an op.

namespace lacuna {

struct SourceLocation {
  const char* file = nullptr;  ///< Null if unknown.
  int line = 0;

  static constexpr SourceLocation current(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

std::ostream& operator<<(std::ostream& stream, SourceLocation location);

/// An op's first argument: a tensor converts to it by itself, and it notes the line where that happened.
template <class Value>
class Located : public Value {
 public:
  Located(Value value, SourceLocation location = SourceLocation::current())
      : Value(std::move(value)), location_(location) {}

  SourceLocation location() const { return location_; }

 private:
  SourceLocation location_;
};

using TensorArg = Located<Tensor>;

/// Marks a call to an op. While it lives, errors on this thread carry the name and line of the outermost one.
class OpScope {
 public:
  [[nodiscard]] explicit OpScope(std::string_view name, SourceLocation location = {});
  template <class Value>
  [[nodiscard]] OpScope(std::string_view name, const Located<Value>& first) : OpScope(name, first.location()) {}
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;
  ~OpScope();

 private:
  bool outermost_;
  bool observed_;
};

}  // namespace lacuna
