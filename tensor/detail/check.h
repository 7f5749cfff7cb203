#pragma once

#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>

#include "lacuna/tensor/call.h"

// Argument checks. Messages get the op's name and the caller's line from the outermost OpScope.

namespace lacuna::detail {

struct Call {
  std::string_view name;
  SourceLocation location;
};

/// This thread's outermost op; its name is empty outside any.
Call& current_call();

/// Erases a message part's type, which keeps string streams out of every op's code.
struct Printable {
  const void* value;
  void (*print)(std::ostream&, const void*);
};

std::string join(std::initializer_list<Printable> parts);
[[noreturn]] void throw_error(const std::string& message);

template <class T>
void print_part(std::ostream& stream, const void* value) {
  stream << *static_cast<const T*>(value);
}

template <class... Parts>
std::string text(const Parts&... parts) {
  return join({Printable{static_cast<const void*>(&parts), print_part<Parts>}...});
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw_error(text(parts...));
}

template <class... Parts>
[[gnu::always_inline]] inline void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

void require_defined(const Tensor& x, const char* name);
void require_float(const Tensor& x, const char* name);
void require_same_device(const Tensor& a, const char* a_name, const Tensor& b, const char* b_name);
/// The same dtype and device.
void require_alike(const Tensor& a, const char* a_name, const Tensor& b, const char* b_name);
/// An i64 or i32 tensor.
void require_index(const Tensor& x, const char* name);
void require_broadcasts_to(const Shape& from, const char* name, const Shape& to);
void require_probability(double p, const char* name);

/// Turns a dimension number from -rank to rank - 1 into one from 0.
int wrap_dim(int64_t dim, const Shape& shape);

}  // namespace lacuna::detail
