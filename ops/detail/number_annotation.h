#pragma once

#include "lacuna/engine/detail/annotation.h"
#include "lacuna/engine/detail/thread_modes.h"

namespace lacuna::detail {

/// The plain number that an op such as `x * 2` was given, for a tape's pictures.
struct NumberAnnotation : Annotation {
  double number = 0;
  bool comes_first = false;
};

/// For what record() has just returned. Like any other constant, the number is kept only under KeepValues.
inline Tensor with_number(Tensor out, double number, bool comes_first = false) {
  if (thread_modes().keep_values_scopes > 0 && out.requires_grad()) {
    auto annotation = std::make_shared<NumberAnnotation>();
    annotation->number = number;
    annotation->comes_first = comes_first;
    annotate(out, std::move(annotation));
  }
  return out;
}

}  // namespace lacuna::detail
