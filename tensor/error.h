#pragma once

#include <stdexcept>

namespace lacuna {

/// What every function of the library throws. The message names the op, the argument and the caller's line.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace lacuna
