#include "lacuna/tensor/call.h"

#include <sstream>

#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {
namespace {

constinit thread_local detail::Call outermost_call;
constinit thread_local detail::CallObserver* observer = nullptr;

}  // namespace

std::ostream& operator<<(std::ostream& stream, SourceLocation location) {
  return location.file == nullptr ? stream << "an unknown line" : stream << location.file << ':' << location.line;
}

OpScope::OpScope(std::string_view name, SourceLocation location)
    : outermost_(outermost_call.name.empty()), observed_(observer != nullptr) {
  if (observed_) observer->enter(name, false);
  if (outermost_) outermost_call = {name, location};
}

OpScope::~OpScope() {
  if (outermost_) outermost_call = {};
  if (observed_ && observer != nullptr) observer->leave();
}

namespace detail {

CallObserver*& call_observer() { return observer; }

Call& current_call() { return outermost_call; }

std::string join(std::initializer_list<Printable> parts) {
  std::ostringstream stream;
  for (const Printable& part : parts) part.print(stream, part.value);
  return stream.str();
}

void throw_error(const std::string& message) {
  const auto& [name, location] = outermost_call;
  if (name.empty()) throw Error(message);
  if (location.file == nullptr) throw Error(text(name, ": ", message));
  throw Error(text(name, ": ", message, " (at ", location, ")"));
}

}  // namespace detail
}  // namespace lacuna
