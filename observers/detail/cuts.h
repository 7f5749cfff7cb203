#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lacuna/engine/record.h"

// A tensor remembers where a way back to a learnable tensor was cut, so that a missing gradient can be explained.

namespace lacuna::detail {

enum class CutKind { detach, no_grad, conversion };

struct Cut {
  CutKind kind;
  SourceLocation location;
  uint64_t leaves;  ///< Those behind it, as in GradSlot.
};

/// Immutable and shared. It holds no node alive, and only the latest few places.
struct Cuts {
  std::vector<Cut> places;
};

/// Gives an op's outputs the cuts and the leaves of its inputs. If it was not recorded although an input is learnable,
/// the way back to that one is cut here.
void pass_on_cuts(std::span<Tensor> outs, TensorList inputs, bool is_recorded);

/// The cuts, which may be null, and this one more.
std::shared_ptr<const Cuts> with_cut(std::shared_ptr<const Cuts> cuts, const Cut& cut);

std::ostream& operator<<(std::ostream& stream, const Cut& cut);

}  // namespace lacuna::detail
