#pragma once

#include "tests/support/checks.h"
#include "tests/support/reference.h"

// One OpCase drives every check of an op:
//   - its float64 values against the reference, and its first and second derivatives against finite differences,
//     both here and by gradcheck;
//   - in every dtype, on every instruction set and on the GPU, its values and gradients against those;
//   - the same with strided inputs and upstream gradient, and with each input alone wanting a gradient.

namespace lacuna::test {

/// A learnable input, drawn uniformly.
struct Input {
  Shape shape;
  double low = -2;
  double high = 2;
};

struct OpCase {
  std::string name;
  std::vector<Input> inputs;
  /// The default generator is seeded with kCaseSeed before each call of either.
  std::function<Tensor(const Tensors&)> op;
  std::function<Array(const Arrays&)> reference;
  /// For an op that calls attention once: it is checked on every route that can run, and relative to the norm too.
  bool has_routes = false;
};

inline constexpr std::uint64_t kCaseSeed = 7;

/// Adds the tests Suite.name/derivatives, /cpu and /cuda for each case.
bool register_cases(const char* suite, std::vector<OpCase> (*make_cases)()) noexcept;

}  // namespace lacuna::test
